"""How floats are stored in 16 bits, alone or with a residual. Each format is written in the IR."""

from collections.abc import Callable

from symstep.codegen.ir import DType, Graph, Node, Op

Noise = Callable[[int], Node] | None
"""Gives each element so many random bits. With none, values are rounded to the nearest."""

STORED_AS = {
    "float64": DType.F64,
    "float32": DType.F32,
    "float16": DType.F16,
    # As bits, since Triton's interpreter gets bfloat16 wrong and Numba has none.
    "bfloat16": DType.I16,
}
WEIGHT_FORMATS = ("stochastic", "nearest", "split16", "split8")
STATE_FORMATS = ("float32", "bfloat16", "int8")
RANDOMLY_ROUNDED = ("stochastic", "split8")

_LARGEST_FLOAT16, _LARGEST_BFLOAT16 = 65504.0, 2.0**128 - 2.0**120
_BFLOAT16_LIMIT = 2.0**128 - 2.0**119
"""From here on the nearest bfloat16 is infinite."""


def decode(graph: Graph, stored: Node) -> Node:
    if stored.dtype is DType.I16:
        stored = graph.bitcast(graph.apply(Op.SHL, graph.cast(stored, DType.I32), 16), DType.F32)
    return graph.cast(stored, graph.element_dtype)


def encode(graph: Graph, value: Node, dtype: DType, noise: Noise) -> Node:
    if dtype is DType.I16:
        return _to_bfloat16(graph, value, noise)
    if dtype is DType.F16 and noise:
        value = _round_to_float16_grid(graph, value, noise(13))
    return graph.cast(value, dtype)


def join(graph: Graph, weight: Node, residual: Node) -> Node:
    """The float32 that a bfloat16 weight and the rest of its bits stand for."""
    joined = graph.bitcast(
        graph.apply(Op.ADD, graph.bitcast(weight, DType.I32), residual), DType.F32
    )
    # A weight that was set to zero, beside a stale negative residual, would read as NaN.
    return graph.where(graph.apply(Op.NE, joined, joined), weight, joined)


def split(graph: Graph, value: Node, noise: Node | None) -> tuple[Node, Node]:
    """The nearest bfloat16, and bits whose low half is the signed residual."""
    graph.owner = "rounding"
    bits = graph.bitcast(value, DType.I32)
    if noise:  # It could carry the last 256 values below the limit over it.
        is_within = graph.apply(Op.LT, graph.call("abs", value), _BFLOAT16_LIMIT - 2.0**112)
        bits = graph.where(is_within, graph.apply(Op.ADD, bits, noise), bits)
    bits = graph.named("bits", graph.where(graph.apply(Op.NE, value, value), 0x7FC00000, bits))
    return graph.cast(graph.apply(Op.SHR, graph.apply(Op.ADD, bits, 0x8000), 16), DType.I16), bits


def _to_bfloat16(graph: Graph, value: Node, noise: Noise) -> Node:
    graph.owner = "rounding"
    bits = graph.named("bits", graph.bitcast(value, DType.I32))
    if noise:
        # Past the largest value noise could carry into infinity. This product keeps the leading
        # bits there, overflows just where the nearest value does, and leaves a NaN one.
        beyond = graph.bitcast(graph.apply(Op.MUL, value, 2.0**128 / _BFLOAT16_LIMIT), DType.I32)
        is_within = graph.apply(Op.LT, graph.call("abs", value), _LARGEST_BFLOAT16)
        nudged = graph.where(is_within, graph.apply(Op.ADD, bits, noise(16)), beyond)
        return graph.cast(graph.named("rounded", graph.apply(Op.SHR, nudged, 16)), DType.I16)
    is_odd = graph.apply(Op.AND, graph.apply(Op.SHR, bits, 16), 1)
    nudge = graph.apply(Op.ADD, is_odd, 0x7FFF)
    rounded = graph.named("rounded", graph.apply(Op.SHR, graph.apply(Op.ADD, bits, nudge), 16))
    # The carry could turn a NaN into a zero or an infinity.
    return graph.cast(graph.where(graph.apply(Op.NE, value, value), 0x7FC0, rounded), DType.I16)


def _round_to_float16_grid(graph: Graph, value: Node, noise: Node) -> Node:
    graph.owner = "rounding"
    smallest_normal = 2.0**-14
    magnitude = graph.named("magnitude", graph.call("abs", value))
    # Subnormals have the spacing of the lowest normal binade, so they are rounded up there.
    lift = graph.where(graph.apply(Op.LT, magnitude, smallest_normal), smallest_normal, 0.0)
    bits = graph.bitcast(graph.apply(Op.ADD, magnitude, graph.named("lift", lift)), DType.I32)
    nudged = graph.apply(Op.ADD, bits, noise)
    on_grid = graph.bitcast(graph.apply(Op.AND, nudged, -(2**13)), DType.F32)
    # Past the largest value noise could carry into infinity, so the cast takes the nearest.
    is_within = graph.apply(Op.LT, magnitude, _LARGEST_FLOAT16)
    rounded = graph.where(is_within, graph.apply(Op.SUB, on_grid, lift), magnitude)
    rounded = graph.named("rounded", rounded)
    not_positive = graph.where(graph.apply(Op.LT, value, 0.0), graph.apply(Op.NEG, rounded), value)
    return graph.where(graph.apply(Op.LT, 0.0, value), rounded, not_positive)
