"""Run a program as plain tensor operations, on any device."""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from symstep.codegen.ir import PER_ELEMENT, Fold, Kind, Op, Place, Scope, Stage
from symstep.codegen.source import render

from .. import cache
from ..bucket import Bucket


class Launcher:
    def __init__(self, bucket: Bucket) -> None:
        self._bucket = bucket
        source = render(bucket.program, "torch")
        module = cache.load(cache.Key(source.text, "", "", "torch"), lambda module, folder: module)
        self._kernels = [getattr(module, name) for name in source.kernels]
        with torch.inference_mode(False):
            shape = len(bucket.members), len(bucket.program.partials)
            self._totals = bucket.tables["slots"].new_zeros(shape)

    @torch.no_grad()
    def launch(self, kernel: int, gradients: Sequence[Tensor | None]) -> None:
        stage, function = self._bucket.program.kernels[kernel], self._kernels[kernel]
        if stage.scope is not Scope.ELEMENT:
            self._step_scalars(stage, function)
            return
        for place in stage.writes:
            if place.kind is Kind.PARTIAL:
                self._column(place).fill_(place.key[0].identity)
        for row, gradient in enumerate(gradients):
            if gradient is not None and gradient.numel():
                self._step_elements(stage, function, row, gradient)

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

    def _step_elements(self, stage: Stage, function: Any, row: int, gradient: Tensor) -> None:
        bucket = self._bucket
        weight = bucket.members[row].param.detach()
        whole = {Kind.WEIGHT: weight, Kind.GRADIENT: gradient.detach()}
        needs_positions = any(node.op is Op.INDEX for node in stage.body)
        for piece, start in _pieces(weight.shape, bucket.block):

            def part(place: Place, piece: Any = piece) -> Tensor:
                if place.kind not in PER_ELEMENT:
                    return self._column(place)[row]
                tensor = whole.get(place.kind)
                tensor = (bucket.entries[row][place.key] if tensor is None else tensor)[piece]
                return tensor.view(torch.int16) if tensor.dtype is torch.bfloat16 else tensor

            args = [part(place) for place in stage.reads.values()]
            shape = weight[piece].shape
            if needs_positions:
                args.append(torch.arange(shape.numel(), device=weight.device).view(shape) + start)
            # A result may be an argument itself, which an earlier write must not change.
            results = [
                result.clone() if any(result is arg for arg in args) else result
                for result in function(weight.device, *args)
            ]
            for place, result in zip(stage.writes, results, strict=True):
                _write(place, part(place), result, shape)


def _write(place: Place, target: Tensor, result: Tensor, shape: torch.Size) -> None:
    if place.kind is not Kind.PARTIAL:
        target.copy_(result)
    elif place.key[0] is Fold.SUM:
        target += result.expand(shape).sum().to(target.device)
    else:
        torch.maximum(target, result.amax().to(target.device).double(), out=target)


def _pieces(shape: torch.Size, most: int) -> Iterator[tuple[tuple[Any, ...], int]]:
    """Indices that cut a tensor into runs of at most `most` elements, and where each starts."""
    if shape.numel() <= most:
        yield (...,), 0
        return
    row_size = shape[1:].numel()
    rows = max(1, most // row_size)
    for first in range(0, shape[0], rows):
        for inner, start in _pieces(shape[1:], most):
            yield (slice(first, first + rows), *inner), first * row_size + start
