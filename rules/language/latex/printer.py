"""Print one expression of a trace as LaTeX, with its terms in the order that a paper has them."""

from collections.abc import Iterable
from itertools import pairwise
from typing import Any

import sympy
from sympy import Basic, Expr, Symbol
from sympy.core.relational import Relational
from sympy.logic.boolalg import BooleanFunction
from sympy.printing.latex import LatexPrinter

from symstep.rules.language import nodes
from symstep.rules.language.trace import Trace

from .levels import CONSTANT, TENSOR, Levels
from .notation import Notation, word

_REDUCTIONS = {"total": "sum", "rms": "RMS", "amax": "max", "amin": "min"}
_RESULTS = {
    "trace": ["tr"],
    "eigh": ["eigenvalues", "eigenvectors"],
    "qr": ["QR_Q", "QR_R"],
    "svd": ["SVD_U", "SVD_S", "SVD_Vt"],
    "topk": ["top", "argtop"],
}
_SUBSCRIPTS = {"...": r"\ldots", "None": r"\mathrm{new}"}
_USUAL = ("axis", -1), ("diagonal", 0)


def number(value: float) -> str:
    digits, _, exponent = f"{value:.12g}".partition("e")
    if not exponent:
        return digits.replace("inf", r"\infty")
    power = f"10^{{{int(exponent)}}}"
    return power if digits == "1" else rf"{digits} \times {power}"


def _fenced(text: str, left: str = "(", right: str = ")") -> str:
    """Text in brackets. They grow only around something tall, as that forbids a line break."""
    if any(tall in text for tall in (r"\frac", r"\begin", r"\sqrt")):
        return rf"\left{left} {text} \right{right}"
    return f"{left}{text}{right}"


