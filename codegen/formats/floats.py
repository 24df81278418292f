"""Floats of one dtype, for weights, gradients and state, rounded to the nearest or at random."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Self

from symstep.codegen.ir import DType, Graph, Node, Op

from .base import AS_BITS, Encoding, RandomBits, StateTraits

STORED_AS = {x.value: AS_BITS.get(x, x) for x in (DType.F64, DType.F32, DType.F16, DType.BF16)}
"""The dtypes that weights and gradients may have, and how kernels see each."""

_LARGEST_FLOAT16, _LARGEST_BFLOAT16 = 65504.0, 2.0**128 - 2.0**120
BFLOAT16_LIMIT = 2.0**128 - 2.0**119
"""From here on the nearest bfloat16 is infinite."""


@dataclass(frozen=True)
class Floats(Encoding):
    """State in the elements' own dtype. State of a dtype that no format claims is read as this."""

    @classmethod
    def choose(cls, traits: StateTraits) -> Self | None:
        return None

    @classmethod
    def recognise(cls, key: str, dtypes: Mapping[str, str]) -> Self | None:
        return cls(DType.F64 if dtypes[key] == DType.F64 else DType.F32) if key in dtypes else None

    def decode(self, graph: Graph, parts: Sequence[Node]) -> Node:
        return decode(graph, parts[0])

    def encode(self, graph: Graph, value: Node, noise: RandomBits) -> tuple[Node, ...]:
        return (encode(graph, value, STORED_AS[self.dtype], noise),)


class BFloat16(Floats):
    """State in bfloat16."""

    @classmethod
    def choose(cls, traits: StateTraits) -> Self | None:
        return cls(DType.BF16)

    @classmethod
    def recognise(cls, key: str, dtypes: Mapping[str, str]) -> Self | None:
        return cls(DType.BF16) if dtypes.get(key) == DType.BF16 else None


def decode(graph: Graph, stored: Node) -> Node:
    if stored.dtype is DType.I16:
        stored = graph.bitcast(graph.apply(Op.SHL, graph.cast(stored, DType.I32), 16), DType.F32)
    return graph.cast(stored, graph.element_dtype)


def encode(graph: Graph, value: Node, dtype: DType, noise: RandomBits) -> Node:
    if dtype is DType.I16:
        return _to_bfloat16(graph, value, noise)
    if dtype is DType.F16 and noise:
        value = _round_to_float16_grid(graph, value, noise(13))
    return graph.cast(value, dtype)


def _to_bfloat16(graph: Graph, value: Node, noise: RandomBits) -> Node:
    graph.owner = "rounding"
    bits = graph.named("bits", graph.bitcast(value, DType.I32))
    if noise:
        # Past the largest value noise could carry into infinity. This product keeps the leading
        # bits there, overflows just where the nearest value does, and leaves a NaN one.
        beyond = graph.bitcast(graph.apply(Op.MUL, value, 2.0**128 / BFLOAT16_LIMIT), DType.I32)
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
