"""The parameters as the runtime sees them: each with its variant of its rule, and its storage."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from symstep.codegen.compiler import STEP, plan
from symstep.codegen.ir import DType, Scope
from symstep.codegen.program import Program
from symstep.codegen.storage import Storage, shape_for
from symstep.rules.language import Rule, RuleError, Trace

from . import layout
from .groups import Group, bind, label


class GradientKind(NamedTuple):
    dtype: Any
    sparse_dims: int

    @classmethod
    def of(cls, grad: Tensor) -> "GradientKind":
        return cls(grad.dtype, grad.sparse_dim() if grad.is_sparse else 0)


@dataclass(frozen=True, eq=False)
class Member:
    """A parameter that takes part in steps."""

    param: Tensor
    group: int
    position: int
    """Among all the optimizer's parameters."""
    label: partial[str]
    trace: Trace
    storage: Storage

    @cached_property
    def program(self) -> Program:
        try:
            return plan(self.trace, self.storage, STEP)
        except RuleError as error:
            raise _about(error, self.label(), self.param) from None

    @property
    def has_model_wide_state(self) -> bool:
        return any(spec.scope is Scope.MODEL for spec in self.program.state)

    @property
    def gradient_kind(self) -> GradientKind:
        return GradientKind(getattr(torch, self.storage.gradient), self.storage.sparse_dims)

    def takes(self, grad: Tensor) -> bool:
        """Whether this member's kernels read such a gradient. Raises if none could."""
        layout.check_gradient(grad, self.param, self.label)
        return GradientKind.of(grad) == self.gradient_kind

    @contextmanager
    def blamed(self, equation: str = "") -> Iterator[None]:
        """Give a `RuleError` the rule's place and this parameter's name."""
        try:
            yield
        except RuleError as error:
            trace = self.trace
            places = {a.symbol.name: a.location for a in trace.assignments}
            problem = f"in the equation for `{equation}`, " * bool(equation) + error.problem
            placed = RuleError(problem, places.get(equation, trace.location), trace.name)
            raise _about(placed, self.label(), self.param) from error.__cause__


def _about(error: RuleError, name: str, param: Tensor) -> RuleError:
    problem = f"{error.problem} This is for {name}, of shape {list(param.shape)}."
    return RuleError(problem, error.location, error.rule)


def members_of(
    groups: Sequence[Group],
    rules: Mapping[str, Rule],
    state: Mapping[Tensor, Any],
    first_group: int = 0,
    last_gradients: Mapping[Tensor, GradientKind] | None = None,
) -> list[Member]:
    """Frozen parameters, and those not materialised yet, get no state until they get a gradient."""
    members = []
    position = sum(len(group["params"]) for group in groups[:first_group]) - 1
    for number, group in enumerate(groups[first_group:], first_group):
        binding, rule = bind(group, rules), rules[group["rule"]]
        traces: dict[torch.Size, Trace] = {}
        for index, param in enumerate(group["params"]):
            position += 1
            is_ready = not (torch.nn.parameter.is_lazy(param) or param.is_meta)
            if param.grad is None and not (is_ready and (param.requires_grad or state.get(param))):
                continue
            name = partial(label, groups, number, index)
            layout.check_parameter(param, name)
            if param.shape not in traces:
                try:
                    traces[param.shape] = rule.variant(binding, tuple(param.shape))
                except RuleError as error:
                    raise _about(error, name(), param) from error.__cause__
            trace = traces[param.shape]
            storage = _storage_of(param, trace, group, (last_gradients or {}).get(param))
            member = Member(param, number, position, name, trace, storage)
            members.append(_widened(member, state.get(param) or {}))
    return members


def _storage_of(param: Tensor, trace: Trace, group: Group, last: GradientKind | None) -> Storage:
    expected = getattr(param, "grad_dtype", None) if param.is_leaf else None
    gradient = last or GradientKind(expected, 0)
    gradient = gradient if param.grad is None else GradientKind.of(param.grad)
    weight = layout.DTYPE_NAMES[param.dtype]
    is_rounded = param.element_size() == 2 and group["weight_format"] == "stochastic"
    is_permuted = (is_rounded or trace.uses_noise) and not param.is_contiguous()
    shape = shape_for(trace, param.shape)
    return Storage(
        weight=weight,
        gradient=layout.DTYPE_NAMES.get(gradient.dtype, weight),
        weight_format="stochastic" if is_rounded else "nearest",
        permuted_dims=len(layout.memory_order(param) or ()) if is_permuted else 0,
        sum_dtype=DType.F32 if param.is_mps else DType.F64,
        shape=shape,
        order=layout.axis_order(param) if shape else (),
        sparse_dims=gradient.sparse_dims,
    )


def _widened(member: Member, entry: Mapping[str, Any]) -> Member:
    """State that earlier settings made as large as the parameter stays so."""
    param = member.param
    wide = frozenset(
        spec.key
        for spec in member.program.state
        if spec.scope < Scope.ELEMENT and getattr(entry.get(spec.key), "shape", ()) == param.shape
    )
    if not wide or param.numel() == 1:
        return member
    return replace(member, storage=replace(member.storage, wide_state=wide))


def scalar_device(param: Tensor) -> torch.device:
    """Where a parameter's float64 scalars live. MPS has no float64, so there it is the host."""
    return torch.device("cpu") if param.is_mps else param.device
