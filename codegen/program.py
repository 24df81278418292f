"""A scheduled step: its stages, its state, and the layout of the tables that its kernels read."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import Any, NamedTuple

from .encodings import RESIDUAL_KEY, Encoding, Part
from .grids import FLAT, Grid
from .ir import (
    ARRAYS,
    GRADIENT,
    GROUP_SIZE,
    ROWS,
    WEIGHT,
    Domain,
    DType,
    Fold,
    Kind,
    Node,
    Place,
    Scope,
)

TABLES = {
    "tensors": DType.I64,
    "inputs": DType.F64,
    "slots": DType.F64,
    "blocks": DType.I64,
    "partials": DType.F64,
}
"""The arguments of every kernel."""
STATE = (Kind.BUFFER, Kind.SCALES, Kind.SCALAR)


@dataclass(frozen=True, eq=False)
class Stage:
    """One kernel: every read, then the arithmetic, then every write."""

    domain: Domain
    """`TENSOR` has a lane for each tensor, `MATRIX` is run by torch, and the others stream."""
    reads: Mapping[Node, Place]
    body: tuple[Node, ...]
    writes: Mapping[Place, Node]
    guards: Mapping[Node | Place, Node]
    """A read, an operation or a write is skipped for a tensor whose guard, a read, is zero."""
    grid: Grid | None

    @property
    def scope(self) -> Scope:
        return self.domain.scope

    @property
    def narrowest(self) -> int:
        """The bytes of the narrowest element that it moves."""
        accesses = (*self.reads.items(), *((x, place) for place, x in self.writes.items()))
        return min((x.dtype.size for x, place in accesses if place.kind in ARRAYS), default=4)


class Transfer(NamedTuple):
    key: str
    fold: Fold
    place: Place
    """Holds the tensor's share before, and the result after."""
    axes: tuple[int, ...] = ()
    """The sharded axes that it spans. With none, it spans the model."""


@dataclass(frozen=True, eq=False)
class Exchange:
    """Combine a value over a tensor's shards or over the model, and hand the result back."""

    transfers: tuple[Transfer, ...]


class StateSpec(NamedTuple):
    """One named state, held in one or more entries of `optimizer.state[p]`."""

    key: str
    domain: Domain
    encoding: Encoding = Encoding(DType.F64)
    initial: Any = 0.0
    """A number, or a SymPy expression that the kernel evaluates when `flag` is zero."""
    flag: str | None = None

    @property
    def scope(self) -> Scope:
        return self.domain.scope

    @property
    def parts(self) -> tuple[Part, ...]:
        return _parts(self.key, self.encoding if self.domain.is_array else None)


@lru_cache(maxsize=1024)
def _parts(key: str, encoding: Encoding | None) -> tuple[Part, ...]:
    return encoding.parts(key) if encoding else (Part(Place(Kind.SCALAR, key), DType.F64),)


class GridColumns(NamedTuple):
    """Where the tensor table keeps a grid's sizes, and a tensor's range of its blocks."""

    sizes: range
    first_block: int
    end_block: int


