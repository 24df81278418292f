"""The settings, shapes and device that the tools run a rule with."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from symstep.rules.language import Rule
from symstep.rules.language.errors import suggestion
from symstep.rules.language.rule import require_rule
from symstep.rules.language.trace import Shape


def completed(rule: Rule, settings: Mapping[str, Any]) -> dict[str, Any]:
    """A value for each keyword: as given, or its default, or 1, or else one within its range."""
    ranges = {name: keyword.allowed for name, keyword in rule.keywords.items()}
    stand_ins = {
        name: 1.0 if not r or 1 in r else (r.low + min(r.high, r.low + 2)) / 2
        for name, r in ranges.items()
    }
    return stand_ins | rule.defaults | dict(settings)


def share_out(settings: Mapping[str, Any], rules: Sequence[Rule]) -> list[dict[str, Any]]:
    """For each rule, the settings that it has a keyword for. Each must go to some rule."""
    known = {name for rule in rules for name in require_rule(rule).settable}
    for name in sorted(settings.keys() - known):
        raise TypeError(f"None of the rules has a keyword `{name}`.{suggestion(name, known)}")
    return [{k: v for k, v in settings.items() if k in rule.settable} for rule in rules]


def read_shapes(shapes: Iterable[Any], least: int) -> list[Shape]:
    """The keyword `shapes`, as tuples of sizes that are at least `least`."""
    for shape in (shapes := list(shapes)):
        if not isinstance(shape, Sequence) or any(type(n) is not int or n < least for n in shape):
            raise ValueError(f"`shapes` is a list of shapes, such as [(4, 3)], but has {shape!r}.")
    return list(map(tuple, shapes))


def triton_device() -> str | None:
    """Where this process can run Triton kernels. The interpreter cannot be switched on later."""
    import torch

    from symstep.runtime.backends.triton.library import INTERPRETING

    return "cpu" if INTERPRETING else "cuda" if torch.cuda.is_available() else None
