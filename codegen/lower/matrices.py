"""Lower the matrix functions, and check their shapes."""

from collections.abc import Sequence
from math import prod
from typing import Any

from symstep.codegen.ir import Domain, DType, Graph, Node, Op, Scope, broadcast
from symstep.rules.language import RuleError
from symstep.rules.language.nodes import Callee


def product(
    graph: Graph, a: Node, b: Node, precision: str, addend: Node | None = None, **weights: float
) -> Node | None:
    """`alpha * a @ b + beta * addend`, or None if the addend has another shape."""
    a, b = graph.as_matrix(a), graph.as_matrix(b)
    left, right = a.domain.extent, b.domain.extent
    if len(left) < 2 or len(left) != len(right) or left[-1] != right[-2]:
        raise RuleError(
            f"`matmul` cannot multiply {list(left)} by {list(right)}. Use `reshape` or "
            "`transpose`, or give this parameter another rule."
        )
    shape = (*broadcast(left[:-2], right[:-2]), left[-2], right[-1])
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
    shape = x.domain.extent
    if len(shape) < 2:
        raise RuleError(f"`transpose` needs a matrix, got the shape {list(shape)}.")
    return graph.matrix("transpose", (*shape[:-2], shape[-1], shape[-2]), x.dtype, x)


def reshape(graph: Graph, x: Node, wanted: Sequence[int]) -> Node:
    x = graph.as_matrix(x)
    numel, known = prod(x.domain.extent), prod(n for n in wanted if n >= 0)
    shape = tuple(numel // max(1, known) if n < 0 else n for n in wanted)
    if prod(shape) != numel or wanted.count(-1) > 1:
        raise RuleError(f"`reshape` cannot make {list(wanted)} from {list(x.domain.extent)}.")
    return x if shape == x.domain.extent else graph.matrix("reshape", shape, x.dtype, x, to=shape)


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
