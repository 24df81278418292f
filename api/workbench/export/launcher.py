"""The launcher that an exported Triton file carries. symstep copies it, and never runs it."""

from collections.abc import Callable, Generator, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from math import prod
from typing import Any, NamedTuple

import torch
from torch import Tensor

from symstep.runtime.backends.torch.library import widened

# Fusing multiplies into adds, or flushing subnormals, would make the bits depend on the code path.
COMPILER_OPTIONS = {"enable_fp_fusion": False} | (
    {} if torch.version.hip else {"enable_reflect_ftz": False}
)


class Grid(NamedTuple):
    """A tensor seen as a few dimensions, each merging some axes (None: all), and cut into tiles."""

    dims: tuple[tuple[int, ...] | None, ...]
    tile: tuple[int, ...]

    def sizes(self, w: Tensor) -> list[int]:
        return [extent(w, axes) for axes in self.dims]

    def tiles(self, w: Tensor) -> list[int]:
        return [-(-size // tile) for size, tile in zip(self.sizes(w), self.tile, strict=True)]


class Scratch(NamedTuple):
    """An array that lasts for one step, with a part for each tile along the `folded` dimensions."""

    axes: tuple[int, ...] | None
    grid: int = 0
    folded: tuple[int, ...] | None = None


class Launch(NamedTuple):
    """With no grid, the kernel has one program for each tensor."""

    kernel: Any
    grid: int | None = None
    warps: int = 1


class Exchange(NamedTuple):
    """A reduction over the model, of one slot of every tensor."""

    name: str
    fold: Callable[..., Tensor]
    slot: int


@dataclass(eq=False)
class Program:
    """The kernels of one step, and the columns of the tables that they read."""

    launches: list[Launch | Exchange]
    addresses: list[str | Scratch]
    grids: list[Grid]
    facts: list[str | int]
    slots: int
    partials: int


def extent(w: Tensor, axes: tuple[int, ...] | None) -> int:
    return w.numel() if axes is None else prod(w.shape[axis] for axis in axes)


def launch(program: Program, jobs: Sequence[Any]) -> Generator[Any, Tensor, None]:
    """Step contiguous tensors of one device in place, all at once. Yields at each exchange."""
    device, rows, inputs, alive = jobs[0].w.device, [], [], []
    counts = [[prod(grid.tiles(job.w)) for job in jobs] for grid in program.grids]
    starts = [sum(map(sum, counts[:n])) for n in range(len(counts))]
    for index, job in enumerate(jobs):
        w, arrays, all_parts = job.w, [job.w, job.g], []
        for entry in program.addresses:
            if isinstance(entry, str):
                arrays.append(job.state[entry])
                continue
            parts = prod(program.grids[entry.grid].tiles(w)[dim] for dim in entry.folded or ())
            arrays.append(widened(w.new_empty(parts * extent(w, entry.axes))))
            all_parts += [] if entry.folded is None else [parts]
        alive += arrays
        row = [array.data_ptr() for array in arrays]
        for n, grid in enumerate(program.grids):
            row += [*grid.sizes(w), starts[n], starts[n] + counts[n][index]]
            starts[n] = row[-1]
        rows.append(row + all_parts)
        known = {"active": 1, "numel": w.numel(), "noise_key": job.noise_key}
        facts = [known[x] if isinstance(x, str) else w.shape[x] for x in program.facts]
        inputs.append([*map(float, job.hyper), *facts])
    owners = torch.arange(len(jobs), device="cpu").repeat(len(counts))
    repeats = torch.tensor(counts, dtype=torch.int64, device="cpu").flatten()
    blocks = owners.repeat_interleave(repeats).to(device)
    slots = torch.zeros(len(jobs), program.slots, dtype=torch.float64, device=device)
    partials = slots.new_zeros(len(blocks), program.partials)
    tables = torch.tensor(rows, device=device), slots.new_tensor(inputs), slots, blocks, partials
    for step in program.launches:
        if isinstance(step, Exchange):
            slots[:, step.slot] = yield step.name, step.fold, slots[:, step.slot]
            continue
        size = len(jobs) if step.grid is None else sum(counts[step.grid])
        with torch.cuda.device(device) if device.type == "cuda" else nullcontext():
            step.kernel[(size,)](*tables, num_warps=step.warps, **COMPILER_OPTIONS)
