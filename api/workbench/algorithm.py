"""A rule as an algorithm block for a paper."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

from symstep.rules.language import Rule, Trace
from symstep.rules.language.latex.lines import Line, Typeset
from symstep.rules.language.latex.notation import Notation, escape
from symstep.rules.language.latex.printer import number
from symstep.rules.language.rule import require_rule

_ELEMENTWISE = "Powers, quotients and functions of tensors act on each element."


def latex(
    rule: Rule,
    /,
    *,
    shape: Sequence[int] | None = None,
    symbols: Mapping[str, str] | None = None,
    **settings: Any,
) -> str:
    """An `algorithm` environment, for the packages amsmath, algorithm and algpseudocode.

    Args:
        rule: Any rule.
        shape: Of a parameter, for a rule that asks for it.
        symbols: LaTeX of your own for some of the rule's names: `{"w": r"\\theta"}`.
        **settings: The rule's keywords. They choose the variant, and are shown as its values.
    """
    trace = require_rule(rule).example(shape, **settings)
    parts = Typeset(trace, rule.inputs, symbols)
    glyphs = parts.notation.glyphs
    weight, gradient = glyphs[trace.weight], glyphs[trace.gradient]
    summary = escape(re.split(r"\n\n|(?<=\.)\s+(?=[A-Z])", (rule.__doc__ or "").strip())[0])
    given = [f"weights ${weight.at(1)}${_form(trace)}", *_constants(rule, trace, parts, settings)]
    supplied = [s for s in trace.hyperparameters if s.name in rule.inputs]
    starts = [
        f"${line.left} \\gets {line.right}${_alias(variable.name, parts.notation)}"
        for variable, line in zip(trace.state, parts.starts, strict=True)
    ]
    body = [
        f"\\Require {', '.join(given)}",
        *([f"\\State {', '.join(starts)}"] if starts else []),
        r"\For{$t = 1, 2, \dots$}",
        rf"  \State ${gradient.at()} \gets \nabla f_t({weight.at()})$",
        *(f"  \\State receive ${glyphs[symbol].at()}$" for symbol in supplied),
        *(f"  {_statement(line)}" for line in parts.steps),
        r"\EndFor",
        *map(_statement, parts.views),
    ]
    return "\n".join(
        [
            r"% \usepackage{amsmath, algorithm, algpseudocode}",
            f"% {_ELEMENTWISE}",
            r"\begin{algorithm}",
            f"\\caption{{\\texttt{{{escape(rule.name)}}}{f': {summary}' if summary else ''}}}",
            r"\begin{algorithmic}[1]",
            # Fractions on lines that follow each other would touch.
            r"\raggedright \setlength{\itemsep}{2pt}",
            *body,
            r"\end{algorithmic}",
            r"\end{algorithm}",
            "",
        ]
    )


def _statement(line: Line) -> str:
    return rf"\State $\displaystyle {line.left} \gets {line.right}$"


def _form(trace: Trace) -> str:
    """What the equations assume of the parameter."""
    if trace.shape:
        return " of shape $" + r" \times ".join(map(str, trace.shape)) + "$"
    return "" if trace.rank is None else f" of rank {trace.rank}"


def _alias(name: str, notation: Notation) -> str:
    return f"~(\\texttt{{{escape(name)}}})" if name in notation.renamed else ""


def _constants(rule: Rule, trace: Trace, parts: Typeset, settings: Mapping[str, Any]) -> list[str]:
    """The hyperparameters that the equations read, with the values that they have."""
    known, values = rule.defaults | dict(settings), []
    for name, keyword in rule.keywords.items():
        numbers: list[Any] = []
        keyword.read(known.get(name, 1.0), numbers)
        has_value = name in known and not keyword.is_input
        values += [f" = {number(float(x))}" if has_value else "" for x in numbers]
    return [
        f"\\mbox{{${parts.notation.glyphs[symbol].at()}{value}$"
        f"{_alias(symbol.name, parts.notation)}}}"
        for symbol, value in zip(trace.hyperparameters, values, strict=True)
        if symbol in trace.symbols and symbol.name not in rule.inputs
    ]
