"""Split weights: a bfloat16, and as state some or all of the other bits of its float32."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Self

from symstep.codegen.ir import DType, Graph, Node, Op, Ref, Space

from .base import Encoding, Part, RandomBits
from .floats import BFLOAT16_LIMIT

RESIDUAL_KEY, _LOW = "weight_residual", "_low"
RESIDUAL_KEYS = RESIDUAL_KEY, RESIDUAL_KEY + _LOW


@dataclass(frozen=True)
class Residual(Encoding):
    """What a float32 weight has beyond its bfloat16: the high byte of an int16, or both bytes.

    They lie apart because collectives cannot carry int16.
    """

    has_low_byte: bool = False

    @classmethod
    def recognise(cls, key: str, dtypes: Mapping[str, str]) -> Self | None:
        return cls(DType.I8, has_low_byte=key + _LOW in dtypes) if key in dtypes else None

    def parts(self, key: str) -> tuple[Part, ...]:
        keys = [key, key + _LOW] if self.has_low_byte else [key]
        return tuple(Part(Ref(Space.BUFFER, name), DType.I8) for name in keys)

    def decode(self, graph: Graph, parts: Sequence[Node]) -> Node:
        high, *low = (graph.cast(part, DType.I32) for part in parts)
        value = graph.apply(Op.SHL, high, 8)
        return graph.apply(Op.OR, value, graph.apply(Op.AND, low[0], 0xFF)) if low else value

    def encode(self, graph: Graph, value: Node, noise: RandomBits) -> tuple[Node, ...]:
        parts = [graph.apply(Op.SHR, value, 8)] + [value] * self.has_low_byte
        return tuple(graph.cast(part, DType.I8) for part in parts)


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
        is_within = graph.apply(Op.LT, graph.call("abs", value), BFLOAT16_LIMIT - 2.0**112)
        bits = graph.where(is_within, graph.apply(Op.ADD, bits, noise), bits)
    bits = graph.named("bits", graph.where(graph.apply(Op.NE, value, value), 0x7FC00000, bits))
    return graph.cast(graph.apply(Op.SHR, graph.apply(Op.ADD, bits, 0x8000), 16), DType.I16), bits
