"""Run a program as plain tensor operations, on any device."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from symstep.codegen.ir import ARRAYS, Fold, Op, Ref, Space
from symstep.codegen.program import Stage
from symstep.runtime.internals import copy_all
from symstep.runtime.launch.batch import KernelBatch
from symstep.runtime.params import layout

from . import functions
from .quant_blocks import QuantBlocks, as_bits


class _Piece(NamedTuple):
    """As much of a tensor as is worked on at once, which bounds the temporaries."""

    shape: torch.Size
    index_of: Callable[[Ref], Any]
    positions: Callable[[], Tensor]


class Launcher:
    def __init__(self, batch: KernelBatch) -> None:
        self._batch = batch
        self._kernels = functions.in_torch(batch.program)
        with torch.inference_mode(False):
            shape = len(batch.bound_params), len(batch.program.columns.partials)
            self._totals = batch.tables["slots"].new_zeros(shape)

    @torch.no_grad()
    def launch(self, kernel: int) -> None:
        batch = self._batch
        stage, function = batch.program.kernels[kernel], self._kernels[kernel]
        if not stage.tiling:
            self._step_scalars(stage, function)
            return
        for ref in stage.writes:
            if ref.fold and ref.space is Space.PARTIAL:
                self._column(ref).fill_(ref.fold.identity)
        for row, gradient in enumerate(batch.gradients):
            bound = batch.bound_params[row]
            sizes = (*bound.adapter.shape, *stage.domain.shape_for(bound.local.shape))
            if gradient is not None and 0 not in sizes:
                self._step_arrays(stage, function, row)

    def _column(self, ref: Ref) -> Tensor:
        batch = self._batch
        if ref.space is Space.SCALAR:
            return torch.stack([entry[ref.name] for entry in batch.entries])
        if ref.space is Space.PARTIAL:
            return self._totals[:, batch.program.columns.of(ref)]
        return batch.column(ref)

    def _step_scalars(self, stage: Stage, function: Any) -> None:
        batch = self._batch
        results = function(batch.device, *map(self._column, stage.reads.values()))
        for ref, result in zip(stage.writes, results, strict=True):
            if ref.space is Space.SLOT:
                self._column(ref).copy_(result)
            else:
                targets = [entry[ref.name] for entry in batch.entries]
                copy_all(targets, result.expand(len(targets)).unbind())

    def _array(self, ref: Ref, row: int) -> Tensor:
        batch = self._batch
        if ref.space is Space.SCRATCH:
            return batch.workspace.of(ref, row)[0]
        if ref.space in (Space.BUFFER, Space.SCALES):
            tensor = batch.entries[row][ref.name]
        else:
            tensor = (
                batch.bound_params[row].local if ref.space is Space.WEIGHT else batch.gradients[row]
            )
        return as_bits(tensor[0] if isinstance(tensor, tuple) else tensor)

    def _step_arrays(self, stage: Stage, function: Any, row: int) -> None:
        param = self._batch.bound_params[row].local
        refs = [*stage.reads.values(), *stage.writes]
        arrays = {ref: self._array(ref, row) for ref in refs if ref.space in ARRAYS}
        scalars = {ref: self._column(ref)[row] for ref in refs if ref not in arrays}
        skipped = {
            p
            for p in stage.writes
            if p in stage.predicates and not scalars[stage.reads[stage.predicates[p]]]
        }
        for ref in stage.writes:
            if ref.fold and ref in arrays:
                arrays[ref].fill_(ref.fold.identity)
        needs_positions = any(node.op is Op.INDEX for node in stage.body)
        for shape, index_of, positions in self._pieces(stage, row, arrays):
            args: list[Any] = [
                arrays[p][index_of(p)] if p in arrays else scalars[p] for p in stage.reads.values()
            ]
            args += [positions()] if needs_positions else []
            if stage.tiling and stage.tiling.has_quant_blocks:
                blocks = QuantBlocks(shape, layout.axis_order(param))
                for n, ref in enumerate(stage.reads.values()):
                    args[n] = blocks.spread(args[n]) if ref.space is Space.SCALES else args[n]
                args.append(blocks)
            # A result may be an argument itself, which an earlier write must not change.
            results = [
                result.clone() if any(result is arg for arg in args) else result
                for result in function(param.device, *args)
            ]
            for ref, result in zip(stage.writes, results, strict=True):
                if ref.fold:
                    target = arrays[ref][index_of(ref)] if ref in arrays else scalars[ref]
                    _fold_into(target, ref.fold, result.expand(shape))
                elif ref not in skipped:
                    is_scale = ref.space is Space.SCALES
                    arrays[ref][index_of(ref)] = blocks.firsts(result) if is_scale else result

    def _pieces(self, stage: Stage, row: int, arrays: dict[Ref, Tensor]) -> Iterator[_Piece]:
        bound, gradient = self._batch.bound_params[row], self._batch.gradients[row]
        shape = torch.Size(stage.domain.shape_for(bound.local.shape))
        count = partial(torch.arange, device=bound.local.device)
        if isinstance(gradient, tuple):
            values, rows = gradient
            listed = torch.unravel_index(rows, shape[: bound.signature.sparse_dims])
            width = values.shape[1:].numel()
            yield _Piece(
                values.shape,
                lambda ref: (...,) if ref.space is Space.GRADIENT else listed,
                lambda: (rows[:, None] * width + count(width)).view(values.shape),
            )
            return
        least = shape[1:].numel() if stage.tiling and stage.tiling.has_quant_blocks else 0
        for slices, start in _runs(shape, max(least, self._batch.config.block)):
            sizes = torch.Size(len(range(n)[s]) for n, s in zip(shape, slices, strict=False))
            sizes += shape[len(slices) :]
            yield _Piece(
                sizes,
                lambda ref: _within(arrays[ref], slices),  # noqa: B023
                lambda: count(sizes.numel()).view(sizes) + start,  # noqa: B023
            )


def _within(array: Tensor, slices: tuple[slice, ...]) -> tuple[Any, ...]:
    """An array is the same all along an axis where its size is 1."""
    return (*(slice(None) if n == 1 else s for n, s in zip(array.shape, slices, strict=False)), ...)


def _fold_into(target: Tensor, fold: Fold, values: Tensor) -> None:
    if not values.numel():
        return
    kept = target.shape or (1,) * values.ndim
    axes = [axis for axis, size in enumerate(kept) if size != values.shape[axis]]
    if axes:
        values = values.sum(axes, keepdim=True) if fold is Fold.SUM else values.amax(axes, True)
    values = values.reshape(target.shape).to(target.device).to(target.dtype)
    (torch.add if fold is Fold.SUM else torch.maximum)(target, values, out=target)


def _runs(shape: torch.Size, most: int) -> Iterator[tuple[tuple[slice, ...], int]]:
    """Slices that cut a tensor into runs of at most `most` elements, and where each starts."""
    if shape.numel() <= most:
        yield (), 0
        return
    row_size = shape[1:].numel()
    rows = max(1, most // row_size)
    for first in range(0, shape[0], rows):
        for inner, start in _runs(shape[1:], most):
            yield (slice(first, first + rows), *inner), first * row_size + start
