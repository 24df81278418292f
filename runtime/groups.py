"""Parameter groups: their keys, and the values that those may have."""

import difflib
import sys
from collections.abc import Mapping, Sequence
from numbers import Integral
from typing import Any

import torch

from symstep.codegen.compiler import require_choice, require_formats
from symstep.rules.language import Rule
from symstep.rules.language.keywords import Binding
from symstep.rules.language.rule import require_rule

from .options import Options

Owner = torch.optim.Optimizer
"""What holds the groups and the state. Loading replaces both, so nothing else keeps them."""
Group = dict[str, Any]
SETTINGS = ("rule", "seed", "state_format", "weight_format", "lazy")
"""The keys of a group beside its rule's keywords."""
MUST_APPLY = {
    "weight_decay": "Make it 0, and for decay wrap the rule in `rules.decoupled_decay`.",
    "maximize": "Negate the loss instead.",
}
"""Trainers set these in any group. They change what is minimised, so they must not vanish."""


class ChosenSeed(int):
    """A seed that an optimizer chose for itself, and that no other may inherit with a group."""


def bind(group: Group, rules: Mapping[str, Rule]) -> Binding:
    """Check a group's values, which a scheduler or the user may have changed since last time."""
    require_choice("rule", group["rule"], list(rules))
    require_formats(group["state_format"], group["weight_format"])
    require_choice("lazy", group["lazy"], (False, True))
    seed, rule = group["seed"], rules[group["rule"]]
    if not (seed is None or isinstance(seed, int | Integral)):
        raise ValueError(f"`seed` must be an integer or None, got {seed!r}")
    for key in MUST_APPLY:
        if group.get(key) and key not in rule.keywords:
            raise ValueError(
                f"A parameter group has {key}={group[key]!r}, which rule {rule.name!r} would "
                f"ignore. {MUST_APPLY[key]}"
            )
    return rule.bind(group)


def as_builtin(value: Any) -> Any:
    """NumPy's scalars and OmegaConf's containers as Python's, which `torch.load` accepts."""
    if isinstance(value, list | tuple):
        return (list if isinstance(value, list) else tuple)(map(as_builtin, value))
    if type(value) is ChosenSeed:
        return int(value)
    if type(value) is dict:
        return {key: as_builtin(item) for key, item in value.items()}
    library = type(value).__module__.partition(".")[0]
    if library == "omegaconf":
        return sys.modules[library].OmegaConf.to_container(value, resolve=True)
    return value.tolist() if library == "numpy" else value


def without_configs(values: Mapping[str, Any]) -> dict[str, Any]:
    """With OmegaConf's containers converted. A user may change the other values in place."""
    return {k: as_builtin(v) if "omegaconf" in type(v).__module__ else v for k, v in values.items()}


def check_new(group: Group, rules: Mapping[str, Rule], options: Options) -> None:
    """Check ranges and spelling too. As in torch, a scheduler may leave the ranges later."""
    bind(group, rules)
    keywords = rules[group["rule"]].settable
    for keyword in keywords.values():
        keyword.check_range(group[keyword.name])
    for key, value in options._asdict().items():
        if group.get(key, value) != value:  # Wrappers copy the constructor's keywords into groups.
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


def register(rule: Any, rules: dict[str, Rule]) -> str:
    """Add a rule to an optimizer's rules, and return its name."""
    require_rule(rule)
    if rules.setdefault(rule.name, rule) is not rule:
        raise ValueError(f"This optimizer has two different rules called {rule.name!r}.")
    return rule.name
