"""The intermediate representation: typed operations, and the stages that they are cut into."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from enum import IntEnum, StrEnum, auto
from functools import cached_property
from typing import Any, NamedTuple


class DType(StrEnum):
    BOOL = "bool"
    I16 = "int16"
    I32 = "int32"
    I64 = "int64"
    F16 = "float16"
    F32 = "float32"
    F64 = "float64"

    @property
    def is_float(self) -> bool:
        return self.startswith("float")

    @property
    def size(self) -> int:
        return int(self[-2:]) // 8


class Scope(IntEnum):
    """How finely a value varies. An operation takes the finest scope among its operands."""

    CONSTANT = auto()
    GROUP = auto()
    """Depends on hyperparameters alone."""
    MODEL = auto()
    TENSOR = auto()
    ELEMENT = auto()


class Op(StrEnum):
    CONSTANT = auto()
    LOAD = auto()
    """The content of a `Place` before the step."""
    INDEX = auto()
    """An element's position in its tensor's memory."""
    BROADCAST = auto()
    """A float64 scalar, as each element of its tensor sees it."""
    REDUCE = auto()
    """Over a tensor's elements. The attribute is a `Fold`."""
    EXCHANGE = auto()
    """Over the model's tensors. The attribute is a `Fold` and the reduction's key."""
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
    """State with a value for each element."""
    SCALAR = auto()
    """State with one float64 for each tensor."""
    HYPERPARAMETER = auto()
    FACT = auto()
    """Something that the host knows about a tensor. The key is a `Fact` and its argument."""
    SLOT = auto()
    """Scratch: one float64 for each tensor."""
    PARTIAL = auto()
    """Scratch: one float64 for each block of elements."""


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


class Place(NamedTuple):
    kind: Kind
    key: Any = None

    def __str__(self) -> str:
        key = ", ".join(map(str, self.key)) if isinstance(self.key, tuple) else self.key
        return f"{self.kind}" if key is None else f"{self.kind}[{key}]"


WEIGHT, GRADIENT = Place(Kind.WEIGHT), Place(Kind.GRADIENT)
PER_ELEMENT = (Kind.WEIGHT, Kind.GRADIENT, Kind.BUFFER)


@dataclass(frozen=True, eq=False, repr=False)
class Node:
    """One operation. Equal operations are one object, so identity is equality."""

    op: Op
    dtype: DType
    scope: Scope
    args: tuple["Node", ...]
    attribute: Any
    serial: int
    """Operands have smaller serials than their users."""
    owner: str
    """The equation that first needed it."""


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


@dataclass(frozen=True, eq=False)
class Stage:
    """One kernel: every read, then the arithmetic, then every write."""

    scope: Scope
    """`TENSOR` has a lane for each tensor; `ELEMENT` streams over all their elements."""
    reads: Mapping[Node, Place]
    body: tuple[Node, ...]
    writes: Mapping[Place, Node]


class Transfer(NamedTuple):
    key: str
    fold: Fold
    slot: Place
    """Holds the tensor's share before, and the model's result after."""


@dataclass(frozen=True, eq=False)
class Exchange:
    """Combine one slot of every tensor in the model, and hand each tensor the result."""

    transfers: tuple[Transfer, ...]


class StateSpec(NamedTuple):
    """One entry of `optimizer.state[p]`."""

    key: str
    scope: Scope
    dtype: DType
    initial: Any = 0.0
    """A number, or a SymPy expression that the kernel evaluates when `flag` is zero."""
    flag: str | None = None


@dataclass(frozen=True, eq=False)
class Program:
    """Everything that a back end and the runtime need to know about one variant of a rule."""

    name: str
    equations: tuple[str, ...]
    stages: tuple[Stage | Exchange, ...]
    state: tuple[StateSpec, ...]
    names: Mapping[Node, str]
    hyperparameters: tuple[str, ...]

    @property
    def kernels(self) -> list[Stage]:
        return [stage for stage in self.stages if isinstance(stage, Stage)]

    @property
    def transfers(self) -> list[Transfer]:
        return [t for stage in self.stages if isinstance(stage, Exchange) for t in stage.transfers]

    @cached_property
    def addresses(self) -> list[Place]:
        """The address columns of the tensor table, after its `HEADER`."""
        return [WEIGHT, GRADIENT, *self._places(Kind.BUFFER, Kind.SCALAR)]

    @cached_property
    def inputs(self) -> list[Place]:
        """The columns of the input table."""
        hyperparameters = [Place(Kind.HYPERPARAMETER, name) for name in self.hyperparameters]
        return hyperparameters + self._places(Kind.FACT)

    @cached_property
    def slots(self) -> list[Place]:
        return self._places(Kind.SLOT)

    @cached_property
    def partials(self) -> list[Place]:
        return self._places(Kind.PARTIAL)

    @property
    def bytes_per_element(self) -> int:
        """The memory traffic of one step."""
        return sum(node.dtype.size for place, node in self._accesses() if place.kind in PER_ELEMENT)

    def column(self, place: Place) -> int:
        """The column of a place in whichever table holds it, or holds its address."""
        return self._columns[place]

    @cached_property
    def _columns(self) -> dict[Place, int]:
        columns = {place: n for n, place in enumerate(self.addresses, len(HEADER))}
        for table in (self.inputs, self.slots, self.partials):
            columns |= {place: n for n, place in enumerate(table)}
        return columns

    def _accesses(self) -> Iterator[tuple[Place, Node]]:
        for stage in self.kernels:
            yield from ((place, node) for node, place in stage.reads.items())
            yield from stage.writes.items()

    def _places(self, *kinds: Kind) -> list[Place]:
        return list(dict.fromkeys(place for place, _ in self._accesses() if place.kind in kinds))


HEADER = ("numel", "first_block", "end_block")
"""The leading columns of the tensor table."""

TABLES = {
    "tensors": DType.I64,
    "inputs": DType.F64,
    "slots": DType.F64,
    "blocks": DType.I64,
    "partials": DType.F64,
}
"""The arguments of every kernel."""
