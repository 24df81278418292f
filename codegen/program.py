"""A compiled step: its stages in order, and its state."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

from .formats.split import RESIDUAL_KEY
from .ir import ARRAYS, QUANT_BLOCK, Domain, Fold, Node, Ref, Scope, Space
from .state import StateSpec
from .tables import Columns
from .tiling import Tiling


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
    """One reduction that an exchange finishes."""

    key: str
    fold: Fold
    ref: Ref
    """Holds the tensor's share before, and the result after."""
    axes: tuple[int, ...] = ()
    """The sharded axes that it spans. With none, it spans the model."""


@dataclass(frozen=True, eq=False)
class Exchange:
    """A wait between kernels, in which values are combined over shards or over the model."""

    transfers: tuple[Transfer, ...]


@dataclass(frozen=True, eq=False)
class Program:
    """Everything that a back end and the runtime need to know about one variant of a rule."""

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
    def columns(self) -> Columns:
        tilings = (stage.tiling for stage in self.kernels if stage.tiling)
        return Columns(self.refs(*Space), tilings, self.hyperparameters)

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

    def refs(self, *spaces: Space) -> list[Ref]:
        """What the kernels read or write in these spaces, in the order of first use."""
        return list(dict.fromkeys(ref for _, ref, _ in self._accesses() if ref.space in spaces))

    def _accesses(self) -> Iterator[tuple[Stage, Ref, Node]]:
        for stage in self.kernels:
            yield from ((stage, ref, node) for node, ref in stage.reads.items())
            yield from ((stage, ref, node) for ref, node in stage.writes.items())
