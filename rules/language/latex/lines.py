"""A trace as lines of LaTeX, and those lines as a display for a notebook."""

from collections.abc import Collection, Iterable, Mapping
from typing import NamedTuple

from symstep.rules.language.trace import Trace

from .notation import Notation, word
from .printer import ExpressionPrinter


class Line(NamedTuple):
    left: str
    right: str


class Typeset:
    """A trace's initial values, equations and views in LaTeX. `inputs` are the step's inputs."""

    def __init__(
        self, trace: Trace, inputs: Collection[str] = (), symbols: Mapping[str, str] | None = None
    ) -> None:
        self.notation = Notation(trace, inputs, symbols or {})
        now = ExpressionPrinter(trace, self.notation).right_side
        start = ExpressionPrinter(trace, self.notation, step=1).right_side
        self.starts = [Line(start(v.previous), start(v.initial)) for v in trace.state]
        self.steps = [Line(now(a.symbol), now(a.value)) for a in trace.assignments]
        # A view is taken after the step, when `w` is the new weight.
        after = {trace.weight: trace.new_weight}
        self.views = [
            Line(rf"\text{{view }} {word(name, 'mathtt')}", now(view.value.xreplace(after)))
            for name, view in trace.views.items()
        ]

    @property
    def lines(self) -> list[Line]:
        """One for each line of `Trace.describe`."""
        return [*(line for line in self.starts if line.right != "0"), *self.steps, *self.views]

    @property
    def legend(self) -> str:
        renamed = self.notation.renamed.items()
        return r",\quad ".join(rf"{g.at()}\colon {word(name, 'mathtt')}" for name, g in renamed)

    def display(self) -> str:
        """The equations in order, over a legend of the letters that stand for longer names."""
        body = aligned(f"{left} &= {right}" for left, right in self.lines)
        if not self.legend:
            return body
        return f"\\begin{{gathered}}\n{body} \\\\[6pt]\n{self.legend}\n\\end{{gathered}}"


def aligned(rows: Iterable[str]) -> str:
    return "\\begin{aligned}\n" + " \\\\\n".join(rows) + "\n\\end{aligned}"
