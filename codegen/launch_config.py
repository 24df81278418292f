"""How a back end cuts its work into blocks, and how many threads it gives to each."""

from dataclasses import dataclass
from math import prod

from .ir import QUANT_BLOCK
from .program import Stage
from .tiling import FLAT, Tiling


@dataclass(frozen=True)
class LaunchConfig:
    """A back end with its sizes, all in elements. `Optimizer` takes one as its `backend`.

    The sizes set the order in which a reduction adds, and so can change its last bits.
    """

    backend: str
    block: int = 2**18
    """One unit of work on the flat tiling."""
    widest_tile: int = 2**31
    """Along any one dimension of the other tilings."""
    largest_tile: int = 2**62
    per_thread: int = 8
    """The least that one thread of a GPU works on."""

    def __post_init__(self) -> None:
        sizes = self.block, self.widest_tile, self.largest_tile
        are_powers = all(n > 0 and n.bit_count() == 1 for n in (*sizes, self.per_thread))
        if not (are_powers and min(sizes) >= QUANT_BLOCK):
            raise ValueError(f"{self} needs powers of two, and blocks of {QUANT_BLOCK} or more.")

    def tile(self, tiling: Tiling) -> tuple[int, ...]:
        """A block's extent along each dimension."""
        return (self.block,) if tiling == FLAT else tiling.tile(self.widest_tile, self.largest_tile)

    def warps(self, stage: Stage, warp_size: int) -> int:
        """Enough for a block, if each thread makes a whole 16-byte access to every array."""
        elements = prod(self.tile(stage.tiling)) if stage.tiling else 0
        return max(1, elements // max(self.per_thread, 16 // stage.narrowest) // warp_size)


DEFAULT_CONFIGS = {
    # Eight elements for each of 128 threads, so that 16-bit buffers get 128-bit accesses too.
    "triton": LaunchConfig("triton", block=1024, widest_tile=128, largest_tile=2048),
    "numba": LaunchConfig("numba", block=16384, widest_tile=2048, largest_tile=65536),
    "torch": LaunchConfig("torch"),
    "ir": LaunchConfig("ir"),
}
BACKENDS = tuple(name for name in DEFAULT_CONFIGS if name != "ir")
"""Those that can run."""
