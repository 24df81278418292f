"""What differs between two rules, as equations."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from difflib import SequenceMatcher
from typing import Any, NamedTuple

from symstep.rules.language import Rule
from symstep.rules.language.latex.lines import Line, Typeset, aligned
from symstep.rules.language.latex.notation import word

from .settings import share_out

_COLOURS = {"-": "red", "+": "blue", " ": "gray"}


class Row(NamedTuple):
    mark: str
    """Minus if only the first rule has it, plus if only the second, and a space if both do."""
    text: str
    typeset: Line


@dataclass(frozen=True, repr=False)
class Difference:
    """Two rules' equations, lined up. It prints as a diff, and is false if nothing differs."""

    names: tuple[str, str]
    rows: tuple[Row, ...]

    @property
    def removed(self) -> list[str]:
        return [row.text for row in self.rows if row.mark == "-"]

    @property
    def added(self) -> list[str]:
        return [row.text for row in self.rows if row.mark == "+"]

    def __bool__(self) -> bool:
        return bool(self.removed or self.added)

    def __repr__(self) -> str:
        first, second = self.names
        if not self:
            return f"{first} and {second} have the same equations at these settings."
        rows = (f"{row.mark} {row.text}" for row in self.rows)
        return "\n".join([f"--- {first}", f"+++ {second}", *rows])

    def latex(self) -> str:
        """An `aligned` environment, for the packages amsmath and xcolor."""
        named = zip("-+", self.names, strict=True)
        cells = [(mark, "", word(name, "mathtt")) for mark, name in named]
        cells += [(row.mark, row.typeset.left, f"{{}}= {row.typeset.right}") for row in self.rows]
        return aligned(
            "{} && {} & {}".format(
                *(f"{{\\color{{{_COLOURS[mark]}}} {{{cell}}}}}" for cell in (mark, left, right))
            )
            for mark, left, right in cells
        )

    def _repr_latex_(self) -> str | None:
        return f"$${self.latex()}$$" if self else None


def difference(
    a: Rule, b: Rule, /, *, shape: Sequence[int] | None = None, **settings: Any
) -> Difference:
    """A diff of two rules: the keywords whose values differ, and then the equations.

    Each setting goes to those of the two that have it. `shape` is that of a parameter.
    """
    for_a, for_b = share_out(settings, [a, b])
    ours, theirs = _keywords(a, for_a), _keywords(b, for_b)
    rows = [Row("-", text, line) for text, line in ours.items() if text not in theirs]
    rows += [Row("+", text, line) for text, line in theirs.items() if text not in ours]
    old, new = _equations(a, shape, for_a), _equations(b, shape, for_b)
    matcher = SequenceMatcher(None, [x[0] for x in old], [x[0] for x in new], autojunk=False)
    for tag, old_start, old_end, new_start, new_end in matcher.get_opcodes():
        if tag != "equal":
            rows += [Row("-", *line) for line in old[old_start:old_end]]
        rows += [Row(" " if tag == "equal" else "+", *line) for line in new[new_start:new_end]]
    return Difference((a.name, b.name), tuple(rows))


def _keywords(rule: Rule, settings: Mapping[str, Any]) -> dict[str, Line]:
    lines = {}
    for name, value in (rule.defaults | dict(settings)).items():
        # 0 and 0.0 are one value.
        shown = f"{value:.15g}" if type(value) in (int, float) else repr(value)
        typeset = Line(rf"\text{{keyword }} {word(name, 'mathtt')}", word(shown, "mathtt"))
        lines[f"keyword {name} = {shown}"] = typeset
    return lines


def _equations(
    rule: Rule, shape: Sequence[int] | None, settings: Mapping[str, Any]
) -> list[tuple[str, Line]]:
    trace = rule.example(shape, **settings)
    return list(zip(trace.describe(), Typeset(trace, rule.inputs).lines, strict=True))
