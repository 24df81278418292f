"""How an exported class takes a rule's keywords, checks them and hands them to the equations."""

import keyword
import math
import unicodedata
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from symstep.rules.language import Rule
from symstep.rules.language.keywords import Slots, refuse_unknown

from .callees import is_literal
from .literals import number, quoted


class Constructor:
    """The code for a rule's keywords in an exported class. `settings` replace the defaults."""

    def __init__(self, rule: Rule, settings: Mapping[str, Any]) -> None:
        refuse_unknown(settings, rule.settable, rule.name)
        self._rule, self._given = rule, rule.defaults | dict(settings)
        for name, value in self._given.items():
            rule.keywords[name].check_range(value)
        self.binding = rule.bind_example(settings)
        forms = dict(zip(rule.keywords, self.binding.form, strict=True))
        self._slots = {name: form for name, form in forms.items() if isinstance(form, Slots)}
        self.fixed = {n: _fixed(form[0]) for n, form in forms.items() if n not in self._slots}
        """The code for each option's value."""
        self.settable = [name for name in self._slots if name not in rule.inputs]
        for name in self.settable:
            is_name = name.isidentifier() and name == unicodedata.normalize("NFKC", name)
            if not is_name or keyword.iskeyword(name) or name in ("self", "super", "OPTIONS"):
                raise ValueError(f"A constructor cannot have the keyword {name!r}. Rename it.")

    def signature(self) -> Iterator[str]:
        """The constructor's keywords. Those with no default come first."""
        yield from (name for name in self.settable if name not in self._given)
        yield from (f"{n}={_code(self._given[n])}" for n in self.settable if n in self._given)

    def reading(self, names: Sequence[str]) -> Iterator[str]:
        """Lines that give each of `names` its value, from `group` or the step's `inputs`."""
        remaining = iter(names)
        for name, (length, absent) in ((n, (s.length, s.absent)) for n, s in self._slots.items()):
            if name in self._rule.inputs:
                yield f"{next(remaining)} = inputs.get({quoted(name)}, 0.0)"
                continue
            value = f"group[{quoted(name)}]"
            targets = ["_" if n in absent else next(remaining) for n in range(length or 0)]
            target = next(remaining) if length is None else ", ".join(targets)
            yield f"{target if length != 0 else '()'}{',' * (length == 1)} = {value}"
            for n in absent:
                problem = quoted(f"This file is for {name}[{n}] = None.")
                yield f"require({value}[{n}] is None, {problem})"

    def checks(self, names: Sequence[str]) -> Iterator[str]:
        """Lines that check the ranges of `names`."""
        remaining = iter(names)
        for name, slots in self._slots.items():
            members = [next(remaining) for _ in range(slots.count)]
            allowed = self._rule.keywords[name].allowed
            if allowed and members:
                below = f" < {allowed.high!r}" * (allowed.high < math.inf)
                tests = (f"{number(allowed.low)} <= {x}{below}" for x in members)
                yield f"require({' and '.join(tests)}, {quoted(f'`{name}` must be {allowed}.')})"


def _code(value: Any) -> str:
    if hasattr(value, "__len__") and not hasattr(value, "data_ptr"):
        return f"({', '.join(map(_code, value))}{',' * (len(value) == 1)})"
    if value is None or type(value) is int:
        return repr(value)
    return repr(float(value)).replace("inf", "math.inf")


def _fixed(value: Any) -> str:
    """The code for an option's value. One that is no literal is recorded by its type."""
    if isinstance(value, str):
        return quoted(value)
    return ascii(value) if is_literal(value) else quoted(f"a {type(value).__name__}")
