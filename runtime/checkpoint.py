"""The checkpoint format, and whether a checkpoint fits an optimizer."""

import copy
from collections.abc import Mapping, Sequence
from typing import Any

from symstep.codegen.encodings import RESIDUAL_KEY
from symstep.rules.language import Rule
from symstep.rules.language.trace import STEP_KEY

from .groups import Group
from .members import Census, Member
from .recoding import found_in
from .state import Entry, conformed

VERSION_KEY, VERSION = "format_version", 1
"""Kept in each group, since sharding wrappers pass on nothing but `state` and `param_groups`."""

_SET_BY_THE_OPTIMIZER = ("params", "state_format", "weight_format", VERSION_KEY)


def plain(value: Any) -> Any:
    """NumPy scalars, which schedulers leave behind and `torch.load` refuses, as Python's."""
    if isinstance(value, list | tuple):
        return (list if isinstance(value, list) else tuple)(map(plain, value))
    if type(value).__module__ == "numpy":
        return value.tolist()
    return value


def restore(
    checkpoint: Mapping[str, Any], groups: Sequence[Group], census: Census
) -> tuple[list[Group], dict[Any, Entry]]:
    """The groups and the state that a checkpoint gives these parameters. It aliases nothing."""
    if not {"state", "param_groups"} <= checkpoint.keys():
        raise ValueError("An optimizer checkpoint has the keys `state` and `param_groups`.")
    saved_groups, rules = checkpoint["param_groups"], census.rules
    sizes = [[len(group["params"]) for group in side] for side in (saved_groups, groups)]
    if sizes[0] != sizes[1]:
        raise ValueError(
            f"The checkpoint has parameter groups of sizes {sizes[0]}, but the optimizer's have "
            f"the sizes {sizes[1]}."
        )
    merged = [_merge(saved, live, rules) for saved, live in zip(saved_groups, groups, strict=True)]
    owners = {
        key: param
        for saved, live in zip(saved_groups, groups, strict=True)
        for key, param in zip(saved["params"], live["params"], strict=True)
    }
    state = {owners.get(key, key): entry for key, entry in checkpoint["state"].items()}
    for param in owners.values():  # A flattened checkpoint gives {} for a key that it lacks.
        if entry := state.get(param):
            state[param] = {k: v for k, v in entry.items() if not (type(v) is dict and not v)}
    members = census.members(merged, state)
    for member in members:
        if state.get(member.param):
            is_foreign = "rule" not in saved_groups[member.group]
            _check_keys(state[member.param], member, rules[member.trace.name], is_foreign)
    entries = conformed(members, state, {}, copy=True)
    for member in members:
        entry = entries[member.param]
        for key in entry.keys() - {
            p.place.key for spec in member.program.state for p in spec.parts
        }:
            entry[key] = copy.deepcopy(entry[key])
    return merged, entries | {k: copy.deepcopy(v) for k, v in state.items() if k not in entries}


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
    return live | saved | {key: live[key] for key in _SET_BY_THE_OPTIMIZER}


def _check_keys(entry: Entry, member: Member, rule: Rule, is_foreign: bool) -> None:
    specs = member.program.state
    held = [found for spec in specs if (found := found_in(entry, spec))]
    present = {key for key, value in entry.items() if value is not None}
    present = present - {p.place.key for spec in held for p in spec.parts} | {s.key for s in held}
    # torch's SGD saves no count, and no buffer before its first step.
    optional = {key for spec in specs if spec.flag for key in (spec.key, spec.flag)}
    optional.add(RESIDUAL_KEY)
    if member.trace.step not in member.trace.symbols:
        optional.add(STEP_KEY)
    needed = {spec.key for spec in specs}
    problem = None
    if missing := needed - optional - present:
        problem = f"it lacks {sorted(missing)}"
    elif (
        is_foreign
        and (extra := present - needed)
        and (extra := extra - _dormant_state(rule, member))
    ):
        problem = f"it also has {sorted(extra)}"
    if problem:
        raise ValueError(
            f"The checkpoint's state for {member.label()} does not fit rule {rule.name!r}: "
            f"{problem}."
        )


def _dormant_state(rule: Rule, member: Member) -> set[str]:
    """State that earlier settings may have left behind, such as momentum that is now zero."""
    switches = {k: 1 for k, default in rule.defaults.items() if default is False or default == 0}
    return {variable.name for variable in rule.trace(member.home.shape, **switches).state}
