"""Random bits as a hash of the seed, the step, the parameter, the buffer and the element."""

import math
import zlib
from collections.abc import Sequence

from symstep.codegen.ir import ELEMENT, LINALG, Domain, Draw, DType, Graph, Node, Op, TensorFact

_ROUNDS = ((16, 0x7FEB352D), (15, 0x846CA68B), (16, 1))
"""The shifts and multipliers of Chris Wellons's lowbias32."""


def expand(graph: Graph, draw: Draw, step: Node, domain: Domain) -> Node:
    distribution = _uniform if draw.name == "uniform" else _normal
    if domain == ELEMENT:
        return distribution(graph, step, _logical_index(graph), draw.stream)
    stack, extent = graph.as_matrix(step), domain.extent
    positions = graph.matrix(LINALG + "counting", extent, DType.I64, stack, to=extent)
    return distribution(graph, step, _wrap(graph, positions), draw.stream)


def _shift_right(graph: Graph, bits: Node, places: int) -> Node:
    """Shift 32 bits, filling with zeros."""
    return graph.apply(Op.AND, graph.apply(Op.SHR, bits, places), 2 ** (32 - places) - 1)


def _mix(graph: Graph, bits: Node, rounds: Sequence[tuple[int, int]] = _ROUNDS) -> Node:
    """A bijective 32-bit hash."""
    for places, multiplier in rounds:
        folded = graph.apply(Op.XOR, bits, _shift_right(graph, bits, places))
        bits = graph.apply(Op.MUL, folded, multiplier)
    return bits


def _wrap(graph: Graph, whole_number: Node) -> Node:
    return graph.cast(graph.cast(whole_number, DType.I64), DType.I32)


def _logical_index(graph: Graph) -> Node:
    """The element's row-major index modulo 2**32, wherever its layout and its shard put it."""
    index = _index_in_shard(graph, graph.permuted_dims)
    if graph.sharded:
        index = graph.apply(Op.ADD, index, _wrap(graph, graph.fact(TensorFact.INDEX_BASE)))
    return index


def _index_in_shard(graph: Graph, permuted_dims: int) -> Node:
    """Counted from the shard's first element, in the strides of the whole tensor.

    For a permuted layout it is a weighted sum of the quotients of the position by each stride.
    The quotients come from float64 products, as no vector unit divides integers.
    """
    position = graph.named("position", graph.node(Op.INDEX, DType.I64, ELEMENT))
    index = _wrap(graph, position)
    if not permuted_dims:
        return index
    index = graph.apply(Op.MUL, index, _wrap(graph, graph.fact(TensorFact.INDEX_WEIGHT, 0)))
    offset = graph.cast(position, DType.F64)
    for dim in range(1, permuted_dims):
        quotient = _wrap(
            graph, graph.apply(Op.MUL, offset, graph.fact(TensorFact.INVERSE_STRIDE, dim))
        )
        weight = _wrap(graph, graph.fact(TensorFact.INDEX_WEIGHT, dim))
        index = graph.apply(Op.ADD, index, graph.apply(Op.MUL, quotient, weight))
    return graph.named("index", index)


def _counter(graph: Graph, step: Node, index: Node, stream: str) -> Node:
    moment = _mix(graph, graph.apply(Op.ADD, _wrap(graph, step), zlib.crc32(stream.encode())))
    key = _mix(graph, graph.apply(Op.XOR, moment, _wrap(graph, graph.fact(TensorFact.NOISE_KEY))))
    graph.named("step_key", graph.cast(key, DType.F64))
    return graph.apply(Op.ADD, graph.apply(Op.MUL, index, 0x9E3779B9), key)


def _random_bits(graph: Graph, step: Node, index: Node, stream: str) -> Node:
    """32 bits for each element. Different streams are independent."""
    owner, graph.owner = graph.owner, "hash"
    bits = graph.named("noise", _mix(graph, _counter(graph, step, index, stream)))
    graph.owner = owner
    return bits


def rounding_noise(graph: Graph, step: Node, buffer: str, bits: int) -> Node:
    """A few bits for each element. All buffers share a hash, and differ in its last multiplier."""
    index = _logical_index(graph)
    owner, graph.owner = graph.owner, "hash"
    shared = _mix(graph, _counter(graph, step, index, "rounding"), (_ROUNDS[0], (15, 1)))
    product = graph.apply(Op.MUL, graph.named("hashed", shared), zlib.crc32(buffer.encode()) | 1)
    graph.owner = owner
    return graph.named(f"{buffer}_noise", _shift_right(graph, product, 32 - bits))


def _uniform(graph: Graph, step: Node, index: Node, stream: str) -> Node:
    """The middle of one of 2**23 equal intervals, so never 0 or 1, and exact in float32."""
    interval = _shift_right(graph, _random_bits(graph, step, index, stream), 9)
    middle = graph.apply(Op.ADD, graph.cast(interval, graph.element_dtype), 0.5)
    return graph.apply(Op.MUL, middle, 2.0**-23)


def _normal(graph: Graph, step: Node, index: Node, stream: str) -> Node:
    """By the Box-Muller transform."""
    u, v = (_uniform(graph, step, index, f"{stream} {part}") for part in ("radius", "angle"))
    radius = graph.call("sqrt", graph.apply(Op.MUL, -2.0, graph.call("log", u)))
    return graph.apply(Op.MUL, radius, graph.call("cos", graph.apply(Op.MUL, math.tau, v)))
