"""Every named function of the language, in terms of the few that a back end must spell."""

import math
from collections.abc import Callable

from symstep.codegen.ir import Graph, Node, Op

PRIMITIVES = {
    **dict.fromkeys(("abs", "floor", "ceil", "sqrt", "exp", "expm1", "log", "log1p"), 1),
    **dict.fromkeys(("exp2", "log2", "log10", "erf", "erfc"), 1),
    **dict.fromkeys(("sin", "cos", "tan", "asin", "acos", "atan"), 1),
    **dict.fromkeys(("sinh", "cosh", "tanh", "asinh", "acosh", "atanh"), 1),
    **dict.fromkeys(("maximum", "minimum", "pow", "fmod", "atan2", "hypot"), 2),
}
"""The functions that every back end spells, by C's names, with their numbers of arguments."""

_RECIPROCALS = {"cot": "tan", "sec": "cos", "csc": "sin"}
_RECIPROCALS |= {f"{name}h": f"{base}h" for name, base in _RECIPROCALS.items()}


def _sign(graph: Graph, x: Node) -> Node:
    """Zero and NaN pass through."""
    not_positive = graph.where(graph.apply(Op.LT, x, 0.0), -1.0, x)
    return graph.where(graph.apply(Op.LT, 0.0, x), 1.0, not_positive)


def _heaviside(graph: Graph, x: Node, at_zero: Node) -> Node:
    not_negative = graph.where(graph.apply(Op.EQ, x, 0.0), at_zero, x)
    not_positive = graph.where(graph.apply(Op.LT, x, 0.0), 0.0, not_negative)
    return graph.where(graph.apply(Op.LT, 0.0, x), 1.0, not_positive)


def _mod(graph: Graph, x: Node, modulus: Node) -> Node:
    """SymPy's remainder takes the sign of the modulus, where C's takes that of `x`."""
    remainder = graph.call("fmod", x, modulus)
    opposed = graph.apply(Op.LT, graph.apply(Op.MUL, remainder, _sign(graph, modulus)), 0.0)
    return graph.where(opposed, graph.apply(Op.ADD, remainder, modulus), remainder)


def _sinc(graph: Graph, x: Node) -> Node:
    ratio = graph.apply(Op.DIV, graph.call("sin", x), x)
    return graph.where(graph.apply(Op.EQ, x, 0.0), 1.0, ratio)


def _reciprocal(name: str) -> Callable[..., Node]:
    return lambda graph, x: graph.apply(Op.DIV, 1.0, graph.call(name, x))


def _of_reciprocal(name: str) -> Callable[..., Node]:
    return lambda graph, x: graph.call(name, graph.apply(Op.DIV, 1.0, x))


COMPOSITES: dict[str, Callable[..., Node]] = {
    "sign": _sign,
    "Heaviside": _heaviside,
    "Mod": _mod,
    "sinc": _sinc,
    "frac": lambda graph, x: graph.apply(Op.SUB, x, graph.call("floor", x)),
    "arg": lambda graph, x: graph.where(graph.apply(Op.LT, x, 0.0), math.pi, 0.0),
    **{name: _reciprocal(base) for name, base in _RECIPROCALS.items()},
    **{f"a{name}": _of_reciprocal(f"a{base}") for name, base in _RECIPROCALS.items()},
}
"""The other functions, by SymPy's names."""
