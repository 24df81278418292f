"""The index arithmetic of a tiled stage, spelled once for Triton and Numba.

Along dimension `d`, `n{d}` is the tensor's size, `tile{d}` the tile's number, `start{d}` its first
index and `i{d}` the current one, whose quantisation block is number `group` of its row.
Every array is dense over the dimensions that it varies along.
"""

from collections.abc import Iterable

from symstep.codegen.ir import GRADIENT, QUANT_BLOCK, Ref, Scope, Space
from symstep.codegen.launch_config import LaunchConfig
from symstep.codegen.program import Stage
from symstep.codegen.signature import Rows

_SHORTEST_VECTOR = 8


class Tiles:
    """The source text of a tiled stage's offsets, strides and masks."""

    def __init__(self, stage: Stage, config: LaunchConfig) -> None:
        assert stage.tiling is not None
        self._stage, self._tiling = stage, stage.tiling
        self.dims = range(len(stage.tiling.dims))
        self.extents = config.tile(stage.tiling)
        self.rows = stage.tiling.rows
        classes = stage.tiling.classes
        is_innermost_long = classes[-1] >= _SHORTEST_VECTOR
        self.is_worth_aligning = is_innermost_long and stage.scope is Scope.ELEMENT
        self.alignment = 16 // stage.narrowest
        """The elements in 16 bytes of the narrowest array."""
        self.has_quant_blocks = stage.tiling.has_quant_blocks
        longest = max(reversed(self.dims), key=classes.__getitem__)
        self.lane = self.dims[-1] if self.rows or is_innermost_long else longest
        """The dimension that a CPU's vectors run along."""

    @property
    def variables(self) -> list[str]:
        stems = "n", "tile", "count", "start", "stop", "i", "in"
        return [f"{stem}{d}" for stem in stems for d in self.dims]

    @property
    def strip(self) -> int:
        """How many of a tile's rows to take at once, where they are not aligned."""
        reduces = any(x.space is Space.PARTIAL or self.folded(x) for x in self._stage.writes)
        return self.extents[0] if reduces else max(1, self.extents[0] // 4)

    def span(self, ref: Ref) -> list[int]:
        return self._tiling.span(ref.domain) if ref.space is Space.SCRATCH else list(self.dims)

    def folded(self, ref: Ref) -> list[int]:
        """The dimensions that a write to this reference reduces."""
        return [d for d in self.dims if d not in self.span(ref)]

    def count(self, dim: int) -> str:
        return f"((n{dim} + {self.extents[dim] - 1}) // {self.extents[dim]})"

    def offset(self, ref: Ref) -> str:
        """A sparse gradient's rows are paired with the parameter's through `paired`."""
        is_paired = self.rows and (ref == GRADIENT) == (self.rows is Rows.ALL)
        names = ["paired" if is_paired and not d else f"i{d}" for d in self.span(ref)]
        terms = list(zip(names, (f"n{d}" for d in self.span(ref)), strict=True))
        if ref.space is Space.SCALES:
            terms[1] = "group", f"((n1 + {QUANT_BLOCK - 1}) // {QUANT_BLOCK})"
        if ref in self._stage.writes:
            terms[:0] = [(f"tile{d}", self.count(d)) for d in self.folded(ref)]
        return _row_major(terms)

    def numel(self, ref: Ref) -> str:
        return _product(f"n{d}" for d in self.span(ref))

    def stride(self, ref: Ref) -> str:
        """From one lane to the next."""
        span = [] if ref.space is Space.SCALES else self.span(ref)
        return _product(f"n{d}" for d in span if d > self.lane) if self.lane in span else "0"

    def mask(self, ref: Ref) -> str:
        if ref.space is Space.SCALES:
            return f"in0 & (group * {QUANT_BLOCK} < n1)"
        listed = ["(paired >= 0)"] if ref == GRADIENT and self.rows is Rows.ALL else []
        return " & ".join([*(f"in{d}" for d in self.span(ref)), *listed]) or "None"

    def is_first_of_fold(self, ref: Ref) -> str:
        outer = (f"i{d} == start{d}" for d in self.folded(ref) if d != self.lane)
        return " and ".join(outer) or "True"


def _product(factors: Iterable[str]) -> str:
    return " * ".join(factors) or "1"


def _row_major(terms: list[tuple[str, str]]) -> str:
    text = terms[0][0] if terms else "0"
    for position, (index, size) in enumerate(terms[1:]):
        text = f"({text}) * {size} + {index}" if position else f"{text} * {size} + {index}"
    return text
