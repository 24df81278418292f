"""How values are stored: each format is a decode and an encode, written in the IR."""

from collections.abc import Callable

from .graph import Graph
from .ir import DType, Node, Op
from .noise import shift_right

STORED_AS = {
    "float64": DType.F64,
    "float32": DType.F32,
    "float16": DType.F16,
    # As bits, since Triton's interpreter gets bfloat16 wrong and Numba has none.
    "bfloat16": DType.I16,
}
WEIGHT_FORMATS = ("stochastic", "nearest")
STATE_FORMATS = ("float32",)


def decode(graph: Graph, stored: Node) -> Node:
    if stored.dtype is DType.I16:
        stored = graph.bitcast(graph.apply(Op.SHL, graph.cast(stored, DType.I32), 16), DType.F32)
    return graph.cast(stored, graph.element_dtype)


def encode(graph: Graph, value: Node, dtype: DType, noise: Callable[[], Node] | None) -> Node:
    """Round to the stored type: stochastically if given noise, else to the nearest."""
    if dtype is DType.I16:
        return _to_bfloat16(graph, value, noise() if noise else None)
    if dtype is DType.F16 and noise:
        value = _round_to_float16_grid(graph, value, noise())
    return graph.cast(value, dtype)


def _to_bfloat16(graph: Graph, value: Node, noise: Node | None) -> Node:
    graph.owner = "rounding"
    bits = graph.named("bits", graph.bitcast(value, DType.I32))
    if noise:
        nudge = shift_right(graph, noise, 16)
    else:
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
    nudged = graph.apply(Op.ADD, bits, shift_right(graph, noise, 19))
    on_grid = graph.bitcast(graph.apply(Op.AND, nudged, -(2**13)), DType.F32)
    rounded = graph.named("rounded", graph.apply(Op.SUB, on_grid, lift))
    not_positive = graph.where(graph.apply(Op.LT, value, 0.0), graph.apply(Op.NEG, rounded), value)
    return graph.where(graph.apply(Op.LT, 0.0, value), rounded, not_positive)
