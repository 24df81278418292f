"""The language's reductions, in terms of sums and maxima."""

from functools import partial, reduce
from math import prod

from symstep.codegen.ir import (
    ELEMENT,
    MODEL,
    TENSOR,
    Across,
    Domain,
    DType,
    Fold,
    Graph,
    Node,
    Op,
    Scope,
    Statistic,
    TensorFact,
)

Axes = tuple[int, ...] | None
"""With None, a whole tensor is reduced into one float64."""


def statistic(graph: Graph, name: str, x: Node, axes: Axes) -> Node:
    """`total`, `total_square`, `mean`, `norm`, `rms` or `amax` of each tensor, as one operation."""
    domain = _reduced(graph, x, axes)
    if not x.domain.is_array or domain == x.domain or graph.join(domain) != domain:
        return expand(graph, Statistic(name, axes), x)  # It is no reduction for any kernel.
    dtype = DType.F64 if axes is None else x.dtype
    return graph.node(Op.STATISTIC, dtype, domain, x, attribute=Statistic(name, axes))


def expand(graph: Graph, what: Statistic, x: Node) -> Node:
    name, axes = what
    if name == "amax":
        return _fold(graph, Fold.MAX, x, axes)
    # Squaring after widening keeps the norm of 1e-30 and of 1e30 in range.
    summand = graph.cast(x, graph.sum_dtype) if axes is None and x.domain.is_array else x
    if name in ("total_square", "norm", "rms") and x.scope is Scope.MATRIX:
        summand = graph.node(Op.MUL, summand.dtype, x.domain, summand, summand)
    elif name in ("total_square", "norm", "rms"):
        summand = graph.apply(Op.MUL, summand, summand)
    result = _fold(graph, Fold.SUM, summand, axes)
    if name in ("mean", "rms"):
        result = graph.apply(Op.DIV, result, extent(graph, x, axes))
    return graph.call("sqrt", result) if name in ("norm", "rms") else result


def over_model(graph: Graph, fold: Fold, x: Node, key: str) -> Node:
    """Fold a scalar of each tensor that has a gradient."""
    # An empty tensor's own mean is NaN, and must not spoil the model's.
    has_elements = graph.apply(Op.LT, 0.0, graph.fact(TensorFact.NUMEL))
    share = graph.where(graph.apply(Op.AND, graph.is_active(), has_elements), x, fold.identity)
    return graph.node(Op.EXCHANGE, DType.F64, MODEL, share, attribute=Across(fold, key))


def extent(graph: Graph, x: Node, axes: Axes = None) -> Node:
    """How many values `x` has along some axes, or in all."""
    if x.domain == ELEMENT and axes is None:
        return graph.fact(TensorFact.NUMEL)
    if x.scope is Scope.MATRIX:
        shape = x.domain.extent
        return graph.constant(prod(shape if axes is None else (shape[axis] for axis in axes)))
    varying = (axis for axis in graph.axes_of(x.domain) if axes is None or axis in axes)
    sizes = (graph.fact(TensorFact.SIZE, axis) for axis in varying)
    return reduce(partial(graph.apply, Op.MUL), sizes, graph.constant(1))


def _reduced(graph: Graph, x: Node, axes: Axes) -> Domain:
    if axes is None:
        return TENSOR
    if x.scope is Scope.MATRIX:
        sizes = enumerate(x.domain.extent)
        return Domain(Scope.MATRIX, tuple(1 if axis in axes else n for axis, n in sizes))
    return graph.along(axis for axis in graph.axes_of(x.domain) if axis not in axes)


def _fold(graph: Graph, fold: Fold, x: Node, axes: Axes) -> Node:
    if x.scope is Scope.MATRIX:
        over = tuple(range(len(x.domain.extent))) if axes is None else axes
        shape = _reduced(graph, x, over).extent
        x = graph.matrix(f"fold_{fold}", shape, x.dtype, x, axes=over) if over else x
        return graph.node(Op.HANDOFF, DType.F64, TENSOR, x) if axes is None else x
    if not x.domain.is_array or (domain := _reduced(graph, x, axes)) == x.domain:
        return x
    dtype = DType.F64 if axes is None else x.dtype
    varying = graph.sharded if x.domain == ELEMENT else x.domain.extent
    x = graph.node(Op.REDUCE, dtype, domain, x, attribute=fold)
    if apart := tuple(a for a in graph.sharded if a in varying and a not in domain.extent):
        return graph.node(Op.SHARDS, dtype, domain, x, attribute=Across(fold, axes=apart))
    return x
