"""References to the memory that kernels read and write."""

from enum import StrEnum, auto
from typing import NamedTuple

from .types import TENSOR, Domain, DType, Fold

QUANT_BLOCK = 32
"""The consecutive elements of a row that share a scale in a quantised format."""


class Space(StrEnum):
    """A kind of memory."""

    WEIGHT = auto()
    GRADIENT = auto()
    BUFFER = auto()
    """State that is an array."""
    SCALES = auto()
    """State with one value for each quantisation block."""
    SCALAR = auto()
    """State with one float64 for each tensor."""
    HYPERPARAMETER = auto()
    FACT = auto()
    """A `TensorFact`."""
    SLOT = auto()
    """One float64 for each tensor, which lasts for a step."""
    PARTIAL = auto()
    """A reduction's float64 for each block, which lasts for a step."""
    SCRATCH = auto()
    """An array that lasts for a step."""
    ROWS = auto()
    """The int64 index that pairs a sparse gradient's rows with the parameter's."""


class TensorFact(StrEnum):
    """What the host tells a kernel about a tensor: its size, position and seed."""

    ACTIVE = auto()
    """1 if the tensor has a gradient on this step."""
    NUMEL = auto()
    SIZE = auto()
    NOISE_KEY = auto()
    """A signed 32-bit hash of the seed and the parameter's position."""
    INVERSE_STRIDE = auto()
    INDEX_WEIGHT = auto()
    """With the one above, turns a position in memory into a logical index."""
    INDEX_BASE = auto()
    """The logical index of a shard's first element."""


class Ref(NamedTuple):
    """One variable or array in a space."""

    space: Space
    name: str = ""
    """The key of state, or the name of a hyperparameter, a fact or a probe."""
    number: int = 0
    """A fact's axis, or what tells one temporary from the others."""
    fold: Fold | None = None
    """If set, it holds a part for each block along the reduced axes, still to be folded."""
    domain: Domain = TENSOR
    dtype: DType = DType.F64
    """With the domain, the type of a scratch array."""

    def __str__(self) -> str:
        inside = {
            Space.FACT: f"{self.name}, {self.number}",
            Space.SLOT: self.name or str(self.number),
            Space.PARTIAL: f"{self.fold}, {self.number}",
            Space.SCRATCH: f"{self.fold or ''} {self.number} per {self.domain}".strip(),
        }.get(self.space, self.name)
        return f"{self.space}[{inside}]" if inside else self.space


WEIGHT, GRADIENT, ROWS = Ref(Space.WEIGHT), Ref(Space.GRADIENT), Ref(Space.ROWS)
ACTIVE, NOISE_KEY = Ref(Space.FACT, TensorFact.ACTIVE), Ref(Space.FACT, TensorFact.NOISE_KEY)
ARRAYS = (Space.WEIGHT, Space.GRADIENT, Space.BUFFER, Space.SCALES, Space.SCRATCH)
STATE = (Space.BUFFER, Space.SCALES, Space.SCALAR)
