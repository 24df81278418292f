"""Parameter groups: their keys, and the parameters as the runtime sees them."""

import difflib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from numbers import Integral
from typing import Any

import torch
from torch import Tensor

from symstep.codegen.compiler import plan, require_choice
from symstep.codegen.formats import STATE_FORMATS, WEIGHT_FORMATS, Storage
from symstep.codegen.ir import DType, Program, Scope
from symstep.rules.language import Rule, Trace
from symstep.rules.language.hyperparameters import Binding

from . import layout

Group = dict[str, Any]
SETTINGS = ("rule", "seed", "state_format", "weight_format")
"""The keys of a group beside its rule's keywords."""


def bind(group: Group, rules: Mapping[str, Rule]) -> Binding:
    """Check a group's values, which a scheduler or the user may have changed since last time."""
    require_choice("rule", group["rule"], list(rules))
    require_choice("state_format", group["state_format"], STATE_FORMATS)
    require_choice("weight_format", group["weight_format"], WEIGHT_FORMATS)
    if type(group["seed"]) is not int and not isinstance(group["seed"], Integral):
        raise ValueError(f"`seed` must be an integer, got {group['seed']!r}")
    return rules[group["rule"]].bind(group)


def check_new(group: Group, rules: Mapping[str, Rule]) -> None:
    """Check ranges and spelling too. As in torch, a scheduler may leave the ranges later."""
    bind(group, rules)
    keywords = rules[group["rule"]].keywords
    for keyword in keywords.values():
        keyword.check_range(group[keyword.name])
    for key in group.keys() & {"backend", "flatten"}:
        raise ValueError(f"`{key}` applies to the whole optimizer, not to one parameter group.")
    # Trainers keep keys of their own in groups, so only a near miss is taken for a mistake.
    others = {name for rule in rules.values() for name in rule.keywords}
    for key in group.keys() - others - {*SETTINGS, "params"}:
        similar = [name for name in keywords if abs(len(name) - len(str(key))) <= 1]
        for meant in difflib.get_close_matches(str(key), similar, n=1, cutoff=0.85):
            raise TypeError(
                f"A parameter group has the unknown key `{key}`. Did you mean `{meant}`?"
            )


def label(groups: Sequence[Group], group: int, index: int) -> str:
    names = groups[group].get("param_names")
    return f"parameter {names[index]!r}" if names else f"parameter {index} of group {group}"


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

    @property
    def program(self) -> Program:
        return plan(self.trace, self.storage)

    @property
    def has_model_wide_state(self) -> bool:
        return any(spec.scope is Scope.MODEL for spec in self.program.state)


def members_of(
    groups: Sequence[Group],
    rules: Mapping[str, Rule],
    state: Mapping[Tensor, Any],
    first_group: int = 0,
) -> list[Member]:
    """Frozen parameters, and those not materialised yet, get no state until they get a gradient."""
    members = []
    position = sum(len(group["params"]) for group in groups[:first_group]) - 1
    for number, group in enumerate(groups[first_group:], first_group):
        binding, rule = bind(group, rules), rules[group["rule"]]
        traces: dict[int, Trace] = {}
        for index, param in enumerate(group["params"]):
            position += 1
            is_ready = not (torch.nn.parameter.is_lazy(param) or param.is_meta)
            if param.grad is None and not (is_ready and (param.requires_grad or state.get(param))):
                continue
            name = partial(label, groups, number, index)
            layout.check_parameter(param, name)
            if param.ndim not in traces:
                traces[param.ndim] = rule.variant(binding, param.ndim)
            storage = _storage_of(param, group["weight_format"])
            members.append(Member(param, number, position, name, traces[param.ndim], storage))
    return members


def _storage_of(param: Tensor, weight_format: str) -> Storage:
    expected = getattr(param, "grad_dtype", None) if param.is_leaf else None
    gradient = expected if param.grad is None else param.grad.dtype
    weight = layout.DTYPE_NAMES[param.dtype]
    needs_noise = param.element_size() == 2 and weight_format == "stochastic"
    is_permuted = needs_noise and not param.is_contiguous()
    return Storage(
        weight=weight,
        gradient=layout.DTYPE_NAMES.get(gradient, weight),
        weight_format="stochastic" if needs_noise else "nearest",
        permuted_dims=len(layout.memory_order(param) or ()) if is_permuted else 0,
        sum_dtype=DType.F32 if param.is_mps else DType.F64,
    )


def scalar_device(param: Tensor) -> torch.device:
    """Where a parameter's float64 scalars live. MPS has no float64, so there it is the host."""
    return torch.device("cpu") if param.is_mps else param.device
