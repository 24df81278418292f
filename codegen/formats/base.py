"""What a storage format provides. Checkpoints hold its arrays, so a released one is fixed."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Self

from symstep.codegen.ir import ELEMENT, CompilerError, Domain, DType, Graph, Node, Op, Ref, Space

RandomBits = Callable[[int], Node] | None
"""Given `n`, an int32 in [0, 2**n) for each element. With None, round to the nearest."""

AS_BITS = {DType.BF16: DType.I16, DType.U8: DType.I8}
"""Triton's interpreter gets bfloat16 wrong and Numba has none, so kernels move it as bits."""


class Part(NamedTuple):
    """One tensor in `optimizer.state[p]`."""

    ref: Ref
    dtype: DType

    def load(self, graph: Graph, domain: Domain, name: str = "") -> Node:
        return graph.load(
            self.ref, AS_BITS.get(self.dtype, self.dtype), domain, name or self.ref.name
        )


class StateTraits(NamedTuple):
    """What is known of a state whose encoding is being chosen."""

    must_stay_positive: bool
    """It is never negative and reaches a denominator, so no rounding may take it to zero."""
    is_linear: bool
    """It grows as the gradient does, and not as its square."""
    block_order: tuple[int, ...] | None
    """For `Encoding.block_order`, or None if the state cannot have quantisation blocks."""


@dataclass(frozen=True)
class Encoding:
    """The arrays that hold one state, and how a kernel decodes and encodes them."""

    dtype: DType
    """That of the array with a value for each element."""
    block_order: tuple[int, ...] = ()
    """The order of the axes that quantisation blocks run along, unless it is row-major."""

    @classmethod
    def choose(cls, traits: StateTraits) -> Self | None:
        """The encoding for a state that is asked to have this format. None leaves it in float32."""
        raise NotImplementedError

    @classmethod
    def recognise(cls, key: str, dtypes: Mapping[str, str]) -> Self | None:
        """The encoding, if this format wrote `key`. Its keys and dtypes must be like no other's."""
        raise NotImplementedError

    def parts(self, key: str) -> tuple[Part, ...]:
        """The arrays. For sharding, their dtypes must be ones that collectives carry: no int16."""
        return (Part(Ref(Space.BUFFER, key), self.dtype),)

    def decode(self, graph: Graph, parts: Sequence[Node]) -> Node:
        """The state's value as a float, from a load of each part."""
        raise NotImplementedError

    def encode(self, graph: Graph, value: Node, noise: RandomBits) -> tuple[Node, ...]:
        """A value for each part, of the dtype that it is loaded as."""
        raise NotImplementedError

    def load(self, graph: Graph, key: str) -> Node:
        return self.decode(graph, [part.load(graph, ELEMENT) for part in self.parts(key)])

    def stores(self, graph: Graph, key: str, value: Node, noise: RandomBits) -> dict[Ref, Node]:
        """Kernels store through raw addresses, so a wrong dtype would overrun an array."""
        pairs = list(zip(self.parts(key), self.encode(graph, value, noise), strict=True))
        for part, x in pairs:
            if x.dtype is not (dtype := AS_BITS.get(part.dtype, part.dtype)):
                raise CompilerError(f"{self} encodes `{part.ref.name}` as {x.dtype}, not {dtype}")
        return {part.ref: x for part, x in pairs}

    @property
    def has_sign(self) -> bool:
        return True

    @property
    def has_scales(self) -> bool:
        return any(part.ref.space is Space.SCALES for part in self.parts(""))


def largest_in_block(graph: Graph, magnitude: Node) -> Node:
    """As integers, float32s keep their order and NaN is the largest. -0.0 is the least."""
    return graph.bitcast(graph.apply(Op.QUANT_MAX, graph.bitcast(magnitude, DType.I32)), DType.F32)
