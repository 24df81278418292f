"""Every named function of the language, in terms of the few that a back end must spell."""

import math
from collections.abc import Callable
from functools import reduce

from symstep.codegen.ir import Graph, Node, Op

PRIMITIVES = {
    **dict.fromkeys(("abs", "floor", "ceil", "sqrt", "exp", "expm1", "log", "log1p"), 1),
    **dict.fromkeys(("exp2", "log2", "log10", "erf", "erfc"), 1),
    **dict.fromkeys(("sin", "cos", "tan", "asin", "acos", "atan"), 1),
    **dict.fromkeys(("sinh", "cosh", "tanh", "asinh", "acosh", "atanh"), 1),
    **dict.fromkeys(("maximum", "minimum", "pow", "fmod", "atan2", "hypot"), 2),
}
"""The functions of `Op.CALL`, with their numbers of arguments."""

_RENAMED = {"Abs": "abs", "ceiling": "ceil"}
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


def _extreme(function: str) -> Callable[..., Node]:
    return lambda graph, *xs: reduce(lambda a, b: graph.call(function, a, b), xs)


_DERIVED: dict[str, Callable[..., Node]] = {
    "sign": _sign,
    "Heaviside": _heaviside,
    "Mod": _mod,
    "sinc": _sinc,
    "Max": _extreme("maximum"),
    "Min": _extreme("minimum"),
    "frac": lambda graph, x: graph.apply(Op.SUB, x, graph.call("floor", x)),
    "re": lambda graph, x: x,
    "Opaque": lambda graph, x: x,
    "conjugate": lambda graph, x: x,
    "UnevaluatedExpr": lambda graph, x: x,
    "im": lambda graph, x: graph.constant(0.0),
    "arg": lambda graph, x: graph.where(graph.apply(Op.LT, x, 0.0), math.pi, 0.0),
}


def apply_function(graph: Graph, name: str, *args: Node) -> Node:
    """Apply the SymPy function of this name."""
    if name in _DERIVED:
        return _DERIVED[name](graph, *args)
    if name in _RECIPROCALS:
        return graph.apply(Op.DIV, 1.0, graph.call(_RECIPROCALS[name], *args))
    if name.removeprefix("a") in _RECIPROCALS:
        return graph.call(f"a{_RECIPROCALS[name[1:]]}", graph.apply(Op.DIV, 1.0, *args))
    return graph.call(_RENAMED.get(name, name), *args)
