"""Lower the language's reductions and sizes, and check their axes."""

from symstep.codegen.composites.statistics import Axes, extent, over_model, statistic
from symstep.codegen.ir import ELEMENT, Fold, Graph, Node, Op, Scope, TensorFact
from symstep.rules.language import RuleError, nodes


def reduction_key(rule: str, reduction: nodes.Reduction) -> str:
    """The name under which all variants of all rules contribute to one model reduction."""
    return f"{rule} {reduction.site}"


def lower_reduction(graph: Graph, e: nodes.Reduction, x: Node, rule: str) -> Node:
    if x.scope is Scope.MATRIX:
        x = graph.as_operand(x, graph.join(x.domain), graph.element_dtype)
    axes = None if e.axes is None else _axes(graph, x, e.axes)
    name, key = type(e).__name__.lower(), reduction_key(rule, e) if e.spans_model else None
    if name == "amin":
        return graph.apply(Op.NEG, _reduce(graph, "amax", graph.apply(Op.NEG, x), axes, key))
    return _reduce(graph, name, x, axes, key)


def size(graph: Graph, x: Node, axis: int) -> Node:
    if x.domain == ELEMENT:
        return graph.fact(TensorFact.SIZE, axis)
    return extent(graph, x, _axes(graph, x, (axis,))) if x.domain.is_array else graph.constant(1)


def _reduce(graph: Graph, name: str, x: Node, axes: Axes, key: str | None) -> Node:
    if key is None:
        return statistic(graph, name, x, axes)
    if name == "amax":
        return over_model(graph, Fold.MAX, statistic(graph, name, x, None), key)
    is_root = name in ("norm", "rms")
    share = statistic(graph, "total_square" if is_root else "total", x, None)
    result = over_model(graph, Fold.SUM, share, key)
    if name in ("mean", "rms"):
        count = over_model(graph, Fold.SUM, extent(graph, x), f"{key} count")
        # A step of empty tensors alone must not leave NaN in model-wide state.
        result = graph.apply(Op.DIV, result, graph.call("maximum", count, 1.0))
    return graph.call("sqrt", result) if is_root else result


def _axes(graph: Graph, x: Node, axes: tuple[int, ...]) -> tuple[int, ...]:
    rank = len(x.domain.extent if x.scope is Scope.MATRIX else graph.shape)
    for axis in axes:
        if not -rank <= axis < rank:
            raise RuleError(f"there is no axis {axis} at rank {rank}. Branch on `w.ndim` first.")
    return tuple(sorted({axis % rank for axis in axes}))