@dataclass(frozen=True, eq=False)
class Program:
    """Everything that a back end and the runtime need to know about one variant of a rule.

    A row of the tensor table holds `addresses`, then `grid_columns`, then `part_columns`.
    """

    name: str
    equations: tuple[str, ...]
    stages: tuple[Stage | Exchange, ...]
    state: tuple[StateSpec, ...]
    names: Mapping[Node, str]
    hyperparameters: tuple[str, ...]
    callees: tuple[Any, ...]

    @cached_property
    def kernels(self) -> list[Stage]:
        return [stage for stage in self.stages if isinstance(stage, Stage)]

    @property
    def transfers(self) -> list[Transfer]:
        return [t for stage in self.stages if isinstance(stage, Exchange) for t in stage.transfers]

    @property
    def model_transfers(self) -> list[Transfer]:
        return [transfer for transfer in self.transfers if not transfer.axes]

    @property
    def why_not_in_parts(self) -> str | None:
        """What keeps some tensors from being stepped before the others have their gradients."""
        if self.model_transfers:
            return "it reduces over the whole model"
        shared = [spec.key for spec in self.state if spec.scope is Scope.MODEL]
        return f"its state `{shared[0]}` belongs to the whole model" if shared else None

    @cached_property
    def state_keys(self) -> tuple[str, ...]:
        return tuple(part.place.key for spec in self.state for part in spec.parts)

    @property
    def array_state(self) -> frozenset[str]:
        return frozenset(spec.key for spec in self.state if spec.domain.is_array)

    @property
    def has_rounded_state(self) -> bool:
        return any(s.encoding.dtype.size < 4 and s.key != RESIDUAL_KEY for s in self.state)

    def why_not_in_backward(self, inputs: Sequence[str]) -> str | None:
        return f"each step needs `{inputs[0]}`" if inputs else self.why_not_in_parts

    @cached_property
    def addresses(self) -> list[Place]:
        rows = [ROWS] if any(stage.grid and stage.grid.rows for stage in self.kernels) else []
        return [WEIGHT, GRADIENT, *rows, *self.places(*STATE, Kind.SCRATCH)]

    @cached_property
    def grid_columns(self) -> dict[Grid, GridColumns]:
        """In the order of their blocks. The flat grid's come first, so they count from zero."""
        grids = dict.fromkeys(stage.grid for stage in self.kernels if stage.grid)
        columns, at = {}, len(self.addresses)
        for grid in sorted(grids, key=lambda grid: grid != FLAT):
            sizes = range(at, at + len(grid.dims))
            columns[grid], at = GridColumns(sizes, sizes.stop, sizes.stop + 1), sizes.stop + 2
        return columns

    @cached_property
    def part_columns(self) -> dict[Place, int]:
        """For each scratch that is still to be folded, where the number of its parts is."""
        start = len(self.addresses) + sum(len(grid.dims) + 2 for grid in self.grid_columns)
        unfolded = (place for place in self.places(Kind.SCRATCH) if place.key.fold)
        return {place: column for column, place in enumerate(unfolded, start)}

    @property
    def row_width(self) -> int:
        grids = sum(len(grid.dims) + 2 for grid in self.grid_columns)
        return len(self.addresses) + grids + len(self.part_columns)

    @cached_property
    def inputs(self) -> list[Place]:
        """The columns of the input table."""
        hyperparameters = [Place(Kind.HYPERPARAMETER, name) for name in self.hyperparameters]
        return hyperparameters + self.places(Kind.FACT)

    @cached_property
    def slots(self) -> list[Place]:
        return self.places(Kind.SLOT)

    @cached_property
    def partials(self) -> list[Place]:
        return self.places(Kind.PARTIAL)

    @cached_property
    def writers(self) -> dict[Place, Stage]:
        return {place: stage for stage in self.kernels for place in stage.writes}

    @property
    def bytes_per_element(self) -> float:
        """The memory traffic of the fused stages, on a step that takes every branch."""
        return sum(
            node.dtype.size / GROUP_SIZE if place.kind is Kind.SCALES else node.dtype.size
            for stage, place, node in self._accesses()
            if stage.scope is Scope.ELEMENT
            and place.kind in ARRAYS
            and (place.kind is not Kind.SCRATCH or place.key.domain == stage.domain)
        )

    def column(self, place: Place) -> int:
        """The column of a place in whichever table holds it, or holds its address."""
        return self._columns[place]

    def places(self, *kinds: Kind) -> list[Place]:
        return list(dict.fromkeys(place for _, place, _ in self._accesses() if place.kind in kinds))

    @cached_property
    def _columns(self) -> dict[Place, int]:
        tables = self.addresses, self.inputs, self.slots, self.partials
        return {place: n for table in tables for n, place in enumerate(table)}

    def _accesses(self) -> Iterator[tuple[Stage, Place, Node]]:
        for stage in self.kernels:
            yield from ((stage, place, node) for node, place in stage.reads.items())
            yield from ((stage, place, node) for place, node in stage.writes.items())
