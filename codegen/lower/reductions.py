"""Lower the language's reductions to sums and maxima."""

from functools import partial, reduce
from math import inf, prod

from symstep.codegen.ir import (
    ELEMENT,
    TENSOR,
    Across,
    Domain,
    DType,
    Fold,
    Graph,
    Node,
    Op,
    Scope,
    TensorFact,
)
from symstep.rules.language import RuleError, nodes


def reduction_key(rule: str, reduction: nodes.Reduction) -> str:
    """The name under which all variants of all rules contribute to one model reduction."""
    return f"{rule} {reduction.site}"


def lower_reduction(graph: Graph, e: nodes.Reduction, x: Node, rule: str, sum_dtype: DType) -> Node:
    if x.scope is Scope.MATRIX:
        x = graph.bring(x, graph.join(x.domain), graph.element_dtype)
    axes = None if e.axes is None else _axes(graph, x, e.axes)
    site = reduction_key(rule, e) if e.spans_model else None
    fold = partial(_fold, graph, axes)
    if isinstance(e, nodes.Amax):
        return fold(Fold.MAX, x, site)
    if isinstance(e, nodes.Amin):
        return graph.apply(Op.NEG, fold(Fold.MAX, graph.apply(Op.NEG, x), site))
    # Squaring after widening keeps the norm of 1e-30 and of 1e30 in range.
    is_wide = axes is None and x.domain.is_array
    summand = graph.cast(x, sum_dtype) if is_wide else x
    is_root = isinstance(e, nodes.Norm | nodes.Rms)
    if is_root and x.scope is Scope.MATRIX:
        summand = graph.node(Op.MUL, summand.dtype, x.domain, summand, summand)
    elif is_root:
        summand = graph.apply(Op.MUL, summand, summand)
    result = fold(Fold.SUM, summand, site)
    if isinstance(e, nodes.Mean | nodes.Rms):
        count = _fold(graph, None, Fold.SUM, extent(graph, x, axes), site and f"{site} count")
        # A step of empty tensors alone must not leave NaN in model-wide state.
        result = graph.apply(Op.DIV, result, graph.call("maximum", count, 1.0) if site else count)
    return graph.call("sqrt", result) if is_root else result


def all_finite(graph: Graph, x: Node) -> Node:
    """Whether no tensor of any rule has a NaN or an infinity in `x`."""
    largest = _fold(graph, None, Fold.MAX, graph.call("abs", x), "largest gradient")
    return graph.named("is_finite", graph.apply(Op.LT, largest, inf))


def extent(graph: Graph, x: Node, axes: tuple[int, ...] | None = None) -> Node:
    """How many values `x` has along some axes, or in all."""
    if x.domain == ELEMENT and axes is None:
        return graph.fact(TensorFact.NUMEL)
    if x.scope is Scope.MATRIX:
        shape = x.domain.extent
        return graph.constant(prod(shape if axes is None else (shape[axis] for axis in axes)))
    varying = (axis for axis in graph.axes_of(x.domain) if axes is None or axis in axes)
    sizes = (graph.fact(TensorFact.SIZE, axis) for axis in varying)
    return reduce(partial(graph.apply, Op.MUL), sizes, graph.constant(1))


def size(graph: Graph, x: Node, axis: int) -> Node:
    if x.domain == ELEMENT:
        return graph.fact(TensorFact.SIZE, axis)
    return extent(graph, x, _axes(graph, x, (axis,))) if x.domain.is_array else graph.constant(1)


def _axes(graph: Graph, x: Node, axes: tuple[int, ...]) -> tuple[int, ...]:
    rank = len(x.domain.extent if x.scope is Scope.MATRIX else graph.shape)
    for axis in axes:
        if not -rank <= axis < rank:
            raise RuleError(f"there is no axis {axis} at rank {rank}. Branch on `w.ndim` first.")
    return tuple(sorted({axis % rank for axis in axes}))


def _fold(
    graph: Graph, axes: tuple[int, ...] | None, fold: Fold, x: Node, site: str | None
) -> Node:
    if x.scope is Scope.MATRIX:
        x = _fold_matrix(graph, axes, fold, x)
    elif x.domain.is_array:
        kept = [axis for axis in graph.axes_of(x.domain) if axis not in (axes or ())]
        domain = TENSOR if axes is None else graph.along(kept)
        if domain != x.domain:
            dtype = DType.F64 if axes is None else x.dtype
            varying = graph.sharded if x.domain == ELEMENT else x.domain.extent
            apart = tuple(a for a in graph.sharded if a in varying and a not in domain.extent)
            x = graph.node(Op.REDUCE, dtype, domain, x, attribute=fold)
            if apart:
                x = graph.node(Op.SHARDS, dtype, domain, x, attribute=Across(fold, axes=apart))
    if site is None:
        return x
    # An empty tensor's own mean is NaN, and must not spoil the model's.
    has_elements = graph.apply(Op.LT, 0.0, graph.fact(TensorFact.NUMEL))
    counts = graph.apply(Op.AND, graph.is_active(), has_elements)
    share = graph.where(counts, x, fold.identity)
    return graph.node(
        Op.EXCHANGE, DType.F64, Domain(Scope.MODEL), share, attribute=Across(fold, site)
    )


def _fold_matrix(graph: Graph, axes: tuple[int, ...] | None, fold: Fold, x: Node) -> Node:
    over = tuple(range(len(x.domain.extent))) if axes is None else axes
    shape = tuple(1 if axis in over else n for axis, n in enumerate(x.domain.extent))
    x = graph.matrix(f"fold_{fold}", shape, x.dtype, x, axes=over) if over else x
    return graph.node(Op.HANDOFF, DType.F64, TENSOR, x) if axes is None else x
