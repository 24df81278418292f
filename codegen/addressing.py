"""The index arithmetic of a tiled stage, spelled once for Triton and Numba.

Along dimension `d`, `n{d}` is the tensor's size, `tile{d}` the tile's number, `start{d}` its first
index and `i{d}` the current one, whose group of columns is `group`.
Every array is dense over the dimensions that it varies along.
"""

from collections.abc import Iterable

from .dialects import Dialect
from .ir import GRADIENT, GROUP_SIZE, Kind, Place, Scope
from .program import Stage
from .storage import Rows

_SHORTEST_VECTOR = 8


class Tiles:
    def __init__(self, stage: Stage, dialect: Dialect) -> None:
        assert stage.grid is not None
        self._stage, self._grid = stage, stage.grid
        self.dims = range(len(stage.grid.dims))
        self.extents = dialect.tile(stage.grid)
        self.rows = stage.grid.rows
        classes = stage.grid.classes
        is_innermost_long = classes[-1] >= _SHORTEST_VECTOR
        self.is_worth_aligning = is_innermost_long and stage.scope is Scope.ELEMENT
        self.alignment = 16 // stage.narrowest
        """The elements in 16 bytes of the narrowest array."""
        self.is_grouped = stage.grid.is_grouped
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
        reduces = any(p.kind is Kind.PARTIAL or self.folded(p) for p in self._stage.writes)
        return self.extents[0] if reduces else max(1, self.extents[0] // 4)

    def span(self, place: Place) -> list[int]:
        return self._grid.span(place.key.domain) if place.kind is Kind.SCRATCH else list(self.dims)

    def folded(self, place: Place) -> list[int]:
        """The dimensions that a write to this place reduces."""
        return [d for d in self.dims if d not in self.span(place)]

    def count(self, dim: int) -> str:
        return f"((n{dim} + {self.extents[dim] - 1}) // {self.extents[dim]})"

    def offset(self, place: Place) -> str:
        """A sparse gradient's rows are paired with the parameter's through `paired`."""
        is_paired = self.rows and (place == GRADIENT) == (self.rows is Rows.ALL)
        names = ["paired" if is_paired and not d else f"i{d}" for d in self.span(place)]
        terms = list(zip(names, (f"n{d}" for d in self.span(place)), strict=True))
        if place.kind is Kind.SCALES:
            terms[1] = "group", f"((n1 + {GROUP_SIZE - 1}) // {GROUP_SIZE})"
        if place in self._stage.writes:
            terms[:0] = [(f"tile{d}", self.count(d)) for d in self.folded(place)]
        return _row_major(terms)

    def numel(self, place: Place) -> str:
        return _product(f"n{d}" for d in self.span(place))

    def stride(self, place: Place) -> str:
        """From one lane to the next."""
        span = [] if place.kind is Kind.SCALES else self.span(place)
        return _product(f"n{d}" for d in span if d > self.lane) if self.lane in span else "0"

    def mask(self, place: Place) -> str:
        if place.kind is Kind.SCALES:
            return f"in0 & (group * {GROUP_SIZE} < n1)"
        listed = ["(paired >= 0)"] if place == GRADIENT and self.rows is Rows.ALL else []
        return " & ".join([*(f"in{d}" for d in self.span(place)), *listed]) or "None"

    def is_first_of_fold(self, place: Place) -> str:
        outer = (f"i{d} == start{d}" for d in self.folded(place) if d != self.lane)
        return " and ".join(outer) or "True"


def _product(factors: Iterable[str]) -> str:
    return " * ".join(factors) or "1"


def _row_major(terms: list[tuple[str, str]]) -> str:
    text = terms[0][0] if terms else "0"
    for position, (index, size) in enumerate(terms[1:]):
        text = f"({text}) * {size} + {index}" if position else f"{text} * {size} + {index}"
    return text