class ExpressionPrinter(LatexPrinter):
    """Prints a trace's expressions. `step` is None for the step `t`, or 1 for initial values."""

    def __init__(self, trace: Trace, notation: Notation, step: int | None = None) -> None:
        super().__init__()
        self._trace, self._glyphs, self._step = trace, notation.glyphs, step
        self._shapes = Levels(trace)
        self._firsts = {v.is_first for v in trace.state}
        self._old = {v.previous for v in trace.state}
        written = (*trace.hyperparameters, *(a.symbol for a in trace.assignments))
        self._position = {symbol: n for n, symbol in enumerate(written)}

    def _print(self, value: Any, **options: Any) -> str:
        value = self._bare(value)
        match value:
            case Symbol() if value in self._firsts:
                return "t = 1"
            case sympy.Not() if value.args[0] in self._firsts:
                return "t > 1"
            case Symbol() if value is self._trace.step and self._step:
                return str(self._step)
            case Symbol():
                return self._glyphs[value].at(self._step)
            case sympy.Float():
                return number(float(value))
            case sympy.Add():
                return self._sum(value)
            case sympy.Mul() | sympy.Pow():
                return self._quotient(value)
            case sympy.Piecewise():
                return self._cases(value)
            case sympy.Max() | sympy.Min():
                return self._applied(type(value).__name__.lower(), self._ordered(value.args))
            case sympy.Mod():
                return r" \bmod ".join(map(self._base, value.args))
            case sympy.Abs():
                return _fenced(self._print(value.args[0]), r"\lvert ", r"\rvert ")
            case sympy.sign() | sympy.exp() | sympy.Heaviside():
                return self._applied(type(value).__name__, getattr(value, "pargs", value.args))
            case sympy.And() | sympy.Or():
                joint = r" \land " if isinstance(value, sympy.And) else r" \lor "
                parts = ((self._print(x), isinstance(x, BooleanFunction)) for x in value.args)
                return joint.join(_fenced(text) if nested else text for text, nested in parts)
            case sympy.Eq() if isinstance(value.lhs, nodes.Opaque) and value.rhs == 0:
                return rf"\lnot {self._print(value.lhs)}"
            case Relational() if self._shapes.level(value.lhs) < self._shapes.level(value.rhs):
                return self._print(value.reversed)
        return self._own(value) or super()._print(value, **options)

    def right_side(self, value: Basic) -> str:
        """One side of an equation. A condition goes in brackets, as it may have its own `=`."""
        text = self.doprint(value)
        return text if isinstance(value, Expr) else _fenced(text, "[", "]")

    def _own(self, value: Any) -> str | None:
        """The functions that the language adds."""
        match value:
            case nodes.Reduction():
                over = word("model") if value.spans_model else ""
                if value.axes is not None:
                    axes = ",".join(f"{{{axis}}}" for axis in value.axes) or r"\emptyset"
                    over = rf"\mathrm{{axis}}\,{axes}"
                below = f"_{{{over}}}" if over else ""
                if isinstance(value, nodes.Norm):
                    return _fenced(self._print(value.operand), r"\lVert ", r"\rVert ") + below
                name = type(value).__name__.lower()
                return self._applied(_REDUCTIONS.get(name, name), [value.operand], below)
            case nodes.Opaque():
                return self._factor(value.args[0])
            case nodes.Epsilon():
                return r"\epsilon_{\mathrm{machine}}"
            case nodes.Noise():
                law = "N" if isinstance(value, nodes.Normal) else "U"
                draw = f"_{{{value.args[2] + 1}}}" * (len(self._trace.atoms(nodes.Noise)) > 1)
                sizes = r" \times ".join(map(str, value.extent or ()))
                return rf"\mathcal{{{law}}}{draw}(0, 1)" + f"^{{{sizes}}}" * bool(sizes)
            case nodes.Linalg():
                return self._linalg(value)
            case nodes.Matmul():
                left, right = map(self._bare, value.args[:2])
                joint = r" \cdot " if self._is_word(left) or self._is_word(right) else r" \, "
                return joint.join(
                    _fenced(self._print(x)) if x.is_Mul or x.is_Add else self._factor(x)
                    for x in (left, right)
                )
            case nodes.Transpose():
                return rf"{self._base(value.args[0])}^{{\top}}"
            case nodes.Reshape():
                sizes = r" \times ".join(f"{{{n}}}" for n in value.args[1])
                return self._applied("reshape", value.args[:1], f"_{{{sizes}}}")
            case nodes.Call():
                callee, result, *operands = value.args
                below = f"_{{{result + 1}}}" * (len(callee.shapes) > 1)
                return self._applied(callee.name.strip("_"), operands, below)
            case nodes.Builtin():
                return self._applied(type(value).__name__.lower(), value.args)
        return None

    def _linalg(self, value: nodes.Linalg) -> str:
        x, options = value.operands[0], value.options
        match value.name:
            case "eye" | "zeros":
                return "I" if value.name == "eye" else r"\mathbf{0}"
            case "matrix_power" | "whole_power":
                power = self._print(value.operands[1]) if value.operands[1:] else options["power"]
                return f"{_fenced(self._print(x))}^{{{power}}}"
            case "solve_triangular":
                inverse, b = f"{_fenced(self._print(x))}^{{-1}}", self._base(value.operands[1])
                return r" \, ".join((inverse, b) if options["left"] else (b, inverse))
            case "sliced":
                entries = (_SUBSCRIPTS.get(x, x.replace(":", "{:}")) for x in value.subscript)
                whole = self._print(x) if isinstance(x, nodes.Result) else self._base(x)
                return f"{whole}[{', '.join(entries)}]"
        names = _RESULTS.get(value.name)
        shown = (x for key, x in options.items() if x is not None and (key, x) not in _USUAL)
        below = ",".join(f"{{{x}}}" for x in shown)
        name = names[value.result] if names else value.name
        return self._applied(name, value.operands, f"_{{{below}}}" * bool(below))

    def _bare(self, value: Any) -> Any:
        """The value without the reshapes and transposes that cancel."""
        shape = self._shapes.of
        if isinstance(value, sympy.UnevaluatedExpr) or (
            isinstance(value, nodes.Reshape) and shape(value) == shape(value.args[0])
        ):
            return self._bare(value.args[0])
        inner = self._bare(value.args[0]) if isinstance(value, nodes.Transpose) else None
        if isinstance(inner, nodes.Transpose):
            return self._bare(inner.args[0])
        if isinstance(inner, nodes.Matmul):
            left, right, precision = inner.args
            if nodes.Transpose in (type(left), type(right)):
                return nodes.Matmul(nodes.Transpose(right), nodes.Transpose(left), precision)
        return value

    def _applied(self, name: str, operands: Iterable[Basic], below: str = "") -> str:
        return word(name) + below + _fenced(", ".join(map(self._print, operands)))

    def _ordered(self, terms: Iterable[Expr]) -> list[Expr]:
        """Terms in a paper's order: the old value, new terms, weight decay, then constants."""

        def sort_key(term: Expr) -> tuple[Any, ...]:
            symbols, weight = term.free_symbols, self._trace.weight
            return (
                _is_negative(term),
                term is not weight and not symbols & self._old,
                term.is_Number,
                -self._shapes.level(term),
                weight in symbols,
                max((self._position.get(s, -1) for s in symbols), default=0),
                sympy.default_sort_key(term),
            )

        return sorted(terms, key=sort_key)

    def _sum(self, value: Expr) -> str:
        first, *rest = map(self._term, self._ordered(value.args))
        return first + "".join(f" - {x[1:]}" if x[0] == "-" else f" + {x}" for x in rest)

    def _term(self, value: Expr) -> str:
        return _fenced(self._print(value)) if isinstance(value, sympy.Mod) else self._print(value)

    def _quotient(self, value: Expr) -> str:
        above, below, sign = [], [], ""
        for factor in sympy.Mul.make_args(value):
            if factor.is_Number:
                sign = "-" * (bool(sign) != bool(factor.is_negative))
                top, bottom = abs(factor).as_numer_denom()
                above += [top] * (float(top) != 1)
                below += [bottom] * (bottom != 1)
            elif factor.is_Pow and factor.exp.is_Number and factor.exp.is_negative:
                below.append(sympy.Pow(factor.base, -factor.exp, evaluate=factor.exp == -1))
            else:
                above.append(factor)
        if not below:
            return sign + self._product(above, alone=not sign)
        return rf"{sign}\frac{{{self._product(above)}}}{{{self._product(below)}}}"

    def _product(self, factors: list[Expr], alone: bool = True) -> str:
        """A product, with coefficients before the tensors that they scale."""
        level = self._shapes.level

        def sort_key(x: Expr) -> tuple[Any, ...]:
            positions = sorted(self._position.get(s, -1) for s in x.free_symbols)
            is_call = x.is_Function or (x.is_Add and level(x) == CONSTANT)
            return not x.is_Number, level(x), is_call, positions, sympy.default_sort_key(x)

        factors = sorted(map(self._bare, factors), key=sort_key)
        if not factors or (alone and len(factors) == 1 and not factors[0].is_Pow):
            return self._print(factors[0]) if factors else "1"
        is_mixed = sum(level(x) == TENSOR for x in factors) > 1
        text, *rest = (
            _fenced(self._print(x)) if is_mixed and isinstance(x, nodes.Matmul) else self._factor(x)
            for x in factors
        )
        for (before, after), shown in zip(pairwise(factors), rest, strict=True):
            if level(before) == TENSOR:
                text += rf" \odot {shown}"
            elif self._is_word(before) or self._is_word(after) or shown[0].isdigit():
                text += rf" \cdot {shown}"
            else:
                text += rf" \, {shown}"
        return text

    def _is_word(self, value: Expr) -> bool:
        is_raised = value.is_Pow or isinstance(value, nodes.Transpose)
        value = self._bare(value.args[0]) if is_raised else value
        return value in self._glyphs and self._glyphs[value].is_word

    def _factor(self, value: Expr) -> str:
        if value.is_Pow and value.exp is sympy.S.Half:
            return rf"\sqrt{{{self._print(value.base)}}}"
        if value.is_Pow and not (value.exp.is_Number and value.exp.is_negative):
            exponent = str(value.exp) if value.exp.is_Rational else self._print(value.exp)
            return f"{self._base(value.base)}^{{{exponent}}}"
        text = self._print(value)
        is_loose = isinstance(value, sympy.Add | sympy.Mod | BooleanFunction) or value.is_Relational
        return _fenced(text) if is_loose or text.startswith((r"\begin", "-")) else text

    def _base(self, value: Expr) -> str:
        """The value in a form that can take a superscript."""
        value = self._bare(value)
        text = self._print(value)
        is_atom = (value.is_Symbol or value.is_Number) and not any(
            mark in text for mark in ("^", r"\frac")
        )
        is_closed = isinstance(value, sympy.Abs | nodes.Norm)
        return text if (is_atom and text[0] != "-") or is_closed else _fenced(text)

    def _cases(self, value: Expr) -> str:
        pairs = list(value.args)
        while pairs[-1].cond is sympy.true and isinstance(pairs[-1].expr, sympy.Piecewise):
            pairs += pairs.pop().expr.args
        if [pair.expr for pair in pairs] == [1, 0] and pairs[1].cond is sympy.true:
            return r"\mathbf{1}" + _fenced(self._print(pairs[0].cond), "[", "]")
        rows = (
            rf"{self._print(result)} & "
            + (r"\text{otherwise}" if test is sympy.true else rf"\text{{if }} {self._print(test)}")
            for result, test in pairs
        )
        return r"\begin{cases} " + r" \\ ".join(rows) + r" \end{cases}"


def _is_negative(term: Expr) -> bool:
    return bool(term.as_coeff_Mul()[0].is_negative)
