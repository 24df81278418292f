"""Run a program as plain tensor operations, on any device."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from symstep.codegen.ir import ARRAYS, Fold, Kind, Op, Place
from symstep.codegen.program import Stage

from .. import kernels, layout
from ..bucket import Bucket
from ..grouping import Groups, as_bits


class _Piece(NamedTuple):
    """As much of a tensor as is worked on at once, which bounds the temporaries."""

    shape: torch.Size
    index_of: Callable[[Place], Any]
    positions: Callable[[], Tensor]


class Launcher:
    def __init__(self, bucket: Bucket) -> None:
        self._bucket = bucket
        self._kernels = kernels.in_torch(bucket.program)
        with torch.inference_mode(False):
            shape = len(bucket.members), len(bucket.program.partials)
            self._totals = bucket.tables["slots"].new_zeros(shape)

    @torch.no_grad()
    def launch(self, kernel: int) -> None:
        bucket = self._bucket
        stage, function = bucket.program.kernels[kernel], self._kernels[kernel]
        if not stage.grid:
            self._step_scalars(stage, function)
            return
        for place in stage.writes:
            if place.kind is Kind.PARTIAL:
                self._column(place).fill_(place.key[0].identity)
        for row, gradient in enumerate(bucket.gradients):
            member = bucket.members[row]
            sizes = (*member.home.shape, *stage.domain.shape_for(member.local.shape))
            if gradient is not None and 0 not in sizes:
                self._step_arrays(stage, function, row)

    def _column(self, place: Place) -> Tensor:
        bucket = self._bucket
        if place.kind is Kind.SCALAR:
            return torch.stack([entry[place.key] for entry in bucket.entries])
        if place.kind is Kind.PARTIAL:
            return self._totals[:, bucket.program.column(place)]
        table = bucket.tables["slots" if place.kind is Kind.SLOT else "inputs"]
        return table[:, bucket.program.column(place)]

    def _step_scalars(self, stage: Stage, function: Any) -> None:
        bucket = self._bucket
        results = function(bucket.device, *map(self._column, stage.reads.values()))
        for place, result in zip(stage.writes, results, strict=True):
            if place.kind is Kind.SLOT:
                self._column(place).copy_(result)
            else:
                targets = [entry[place.key] for entry in bucket.entries]
                torch._foreach_copy_(targets, result.expand(len(targets)).unbind())

    def _array(self, place: Place, row: int) -> Tensor:
        bucket = self._bucket
        if place.kind is Kind.SCRATCH:
            return bucket.scratch.of(place, row)[0]
        if place.kind in (Kind.BUFFER, Kind.SCALES):
            tensor = bucket.entries[row][place.key]
        else:
            tensor = (
                bucket.members[row].local if place.kind is Kind.WEIGHT else bucket.gradients[row]
            )
        return as_bits(tensor[0] if isinstance(tensor, tuple) else tensor)

    def _step_arrays(self, stage: Stage, function: Any, row: int) -> None:
        param = self._bucket.members[row].local
        places = [*stage.reads.values(), *stage.writes]
        arrays = {place: self._array(place, row) for place in places if place.kind in ARRAYS}
        scalars = {place: self._column(place)[row] for place in places if place not in arrays}
        skipped = {
            p
            for p in stage.writes
            if p in stage.guards and not scalars[stage.reads[stage.guards[p]]]
        }
        for place in stage.writes:
            if place in self._bucket.program.part_columns:
                arrays[place].fill_(place.key.fold.identity)
        needs_positions = any(node.op is Op.INDEX for node in stage.body)
        for shape, index_of, positions in self._pieces(stage, row, arrays):
            args: list[Any] = [
                arrays[p][index_of(p)] if p in arrays else scalars[p] for p in stage.reads.values()
            ]
            args += [positions()] if needs_positions else []
            if stage.grid and stage.grid.is_grouped:
                groups = Groups(shape, layout.axis_order(param))
                for n, place in enumerate(stage.reads.values()):
                    args[n] = groups.spread(args[n]) if place.kind is Kind.SCALES else args[n]
                args.append(groups)
            # A result may be an argument itself, which an earlier write must not change.
            results = [
                result.clone() if any(result is arg for arg in args) else result
                for result in function(param.device, *args)
            ]
            for place, result in zip(stage.writes, results, strict=True):
                if place.kind is Kind.PARTIAL:
                    _fold_into(scalars[place], place.key[0], result.expand(shape))
                elif place in self._bucket.program.part_columns:
                    _fold_into(arrays[place][index_of(place)], place.key.fold, result.expand(shape))
                elif place not in skipped:
                    is_scale = place.kind is Kind.SCALES
                    arrays[place][index_of(place)] = groups.firsts(result) if is_scale else result

    def _pieces(self, stage: Stage, row: int, arrays: dict[Place, Tensor]) -> Iterator[_Piece]:
        member, gradient = self._bucket.members[row], self._bucket.gradients[row]
        shape = torch.Size(stage.domain.shape_for(member.local.shape))
        count = partial(torch.arange, device=member.local.device)
        if isinstance(gradient, tuple):
            values, rows = gradient
            listed = torch.unravel_index(rows, shape[: member.storage.sparse_dims])
            width = values.shape[1:].numel()
            yield _Piece(
                values.shape,
                lambda place: (...,) if place.kind is Kind.GRADIENT else listed,
                lambda: (rows[:, None] * width + count(width)).view(values.shape),
            )
            return
        least = shape[1:].numel() if stage.grid and stage.grid.is_grouped else 0
        for slices, start in _runs(shape, max(least, self._bucket.dialect.block)):
            sizes = torch.Size(len(range(n)[s]) for n, s in zip(shape, slices, strict=False))
            sizes += shape[len(slices) :]
            yield _Piece(
                sizes,
                lambda place: _within(arrays[place], slices),  # noqa: B023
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
