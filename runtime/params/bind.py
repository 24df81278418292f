"""Bind each parameter to its adapter, its variant of its rule, and its kernel signature."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import cached_property, lru_cache, partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from symstep.codegen.analysis.format_choice import OTHERS
from symstep.codegen.compiler import STEP, compacted, compile_program
from symstep.codegen.formats import WEIGHT_FORMATS
from symstep.codegen.ir import NOISE_KEY, DType, Scope
from symstep.codegen.program import Program
from symstep.codegen.signature import KernelSignature, shape_key
from symstep.rules.language import Rule, RuleError, Trace
from symstep.rules.language.errors import suggestion
from symstep.runtime.groups import Group, bind, label
from symstep.runtime.internals import is_of_fsdp1

from . import layout
from .adapters import Adapter, ComplexAdapter, is_dtensor


class GradientKind(NamedTuple):
    """What a kernel must know about a gradient."""

    dtype: Any
    sparse_dims: int

    @classmethod
    def of(cls, grad: Tensor) -> "GradientKind":
        return cls(grad.dtype.to_real(), grad.sparse_dim() if grad.is_sparse else 0)


@dataclass(frozen=True, eq=False)
class BoundParam:
    """A parameter, with all that chooses its kernels."""

    adapter: Adapter
    group: int
    position: int
    """Among all the optimizer's parameters."""
    label: partial[str]
    trace: Trace
    signature: KernelSignature
    is_flattened: bool
    """Whether a wrapper has joined several parameters into this one, and perhaps cut it."""

    @property
    def param(self) -> Tensor:
        return self.adapter.param

    @property
    def local(self) -> Tensor:
        """What the kernels read and write."""
        return self.adapter.local

    @cached_property
    def program(self) -> Program:
        try:
            return compile_program(self.trace, self.signature, STEP)
        except RuleError as error:
            raise _about(error, self.label(), self.param) from None

    @property
    def state_keys(self) -> tuple[str, ...]:
        return self.program.state_keys

    @property
    def draws_noise(self) -> bool:
        return self.trace.uses_noise or NOISE_KEY in self.program.columns.facts

    @property
    def has_model_wide_state(self) -> bool:
        return any(spec.scope is Scope.MODEL for spec in self.program.state)

    def takes(self, grad: Tensor) -> bool:
        """Whether its kernels read such a gradient. Raises if none could."""
        layout.check_gradient(grad, self.local, self.label)
        expected = getattr(torch, self.signature.gradient), self.signature.sparse_dims
        return GradientKind.of(grad) == expected

    @contextmanager
    def blamed(self, equation: str = "") -> Iterator[None]:
        """Give a `RuleError` the rule's place and this parameter's name."""
        try:
            yield
        except RuleError as error:
            trace = self.trace
            locations = {a.symbol.name: a.location for a in trace.assignments}
            problem = f"in the equation for `{equation}`, " * bool(equation) + error.problem
            placed = RuleError(problem, locations.get(equation, trace.location), trace.name)
            raise _about(placed, self.label(), self.param) from error.__cause__


def _about(error: RuleError, name: str, param: Tensor) -> RuleError:
    problem = f"{error.problem} This is for {name}, of shape {list(param.shape)}."
    return RuleError(problem, error.location, error.rule)


def adapter_for(param: Tensor, label: Callable[[], str]) -> Adapter:
    if is_dtensor(param):
        from .dtensor import DTensorAdapter

        return DTensorAdapter(param, label)
    is_pairs = param.is_complex() and param.layout is torch.strided and not param.is_conj()
    return ComplexAdapter(param) if is_pairs else Adapter(param)


