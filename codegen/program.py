"""A scheduled step: its stages, its state, and the layout of the tables that its kernels read."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import Any, NamedTuple

from symstep.codegen.ir import STATE

from .formats.encodings import RESIDUAL_KEY, Encoding, Part
from .ir import (
    ARRAYS,
    GRADIENT,
    QUANT_BLOCK,
    ROWS,
    WEIGHT,
    Domain,
    DType,
    Fold,
    Node,
    Ref,
    Scope,
    Space,
)
from .tiling import FLAT, Tiling

TABLES = {
    "tensors": DType.I64,
    "inputs": DType.F64,
    "slots": DType.F64,
    "blocks": DType.I64,
    "partials": DType.F64,
}
"""The arguments of every kernel."""


@dataclass(frozen=True, eq=False)
class Stage:
    """One kernel: every read, then the arithmetic, then every write."""

    domain: Domain
    """`TENSOR` has a lane for each tensor, `MATRIX` is run by torch, and the others stream."""
    reads: Mapping[Node, Ref]
    body: tuple[Node, ...]
    writes: Mapping[Ref, Node]
    predicates: Mapping[Node | Ref, Node]
    """A read, an operation or a write is skipped for a tensor whose predicate, a read, is zero."""
    tiling: Tiling | None

    @property
    def scope(self) -> Scope:
        return self.domain.scope

    @property
    def narrowest(self) -> int:
        """The bytes of the narrowest element that it moves."""
        accesses = (*self.reads.items(), *((x, ref) for ref, x in self.writes.items()))
        return min((x.dtype.size for x, ref in accesses if ref.space in ARRAYS), default=4)


class Transfer(NamedTuple):
    key: str
    fold: Fold
    ref: Ref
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
    return encoding.parts(key) if encoding else (Part(Ref(Space.SCALAR, key), DType.F64),)


class TilingColumns(NamedTuple):
    """Where the tensor table keeps a tiling's sizes, and a tensor's range of its blocks."""

    sizes: range
    first_block: int
    end_block: int


@dataclass(frozen=True, eq=False)
class Program:
    """Everything that a back end and the runtime need to know about one variant of a rule.

    A row of the tensor table holds `addresses`, then `tiling_columns`, then `part_columns`.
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
        return tuple(part.ref.name for spec in self.state for part in spec.parts)

    @property
    def array_state(self) -> frozenset[str]:
        return frozenset(spec.key for spec in self.state if spec.domain.is_array)

    @property
    def has_rounded_state(self) -> bool:
        return any(s.encoding.dtype.size < 4 and s.key != RESIDUAL_KEY for s in self.state)

    def why_not_in_backward(self, inputs: Sequence[str]) -> str | None:
        return f"each step needs `{inputs[0]}`" if inputs else self.why_not_in_parts

    @cached_property
    def addresses(self) -> list[Ref]:
        rows = [ROWS] if any(stage.tiling and stage.tiling.rows for stage in self.kernels) else []
        return [WEIGHT, GRADIENT, *rows, *self.refs(*STATE, Space.SCRATCH)]

    @cached_property
    def tiling_columns(self) -> dict[Tiling, TilingColumns]:
        """In the order of their blocks. The flat tiling's come first, so they count from zero."""
        tilings = dict.fromkeys(stage.tiling for stage in self.kernels if stage.tiling)
        columns, at = {}, len(self.addresses)
        for tiling in sorted(tilings, key=lambda tiling: tiling != FLAT):
            sizes = range(at, at + len(tiling.dims))
            columns[tiling], at = TilingColumns(sizes, sizes.stop, sizes.stop + 1), sizes.stop + 2
        return columns

    @cached_property
    def part_columns(self) -> dict[Ref, int]:
        """For each scratch that is still to be folded, where the number of its parts is."""
        start = len(self.addresses) + sum(len(tiling.dims) + 2 for tiling in self.tiling_columns)
        unfolded = (ref for ref in self.refs(Space.SCRATCH) if ref.fold)
        return {ref: column for column, ref in enumerate(unfolded, start)}

    @property
    def row_width(self) -> int:
        tilings = sum(len(tiling.dims) + 2 for tiling in self.tiling_columns)
        return len(self.addresses) + tilings + len(self.part_columns)

    @cached_property
    def inputs(self) -> list[Ref]:
        """The columns of the input table."""
        hyperparameters = [Ref(Space.HYPERPARAMETER, name) for name in self.hyperparameters]
        return hyperparameters + self.refs(Space.FACT)

    @cached_property
    def slots(self) -> list[Ref]:
        return self.refs(Space.SLOT)

    @cached_property
    def partials(self) -> list[Ref]:
        return self.refs(Space.PARTIAL)

    @cached_property
    def writers(self) -> dict[Ref, Stage]:
        return {ref: stage for stage in self.kernels for ref in stage.writes}

    @property
    def bytes_per_element(self) -> float:
        """The memory traffic of the fused stages, on a step that takes every branch."""
        return sum(
            node.dtype.size / QUANT_BLOCK if ref.space is Space.SCALES else node.dtype.size
            for stage, ref, node in self._accesses()
            if stage.scope is Scope.ELEMENT
            and ref.space in ARRAYS
            and (ref.space is not Space.SCRATCH or ref.domain == stage.domain)
        )

    def column(self, ref: Ref) -> int:
        """The column of a place in whichever table holds it, or holds its address."""
        return self._columns[ref]

    def refs(self, *kinds: Space) -> list[Ref]:
        return list(dict.fromkeys(ref for _, ref, _ in self._accesses() if ref.space in kinds))

    @cached_property
    def _columns(self) -> dict[Ref, int]:
        tables = self.addresses, self.inputs, self.slots, self.partials
        return {ref: n for table in tables for n, ref in enumerate(table)}

    def _accesses(self) -> Iterator[tuple[Stage, Ref, Node]]:
        for stage in self.kernels:
            yield from ((stage, ref, node) for node, ref in stage.reads.items())
            yield from ((stage, ref, node) for ref, node in stage.writes.items())
