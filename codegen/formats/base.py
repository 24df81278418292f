"""What a storage format provides. Checkpoints hold its arrays, so a released one is fixed."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Self

from symstep.codegen.ir import Domain, DType, Graph, Node, Ref, Space

Noise = Callable[[int], Node] | None
"""Gives each element so many random bits. With none, values are rounded to the nearest."""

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

    is_unsigned: bool
    """It is never negative, and reaches a root or a denominator."""
    is_linear: bool
    """It grows as the gradient does, and not as its square."""
    block_order: tuple[int, ...] | None
    """For `Encoding.block_order`. None if the state cannot have quantisation blocks."""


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
        """The encoding of the state `key`, if an entry with these keys and dtypes has it so."""
        raise NotImplementedError

    def parts(self, key: str) -> tuple[Part, ...]:
        return (Part(Ref(Space.BUFFER, key), self.dtype),)

    def decode(self, graph: Graph, parts: Sequence[Node]) -> Node:
        raise NotImplementedError

    def encode(self, graph: Graph, value: Node, noise: Noise) -> tuple[Node, ...]:
        """A value for each part."""
        raise NotImplementedError

    @property
    def is_unsigned(self) -> bool:
        return self.dtype is DType.U8

    @property
    def has_scales(self) -> bool:
        return any(part.ref.space is Space.SCALES for part in self.parts(""))
