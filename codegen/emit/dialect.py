"""How a back end spells the IR. All share Python's operators."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

from symstep.codegen.ir import DType
from symstep.codegen.program import Program, Stage
from symstep.codegen.tiling import FLAT, Tiling


@dataclass(frozen=True)
class Dialect:
    name: str
    block: int
    """The elements of one unit of work on the flat tiling."""
    dtype: str
    constant: str
    cast: str
    bitcast: str
    where: str
    call: str
    widest_tile: int = 2**31
    largest_tile: int = 2**62
    nonfinite: str = 'float("{}")'
    special: Mapping[str | tuple[str, DType], str] = field(default_factory=dict)
    """Spellings that replace the usual one, by operation or by operation and type."""
    for_stage: Callable[[Stage, Program], "Dialect"] | None = None
    """Chooses another dialect for some stages."""

    def tile(self, tiling: Tiling) -> tuple[int, ...]:
        return tiling.tile(self.widest_tile, self.block if tiling == FLAT else self.largest_tile)