@dataclass
class Binder:
    """Binds and checks the parameters of an optimizer's groups."""

    rules: dict[str, Rule] = field(default_factory=dict)
    adapter_for: Callable[[Tensor, Callable[[], str]], Adapter] = adapter_for
    takes_frozen: bool = False
    """Otherwise a frozen parameter is left out until it gets a gradient."""
    is_flattened: bool = False
    last_gradients: dict[Tensor, GradientKind] = field(default_factory=dict)
    positions: dict[Tensor, int] = field(default_factory=dict)
    """For an optimizer that is shown only some of a model's parameters."""

    def bound_params(
        self, groups: Sequence[Group], state: Mapping[Tensor, Any], first_group: int = 0
    ) -> list[BoundParam]:
        found = []
        position = sum(len(group["params"]) for group in groups[:first_group]) - 1
        for number, group in enumerate(groups[first_group:], first_group):
            binding, rule = bind(group, self.rules), self.rules[group["rule"]]
            traces: dict[tuple[int, ...], Trace] = {}
            for index, param in enumerate(group["params"]):
                position += 1
                if not self._takes_part(param, state):
                    continue
                name = partial(label, groups, number, index)
                adapter = self.adapter_for(param, name)
                layout.check_parameter(adapter.local, name)
                try:
                    if adapter.shape not in traces:
                        traces[adapter.shape] = rule.variant(binding, adapter.shape)
                    trace = traces[adapter.shape]
                    entry = state.get(param) or {}
                    signature = self._signature_of(adapter, trace, binding.numbers, group, entry)
                except RuleError as error:
                    raise _about(error, name(), param) from error.__cause__
                at = self.positions.get(param, position)
                is_flat = self.is_flattened or is_of_fsdp1(param)
                found.append(BoundParam(adapter, number, at, name, trace, signature, is_flat))
            _check_named_state(group["state_format"], rule, list(traces.values()))
        return found

    def _takes_part(self, param: Tensor, state: Mapping[Tensor, Any]) -> bool:
        if torch.nn.parameter.is_lazy(param):
            return False
        is_wanted = param.requires_grad or (
            (self.takes_frozen or bool(state.get(param)))
            and (param.is_floating_point() or param.is_complex())
        )
        return (is_wanted and not param.is_meta) or param.grad is not None

    def _signature_of(
        self,
        adapter: Adapter,
        trace: Trace,
        numbers: list[Any],
        group: Group,
        entry: Mapping[str, Any],
    ) -> KernelSignature:
        param, local = adapter.param, adapter.local
        expected = getattr(param, "grad_dtype", None) if param.is_leaf else None
        gradient = self.last_gradients.get(param) or GradientKind(expected, 0)
        weight = layout.DTYPE_NAMES[local.dtype]
        weight_format = group["weight_format"] if local.element_size() == 2 else "nearest"
        if weight == "float16" and WEIGHT_FORMATS[weight_format].residual:
            raise RuleError(f"{weight_format!r} splits bfloat16 weights, and not float16 ones.")
        shape, order = shape_key(trace, adapter.shape), layout.axis_order(local)
        is_random = WEIGHT_FORMATS[weight_format].is_random or group["state_format"] != "float32"
        signature = _shared(
            weight=weight,
            gradient=layout.DTYPE_NAMES.get(gradient.dtype, weight),
            weight_format=weight_format,
            permuted_dims=len(index_dims(adapter)) if is_random or trace.uses_noise else 0,
            sum_dtype=DType.F32 if local.is_mps else DType.F64,
            shape=shape,
            order=order if shape else (),
            sparse_dims=gradient.sparse_dims if local is param else 0,
            sharded=adapter.sharded,
        )
        if wide := _wide_state(compile_program(trace, signature, STEP), adapter, entry):
            signature = replace(signature, wide_state=wide)
        return compacted(trace, numbers, signature, group["state_format"], adapter.shape, order)


_shared = lru_cache(maxsize=1024)(KernelSignature)


def index_dims(adapter: Adapter) -> list[tuple[int, int, int]]:
    """As `layout.memory_order`, or nothing if a position in memory is a logical index already."""
    local = adapter.local
    if local.is_contiguous() and adapter.sharded in ((), (0,)):
        return []
    if not adapter.sharded:
        return layout.memory_order(local) or []
    axes = range(local.ndim)
    strides = (layout.strides_for(shape, axes) for shape in (local.shape, adapter.shape))
    return list(zip(local.shape, *strides, strict=True))[::-1]


def _wide_state(program: Program, adapter: Adapter, entry: Mapping[str, Any]) -> frozenset[str]:
    """State that earlier settings made as large as the parameter stays so."""
    return frozenset(
        spec.key
        for spec in program.state
        if spec.scope < Scope.ELEMENT
        and isinstance(value := entry.get(spec.key), Tensor)
        and value.numel() > 1
        and adapter.whole_shape(value) == adapter.shape != spec.domain.shape_for(adapter.shape)
    )


def _check_named_state(wanted: Any, rule: Rule, traces: list[Trace]) -> None:
    if isinstance(wanted, dict) and traces:
        known = {variable.name for trace in traces for variable in trace.state}
        for name in wanted.keys() - known - {OTHERS}:
            raise ValueError(
                f"`state_format` names `{name}`, which is no state of rule {rule.name!r}."
                + (suggestion(str(name), known) or f" It has: {', '.join(sorted(known))}.")
            )


def scalar_device(tensor: Tensor) -> torch.device:
    """Where a parameter's float64 scalars live. MPS has no float64, so there it is the host."""
    return torch.device("cpu") if tensor.is_mps else tensor.device
