"""The five tables that are the arguments of every fused kernel, and what their columns hold.

A kernel steps many tensors in one launch. It looks up its block's tensor in `blocks`, and then all
that it must know about that tensor in the tensor's row of the other tables.
"""

from collections.abc import Iterable, Sequence
from itertools import count, islice
from typing import Literal, NamedTuple

from .ir import GRADIENT, ROWS, STATE, WEIGHT, DType, Ref, Space
from .tiling import FLAT, Tiling


class Table(NamedTuple):
    dtype: DType
    row: Literal["tensor", "block"]
    """What it has a row for."""
    is_uploaded: bool
    """Whether the host fills it. Otherwise kernels do, for later kernels of the same step."""


TABLES = {
    "tensors": Table(DType.I64, "tensor", True),  # Addresses, sizes and ranges of blocks.
    "inputs": Table(DType.F64, "tensor", True),  # Hyperparameters and `TensorFact`s.
    "slots": Table(DType.F64, "tensor", False),  # Values that a tensor has one of.
    "blocks": Table(DType.I64, "block", True),  # The row of the block's tensor.
    "partials": Table(DType.F64, "block", False),  # The block's share of each reduction.
}
"""In the order of a kernel's arguments. Each is a dense array of rows."""


class TilingColumns(NamedTuple):
    """The columns of `tensors` for one tiling: a tensor's sizes, and the range of its blocks."""

    sizes: list[int]
    first_block: int
    end_block: int


class Columns:
    """The column of everything that one program keeps in the tables."""

    def __init__(
        self, refs: Sequence[Ref], tilings: Iterable[Tiling], hyperparameters: Sequence[str]
    ) -> None:
        def within(*spaces: Space) -> list[Ref]:
            return [ref for ref in refs if ref.space in spaces]

        tilings = sorted(dict.fromkeys(tilings), key=lambda tiling: tiling != FLAT)
        rows = [ROWS] if any(tiling.rows for tiling in tilings) else []
        addressed = [WEIGHT, GRADIENT, *rows, *within(*STATE, Space.SCRATCH)]
        tensors, inputs = count(), count()

        self.addresses = {ref: next(tensors) for ref in addressed}
        self.tilings = {
            t: TilingColumns(list(islice(tensors, len(t.dims))), next(tensors), next(tensors))
            for t in tilings
        }
        """In the order of their blocks. The flat tiling's come first, so they count from zero."""
        self.parts = {ref: next(tensors) for ref in within(Space.SCRATCH) if ref.fold}
        """For each scratch array that is still to be folded, the column that counts its parts."""
        self._named = {Ref(Space.HYPERPARAMETER, name): next(inputs) for name in hyperparameters}
        self.hyperparameters = slice(0, len(hyperparameters))
        self.facts = {ref: next(inputs) for ref in within(Space.FACT)}
        self.slots = {ref: column for column, ref in enumerate(within(Space.SLOT))}
        self.partials = {ref: column for column, ref in enumerate(within(Space.PARTIAL))}
        self.widths = {
            "tensors": next(tensors),
            "inputs": next(inputs),
            "slots": len(self.slots),
            "blocks": 1,
            "partials": len(self.partials),
        }
        self._all = self.addresses | self._named | self.facts | self.slots | self.partials

    def of(self, ref: Ref) -> int:
        """The column that holds a reference's value or address, in `table_of(ref)`."""
        return self._all[ref]


_VALUES_IN = {
    Space.HYPERPARAMETER: "inputs",
    Space.FACT: "inputs",
    Space.SLOT: "slots",
    Space.PARTIAL: "partials",
}


def table_of(ref: Ref) -> str:
    """The name of the table that holds a reference's value, or else its address."""
    return _VALUES_IN.get(ref.space, "tensors")
