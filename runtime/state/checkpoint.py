"""The checkpoint format, and whether a checkpoint fits an optimizer."""

import copy
from collections.abc import Mapping, Sequence
from typing import Any

from torch import Tensor

from symstep.codegen.formats.split import RESIDUAL_KEY
from symstep.rules.language import Rule
from symstep.rules.language.trace import STEP_KEY
from symstep.runtime.groups import MUST_APPLY, Group, as_builtin
from symstep.runtime.params.bind import Binder, BoundParam

from . import template
from .allocate import ParamState, complete_entries, holds_state
from .convert import found_in

VERSION_KEY, VERSION = "format_version", 1
"""Kept in each group, since sharding wrappers pass on nothing but `state` and `param_groups`."""

LATER_KEYS = ("three_axes",)
"""Keywords that the first release lacked. A distributed checkpoint is not asked for them, as it
refuses a key that it does not have."""

_SET_BY_THE_OPTIMIZER = ("params", "state_format", "weight_format", VERSION_KEY)
_STATE_OF_TORCH = frozenset(
    {"exp_avg", "exp_avg_sq", "max_exp_avg_sq", "exp_inf", "mu_product", "momentum_buffer", "sum"}
    | {"square_avg", "grad_avg", "acc_delta", "prev", "step_size", "eta", "mu", "ax"}
    | {"row_var", "col_var", "variance"}
)
"""torch's checkpoints name no optimizer. These keys tell another one's from a user's additions."""


def pack(state: Mapping[Any, Any], groups: Sequence[Group]) -> dict[str, Any]:
    """torch's layout, with numbers for parameters. Those that have left the groups are left out."""
    numbers: dict[Tensor, int] = {}
    packed = [
        {key: as_builtin(value) for key, value in group.items() if key != "params"}
        | {"params": [numbers.setdefault(param, len(numbers)) for param in group["params"]]}
        for group in groups
    ]
    keys = (key for key in state if key in numbers or not isinstance(key, Tensor))
    return {"state": {numbers.get(key, key): state[key] for key in keys}, "param_groups": packed}


def restore(
    checkpoint: Mapping[str, Any],
    groups: Sequence[Group],
    binder: Binder,
    offered: template.Template | None,
) -> tuple[list[Group], dict[Any, ParamState], list[BoundParam]]:
    """The groups and the state that a checkpoint gives these parameters, and those with state.

    They alias nothing of the checkpoint.
    """
    if not {"state", "param_groups"} <= checkpoint.keys():
        raise ValueError("An optimizer checkpoint has the keys `state` and `param_groups`.")
    saved_groups, rules = checkpoint["param_groups"], binder.rules
    sizes = [[len(group["params"]) for group in side] for side in (saved_groups, groups)]
    if sizes[0] != sizes[1]:
        raise ValueError(
            f"The checkpoint has parameter groups of sizes {sizes[0]}, but the optimizer's have "
            f"the sizes {sizes[1]}."
        )
    pairs = list(zip(saved_groups, groups, strict=True))
    merged = [_merge(saved, live, rules) for saved, live in pairs]
    owners = {k: p for a, b in pairs for k, p in zip(a["params"], b["params"], strict=True)}
    state = {owners.get(key, key): entry for key, entry in checkpoint["state"].items()}
    for param in state.keys() & owners.values():
        entry = offered.filled(param, state[param]) if offered else state[param]
        # A flattened checkpoint gives {} for a key that it lacks.
        state[param] = {
            k: v for k, v in entry.items() if not (offered and type(v) is dict and not v)
        }
    candidates = binder.bound_params(merged, state)
    if offered and template.has_loaded_groups(saved_groups, groups):
        formats = (saved.get("state_format", live["state_format"]) for saved, live in pairs)
        as_saved = [group | {"state_format": x} for group, x in zip(merged, formats, strict=True)]
        for side in (candidates, binder.bound_params(as_saved, state)):
            offered.require_encoded_state(side, state)
    is_foreign = ["rule" not in saved for saved in saved_groups]
    bound_params = [
        x
        for x in candidates
        if holds_state(x, state) or (is_foreign[x.group] and state.get(x.param))
    ]
    for bound in bound_params:
        check_keys(state[bound.param], bound, rules, is_foreign[bound.group])
    entries = complete_entries(bound_params, state, {}, copy=True)
    for bound in bound_params:
        entry = entries[bound.param]
        entry |= {key: _copy(entry[key]) for key in entry.keys() - bound.state_keys}
    rest = ((key, entry) for key, entry in state.items() if key not in entries)
    kept = {key: _copy(entry) for key, entry in rest if not (isinstance(key, Tensor) and not entry)}
    return merged, entries | kept, bound_params


def check_keys(
    entry: ParamState, bound: BoundParam, rules: Mapping[str, Rule], is_foreign: bool = False
) -> None:
    specs, rule = bound.program.state, rules[bound.trace.name]
    present = {spec.key for spec in specs if found_in(entry, spec)}
    # torch's SGD saves no count, and no buffer before its first step.
    optional = {key for spec in specs if spec.flag for key in (spec.key, spec.flag)}
    optional.add(RESIDUAL_KEY)
    if bound.trace.step not in bound.trace.symbols:
        optional.add(STEP_KEY)
    needed = {spec.key for spec in specs}
    others = {key for key in _STATE_OF_TORCH - needed if is_foreign and entry.get(key) is not None}
    problem = None
    if missing := needed - optional - present:
        problem = f"it lacks {sorted(missing)}." + f" {template.ADVICE}" * (not is_foreign)
    elif others and (extra := others - _dormant_state(rule, bound)):
        problem = f"it also has {sorted(extra)}."
    if problem:
        raise ValueError(
            f"The checkpoint's state for {bound.label()} does not fit rule {rule.name!r}: "
            + problem
        )


def _copy(value: Any) -> Any:
    if isinstance(value, Tensor) and not value.is_leaf:
        return value.detach().clone()
    return copy.deepcopy(value)


def _merge(saved: Group, live: Group, rules: Mapping[str, Rule]) -> Group:
    version = saved.get(VERSION_KEY, VERSION)
    if version != VERSION:
        raise ValueError(
            f"The checkpoint has format version {version!r}, and this release reads {VERSION}. "
            "Upgrade symstep."
        )
    rule = rules[live["rule"]]
    if saved.get("rule", rule.name) != rule.name:
        raise ValueError(f"The checkpoint is of rule {saved['rule']!r}, not of {rule.name!r}.")
    # Options that an older torch lacked keep their present values.
    missing = [k.name for k in rule.settable.values() if k.name not in saved and not k.is_option]
    if missing and "rule" not in saved:
        raise ValueError(f"The checkpoint is not of rule {rule.name!r}: it lacks {missing}.")
    # The run that saved them did not apply them either.
    unused = set(MUST_APPLY) - rule.keywords.keys() if "rule" in saved else set()
    taken = saved.keys() - unused - set(_SET_BY_THE_OPTIMIZER)
    return live | {key: _copy(value) for key, value in saved.items() if key in taken}


def _dormant_state(rule: Rule, bound: BoundParam) -> set[str]:
    """State that earlier settings may have left behind, such as momentum that is now zero."""
    switches = {k: 1 for k, default in rule.defaults.items() if default is False or default == 0}
    return {variable.name for variable in rule.trace(bound.adapter.shape, **switches).state}
