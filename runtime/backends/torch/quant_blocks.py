"""Quantisation blocks, the runs of elements that share a scale, in torch."""

from typing import NamedTuple

import torch
from torch import Tensor

from symstep.codegen.ir import QUANT_BLOCK


class QuantBlocks(NamedTuple):
    """The blocks of some whole rows, along the axes in `order` or else in row-major order."""

    shape: torch.Size
    order: tuple[int, ...]

    def spread(self, scales: Tensor) -> Tensor:
        """Give each element its block's value."""
        order = self.order or tuple(range(len(self.shape)))
        rows = scales.repeat_interleave(QUANT_BLOCK, 1)[:, : self.shape[1:].numel()]
        return rows.reshape([self.shape[a] for a in order]).movedim(tuple(sorted(order)), order)

    def firsts(self, x: Tensor) -> Tensor:
        """Undo `spread`."""
        return self._rows(x)[:, ::QUANT_BLOCK]

    def max(self, x: Tensor) -> Tensor:
        rows = self._rows(x)
        padded = torch.nn.functional.pad(rows, (0, -rows.shape[1] % QUANT_BLOCK))
        return self.spread(padded.unflatten(1, (-1, QUANT_BLOCK)).amax(2))

    def _rows(self, x: Tensor) -> Tensor:
        x = x.expand(self.shape)
        return (x.permute(self.order) if self.order else x).flatten(1)


def as_bits(tensor: Tensor) -> Tensor:
    """A tensor as kernels see it."""
    dtype = {torch.bfloat16: torch.int16, torch.uint8: torch.int8}.get(tensor.dtype)
    return tensor.detach().view(dtype) if dtype else tensor.detach()
