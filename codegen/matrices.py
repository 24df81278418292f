"""Lower the matrix functions, and check their shapes."""

from collections.abc import Sequence
from math import prod
from typing import Any

from symstep.rules.language import RuleError
from symstep.rules.language.nodes import Callee

from .graph import Graph, broadcast
from .ir import DType, Node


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
    if addend is not None and (addend.domain.shape_for(graph.shape) != shape or len(shape) > 2):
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
    dtype = graph.element_dtype
    known: list[Any] = graph.callees
    if callee not in known:
        known.append(callee)
    args = (graph.cast(graph.as_matrix(graph.number(x)), dtype) for x in operands)
    results = graph.matrix("call", (), dtype, *args, callee=known.index(callee))
    graph.named(f"{callee.name}_results", results)
    return graph.matrix("pick", callee.shapes[result], dtype, results, result=result)
