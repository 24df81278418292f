"""The intermediate representation: typed operations, and the places that values live in."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from enum import IntEnum, StrEnum, auto
from string import ascii_lowercase
from typing import Any, NamedTuple


class DType(StrEnum):
    BOOL = "bool"
    I8 = "int8"
    U8 = "uint8"
    """Only in `optimizer.state`. Kernels see the same bits as `I8`."""
    I16 = "int16"
    I32 = "int32"
    I64 = "int64"
    BF16 = "bfloat16"
    """Only in matrix stages. Fused kernels handle it as bits."""
    F16 = "float16"
    F32 = "float32"
    F64 = "float64"

    @property
    def is_float(self) -> bool:
        return "float" in self

    @property
    def size(self) -> int:
        return int(self.lstrip(ascii_lowercase)) // 8


class Scope(IntEnum):
    """How finely a value varies. An operation takes the finest scope among its operands."""

    CONSTANT = auto()
    GROUP = auto()
    """Depends on hyperparameters alone."""
    MODEL = auto()
    TENSOR = auto()
    AXIS = auto()
    """Varies along some of the parameter's axes, as a mean over each row does."""
    ELEMENT = auto()
    MATRIX = auto()
    """Has a shape of its own, and is computed by torch."""


class Domain(NamedTuple):
    scope: Scope
    extent: tuple[int, ...] = ()
    """The axes of an `AXIS` value, or the shape of a `MATRIX` value."""

    @property
    def is_array(self) -> bool:
        return self.scope >= Scope.AXIS

    def shape_for(self, parameter: tuple[int, ...]) -> tuple[int, ...]:
        if self.scope is Scope.AXIS:
            return tuple(n if axis in self.extent else 1 for axis, n in enumerate(parameter))
        return tuple(parameter) if self.scope is Scope.ELEMENT else self.extent

    def __str__(self) -> str:
        has_extent = self.scope in (Scope.AXIS, Scope.MATRIX)
        return self.scope.name.lower() + str(list(self.extent)) * has_extent


TENSOR, ELEMENT = Domain(Scope.TENSOR), Domain(Scope.ELEMENT)


class Op(StrEnum):
    CONSTANT = auto()
    LOAD = auto()
    """The content of a `Place` before the step."""
    INDEX = auto()
    """An element's position in its tensor's memory."""
    BROADCAST = auto()
    """A float64 scalar, as each element of its tensor sees it."""
    REDUCE = auto()
    """Over the axes that the result's domain lacks. The attribute is a `Fold`."""
    HANDOFF = auto()
    """An array, as a stage over another domain sees it."""
    MATRIX = auto()
    """The attribute is a function of the matrix library, and its fixed arguments."""
    EXCHANGE = auto()
    """Over the model's tensors. The attribute is a `Fold` and the reduction's key."""
    SHARDS = auto()
    """Over the ranks that hold a tensor. The attribute is a `Fold` and the axes that it spans."""
    GROUP_MAX = auto()
    """The largest of the integers, none negative, in an element's group of `GROUP_SIZE`."""
    CAST = auto()
    BITCAST = auto()
    CALL = auto()
    """An elementary function, named by the attribute as in C."""
    WHERE = auto()
    ADD = auto()
    SUB = auto()
    MUL = auto()
    DIV = auto()
    NEG = auto()
    LT = auto()
    LE = auto()
    EQ = auto()
    NE = auto()
    AND = auto()
    OR = auto()
    XOR = auto()
    NOT = auto()
    SHL = auto()
    SHR = auto()
    """Keeps the sign."""


class Fold(StrEnum):
    SUM = auto()
    MAX = auto()
    """NaN wins."""

    @property
    def identity(self) -> float:
        return 0.0 if self is Fold.SUM else float("-inf")


class Kind(StrEnum):
    """Where a value lives between stages."""

    WEIGHT = auto()
    GRADIENT = auto()
    BUFFER = auto()
    """State that is an array."""
    SCALES = auto()
    """State with one float32 for each group of elements in a row."""
    SCALAR = auto()
    """State with one float64 for each tensor."""
    HYPERPARAMETER = auto()
    FACT = auto()
    """Something that the host knows about a tensor. The key is a `Fact` and its argument."""
    SLOT = auto()
    """Scratch: one float64 for each tensor."""
    PARTIAL = auto()
    """Scratch: one float64 for each block of elements."""
    SCRATCH = auto()
    """An array that lasts for one step. The key is a `Scratch`."""
    ROWS = auto()
    """The int64 index that pairs a sparse gradient's rows with the parameter's."""


class Scratch(NamedTuple):
    serial: int
    domain: Domain
    dtype: DType
    fold: Fold | None = None
    """If set, it holds one array for each tile along the reduced axes, still to be folded."""

    def __str__(self) -> str:
        return f"{self.fold or ''} {self.serial} per {self.domain}".strip()


class Fact(StrEnum):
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


class Place(NamedTuple):
    kind: Kind
    key: Any = None

    def __str__(self) -> str:
        key = ", ".join(map(str, self.key)) if type(self.key) is tuple else self.key
        return f"{self.kind}" if key is None else f"{self.kind}[{key}]"


WEIGHT, GRADIENT, ROWS = Place(Kind.WEIGHT), Place(Kind.GRADIENT), Place(Kind.ROWS)
ARRAYS = (Kind.WEIGHT, Kind.GRADIENT, Kind.BUFFER, Kind.SCALES, Kind.SCRATCH)
GROUP_SIZE = 32


@dataclass(frozen=True, eq=False, repr=False)
class Node:
    """One operation. Equal operations are one object, so identity is equality."""

    op: Op
    dtype: DType
    domain: Domain
    args: tuple["Node", ...]
    attribute: Any
    serial: int
    """Operands have smaller serials than their users."""
    owner: str
    """The equation that first needed it."""

    @property
    def scope(self) -> Scope:
        return self.domain.scope


def reachable(roots: Iterable[Node], is_leaf: Callable[[Node], bool] | None = None) -> list[Node]:
    """The roots and all that they depend on, operands first. Whatever is left out is dead."""
    seen: set[Node] = set()
    pending = list(roots)
    while pending:
        node = pending.pop()
        if node not in seen:
            seen.add(node)
            if not (is_leaf and is_leaf(node)):
                pending += node.args
    return sorted(seen, key=lambda node: node.serial)
