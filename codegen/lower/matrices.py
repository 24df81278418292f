"""Lower the matrix functions, and check their shapes."""

from collections.abc import Sequence
from typing import Any

from symstep.codegen.ir import LINALG, Domain, DType, Graph, MatrixOp, Node, Op, Scope, reachable
from symstep.rules.language import RuleError, shapes
from symstep.rules.language.nodes import Callee, Linalg


def product(
    graph: Graph, a: Node, b: Node, precision: str, addend: Node | None = None, **weights: float
) -> Node | None:
    """`alpha * a @ b + beta * addend`, or None if the addend has another shape."""
    a, b = graph.as_matrix(a), graph.as_matrix(b)
    left, right = a.domain.extent, b.domain.extent
    shape, rank = shapes.of_product(left, right), max(2, len(left), len(right))
    if (len(left), len(right)) != (rank, rank):
        if addend is not None:
            return None
        b = reshape(graph, b, (*right, 1)) if len(right) == 1 else b
        whole: Any = product(graph, _padded(graph, a, rank), _padded(graph, b, rank), precision)
        return reshape(graph, whole, shape)
    dtype = DType(precision or graph.element_dtype)
    is_broadcast = left[:-2] != right[:-2]
    if addend is not None and (addend.domain.shape_for(graph.shape) != shape or is_broadcast):
        return None
    operands = [a, b] if addend is None else [a, b, graph.as_matrix(addend)]
    return graph.matrix(
        "product", shape, dtype, *(graph.cast(x, dtype) for x in operands), **weights
    )


def transpose(graph: Graph, x: Node) -> Node:
    x = graph.as_matrix(x)
    return graph.matrix("transpose", shapes.of_transpose(x.domain.extent), x.dtype, x)


def reshape(graph: Graph, x: Node, wanted: Sequence[int]) -> Node:
    x = graph.as_matrix(x)
    shape = shapes.of_reshape(x.domain.extent, wanted)
    return x if shape == x.domain.extent else graph.matrix("reshape", shape, x.dtype, x, to=shape)


def linalg(graph: Graph, e: Linalg, operands: Sequence[Node]) -> Node:
    """One result of one of `shapes.OPERATIONS`. Its other results share the work."""
    dtype, args = graph.element_dtype, [graph.as_matrix(x) for x in operands]
    found, options = shapes.resolve(e.name, [x.domain.extent for x in args], e.options)
    args = [graph.cast(x, dtype) for x in args]
    if e.name == "diag" and not options["embeds"] and _is_batch_of_vectors(args[0]):
        raise RuleError(f"`diag` needs {shapes.DIAG_NEEDS}, got a batch of vectors.")
    if e.name == "solve_triangular":
        args = [_padded(graph, x, len(found[0])) for x in args]
    elif e.name in ("gather", "scatter"):
        indexed = found[0] if e.name == "scatter" else args[0].domain.extent
        args[1] = _indices(args[1], indexed[options["axis"]])
    elif e.name in ("matrix_power", "quantile") and not operands[1].domain.is_array:
        args[1] = graph.broadcast_to(operands[1], Domain(Scope.MATRIX), graph.sum_dtype)
    if not e.has_siblings:
        return graph.matrix(LINALG + e.name, found[0], dtype, *args, **options)
    results = graph.named(
        f"{e.name}_results", graph.matrix(LINALG + e.name, (), dtype, *args, **options)
    )
    held = DType.I64 if (e.name, e.result) == ("topk", 1) else dtype
    return graph.cast(graph.matrix("pick", found[e.result], held, results, result=e.result), dtype)


def _padded(graph: Graph, x: Node, rank: int) -> Node:
    return reshape(graph, x, (1,) * (rank - len(x.domain.extent)) + x.domain.extent)


def _is_batch_of_vectors(x: Node) -> bool:
    """Whether it comes, element by element, from eigenvalues, singular values or diagonals."""
    for node in reachable([x], lambda node: node.op is Op.MATRIX):
        if node.op is Op.MATRIX and node.domain == x.domain:
            options = node.get(MatrixOp).options
            source = (node.args[0] if node.name == "pick" else node).name.removeprefix(LINALG)
            which = options.get("result", options.get("embeds"))
            if (source, which) in (("eigh", 0), ("svd", 1), ("diag", False)):
                return True
    return False


def _indices(x: Node, count: int) -> Node:
    """Those of `topk` come straight, as integers. Any others are floats."""
    if x.op is Op.CAST and x.args[0].dtype is DType.I64:
        return x.args[0]
    if x.dtype is DType.F32 and count > 2**24:
        raise RuleError(
            f"float32 cannot hold every index into {count} values. Pass those of `topk` on "
            "unchanged, or `reshape` into shorter rows."
        )
    return x


def call(graph: Graph, callee: Callee, result: int, operands: Sequence[Node]) -> Node:
    """One result of a function, as numbers. `operand` makes its operands."""
    dtype, shape = graph.element_dtype, callee.shapes[result]
    known: list[Any] = graph.callees
    if callee not in known:
        known.append(callee)
    fixed: dict[str, Any] = {"callee": known.index(callee), "floats": dtype.value}
    results = graph.matrix("call", (), dtype, *operands, **fixed)
    graph.named(f"{callee.name}_results", results)
    picked = graph.matrix("pick", shape, dtype, results, result=result)
    return graph.matrix("as_numbers", shape, dtype, picked, **fixed)


def operand(graph: Graph, x: Node, is_integer: bool, scalar_dtype: DType) -> Node:
    """A value as a called function gets it. Another's result comes straight, in its own type."""
    if x.op is Op.MATRIX and x.name == "as_numbers":
        return x.args[0]
    number = graph.number(x)
    if number.domain.is_array:
        number = graph.cast(graph.as_matrix(number), graph.element_dtype)
    else:
        number = graph.broadcast_to(number, Domain(Scope.MATRIX), scalar_dtype)
    if x.dtype is DType.BOOL or is_integer:
        return graph.cast(number, DType.I64 if is_integer else DType.BOOL)
    return number
