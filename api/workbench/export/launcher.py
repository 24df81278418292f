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


class Table(NamedTuple):
    """An argument of every kernel, with a row for each "tensor" or for each "block"."""

    dtype: torch.dtype
    row: str
    width: int


class Tiling(NamedTuple):
    """A tensor seen as a few dimensions, each merging some axes (None: all), and cut into tiles."""

    dims: tuple[tuple[int, ...] | None, ...]
    tile: tuple[int, ...]
    # The columns of `tensors` for the size of each dimension, and for a tensor's range of blocks.
    sizes: list[int]
    first_block: int
    end_block: int

    def tiles(self, w: Tensor) -> list[int]:
        return [-(-extent(w, axes) // n) for axes, n in zip(self.dims, self.tile, strict=True)]


class Scratch(NamedTuple):
    """An array that lasts for one step, with a part for each tile along the `folded` dimensions."""

    axes: tuple[int, ...] | None
    tiling: int = 0
    folded: tuple[int, ...] = ()
    parts: int | None = None  # The column of `tensors` that counts them.


class Launch(NamedTuple):
    """A kernel, with one program for each block of a tiling, or with none for each tensor."""

    kernel: Any
    tiling: int | None = None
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
    tables: dict[str, Table]
    tilings: list[Tiling]
    # The columns of `tensors` that hold addresses.
    weight: int
    gradient: int
    state: dict[int, str]
    scratch: dict[int, Scratch]
    # The columns of `inputs`. A number among the facts stands for the size of that axis.
    hyperparameters: slice
    facts: dict[int, str | int]


def extent(w: Tensor, axes: tuple[int, ...] | None) -> int:
    return w.numel() if axes is None else prod(w.shape[axis] for axis in axes)


def launch(program: Program, jobs: Sequence[Any]) -> Generator[Any, Tensor, None]:
    """Step contiguous tensors of one device in place, all at once. Yields at each exchange."""
    device, alive = jobs[0].w.device, []
    rows = [[0] * program.tables["tensors"].width for _ in jobs]
    inputs = [[0.0] * program.tables["inputs"].width for _ in jobs]
    for job, row, numbers in zip(jobs, rows, inputs, strict=True):
        w, arrays = job.w, {program.weight: job.w, program.gradient: job.g}
        arrays |= {column: job.state[key] for column, key in program.state.items()}
        for column, scratch in program.scratch.items():
            parts = prod(program.tilings[scratch.tiling].tiles(w)[dim] for dim in scratch.folded)
            arrays[column] = widened(w.new_empty(parts * extent(w, scratch.axes)))
            if scratch.parts is not None:
                row[scratch.parts] = parts
        alive.append(arrays)
        for column, array in arrays.items():
            row[column] = array.data_ptr()
        numbers[program.hyperparameters] = map(float, job.hyper)
        known = {"active": 1, "numel": w.numel(), "noise_key": job.noise_key}
        for column, fact in program.facts.items():
            numbers[column] = known[fact] if isinstance(fact, str) else w.shape[fact]
    counts, end = [[prod(t.tiles(job.w)) for job in jobs] for t in program.tilings], 0
    for tiling, own in zip(program.tilings, counts, strict=True):
        for job, row, count in zip(jobs, rows, own, strict=True):
            for column, axes in zip(tiling.sizes, tiling.dims, strict=True):
                row[column] = extent(job.w, axes)
            row[tiling.first_block] = end
            row[tiling.end_block] = end = end + count
    owners = torch.arange(len(jobs), device="cpu").repeat(len(counts))
    repeats = torch.tensor(counts, dtype=torch.int64, device="cpu").flatten()
    filled = {"tensors": rows, "inputs": inputs, "blocks": owners.repeat_interleave(repeats)}
    tables = {
        name: torch.as_tensor(filled[name], dtype=dtype, device=device)
        if name in filled
        else torch.zeros(len(jobs) if row == "tensor" else end, width, dtype=dtype, device=device)
        for name, (dtype, row, width) in program.tables.items()
    }
    for step in program.launches:
        if isinstance(step, Exchange):
            slot = tables["slots"][:, step.slot]
            slot[:] = yield step.name, step.fold, slot
            continue
        size = len(jobs) if step.tiling is None else sum(counts[step.tiling])
        with torch.cuda.device(device) if device.type == "cuda" else nullcontext():
            step.kernel[(size,)](**tables, num_warps=step.warps, **COMPILER_OPTIONS)
