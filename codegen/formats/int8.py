"""int8 state: a byte for each element, and a scale for each quantisation block."""

import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Self

from symstep.codegen.ir import DType, Graph, Node, Op, Ref, Space

from .base import Encoding, Part, RandomBits, StateTraits, largest_in_block

_CODES, _SCALES = "_codes", "_scales"
_TWO, _SIGN = 0x40000000, 0x80000000
_LARGEST_FLOAT32 = 2.0**128 - 2.0**104


@dataclass(frozen=True)
class Codes(Encoding):
    """Codes that stand for `value = scale * (y - 2)`.

    The byte is the leading bits of the float `y`, from 2 upwards. That curve is linear near zero
    and logarithmic beyond, costs a shift, and keeps stochastic rounding free of bias. int8 has a
    sign and 4 octaves. uint8 has 16 octaves, enough for squares, and rounds nothing to zero.
    """

    is_linear: bool = False
    """A denominator that is no square gets a higher floor, above the noise of signed codes."""

    @classmethod
    def choose(cls, traits: StateTraits) -> Self | None:
        if traits.block_order is None:
            return None
        return cls(
            DType.U8 if traits.must_stay_positive else DType.I8,
            traits.block_order,
            traits.is_linear,
        )

    @classmethod
    def recognise(cls, key: str, dtypes: Mapping[str, str]) -> Self | None:
        if key not in dtypes and (dtype := dtypes.get(key + _CODES)) in (DType.I8, DType.U8):
            pattern = re.compile(rf"{re.escape(key + _SCALES)}((?:_\d+)*)")
            for match in filter(None, map(pattern.fullmatch, map(str, dtypes))):
                return cls(DType(dtype), tuple(map(int, match[1].split("_")[1:])))
        return None

    @property
    def has_sign(self) -> bool:
        return self.dtype is DType.I8

    @property
    def _shift(self) -> int:
        return 18 if self.has_sign else 19

    @property
    def _last_level(self) -> float:
        """The last code's `y - 2`."""
        return 31.5 - 2 if self.has_sign else 2**17 - 2**12 - 2

    @property
    def _reach(self) -> float:
        """Just below the last level, so that no rounding carries beyond it."""
        return self._last_level * (1 - 2**-20)

    def parts(self, key: str) -> tuple[Part, ...]:
        scales = key + _SCALES + "".join(f"_{axis}" for axis in self.block_order)
        codes = Part(Ref(Space.BUFFER, key + _CODES), self.dtype)
        return codes, Part(Ref(Space.SCALES, scales), DType.F32)

    def decode(self, graph: Graph, parts: Sequence[Node]) -> Node:
        codes, scale = parts
        bits = graph.apply(Op.SHL, graph.cast(codes, DType.I32), self._shift)

        def masked(mask: int) -> Node:
            kept = graph.apply(Op.AND, bits, mask)
            return graph.bitcast(graph.apply(Op.OR, kept, _TWO), DType.F32)

        if self.has_sign:
            level = graph.apply(Op.SUB, masked(_SIGN | 0x7F << self._shift), masked(_SIGN))
        else:
            level = graph.apply(Op.SUB, masked(0xFF << self._shift), 2.0)
        return graph.apply(Op.MUL, level, scale)

    def encode(self, graph: Graph, value: Node, noise: RandomBits) -> tuple[Node, ...]:
        name = graph.owner
        magnitude = graph.call("abs", value)
        if not self.has_sign:  # The proof of its sign cannot cover state that was edited.
            magnitude = graph.where(graph.apply(Op.LE, 0.0, value), value, math.nan)
        largest = graph.named(f"{name}_largest", largest_in_block(graph, magnitude))
        top = _at_least(graph, largest, 2.0**-109)  # So that the gain is finite.
        gain = graph.apply(Op.DIV, self._reach, top)
        y = graph.apply(Op.ADD, graph.apply(Op.MUL, magnitude, gain), 2.0)
        y = y if self.has_sign else _at_least(graph, y, 256.0 if self.is_linear else 2.125)
        nudge = noise(self._shift) if noise else 1 << self._shift - 1
        bits = graph.apply(Op.ADD, graph.bitcast(y, DType.I32), nudge)
        code = graph.named(f"{name}_code", graph.apply(Op.SHR, bits, self._shift))
        if self.has_sign:
            sign = graph.apply(Op.SHR, graph.bitcast(value, DType.I32), 24)
            code = graph.apply(Op.OR, code, graph.apply(Op.AND, sign, 0x80))
        # The last code stands for a little more than the block's largest, and could overflow.
        scale, most = graph.apply(Op.MUL, top, 1 / self._reach), _LARGEST_FLOAT32 / self._last_level
        scale = graph.where(graph.apply(Op.LT, most, scale), most, scale)
        is_zero_or_infinite = graph.apply(Op.EQ, graph.apply(Op.ADD, largest, largest), largest)
        return graph.cast(code, DType.I8), graph.where(is_zero_or_infinite, largest, scale)


def _at_least(graph: Graph, x: Node, least: float) -> Node:
    """One instruction on a CPU, where `maximum` takes three."""
    return graph.where(graph.apply(Op.LT, x, least), least, x)
