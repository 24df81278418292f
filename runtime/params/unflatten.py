"""Parameters for a trainer that keeps all weights, and all gradients, in one flat buffer each."""

from collections.abc import Sequence
from itertools import accumulate
from math import prod
from typing import Any

import torch
from torch import Tensor


class Slice(torch.nn.Parameter):
    """A part of the flat weights. Its gradient is a part of the flat one, and is cleared to 0."""

    _flat: tuple[Tensor, Tensor | None]
    _span: slice

    @property
    def grad(self) -> Tensor | None:
        weights, gradients = self._flat
        if (
            self.numel()
            and self.data_ptr() != weights.data_ptr() + self._span.start * self.itemsize
        ):
            raise RuntimeError("The flat weights have moved. Call unflatten() on them again.")
        flat = weights.grad if gradients is None else gradients
        return None if flat is None else flat.detach()[self._span].view(self.shape)

    @grad.setter
    def grad(self, value: Tensor | None) -> None:
        if (own := self.grad) is not None:
            own.zero_() if value is None else own.copy_(value)

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        raise TypeError("A copy would leave the flat buffers behind. Copy `state_dict()` instead.")

    __reduce_ex__ = __deepcopy__  # type: ignore[assignment]


def unflatten(
    weights: Tensor,
    shapes: Sequence[Sequence[int]],
    gradients: Tensor | None = None,
    offsets: Sequence[int] | None = None,
) -> list[Slice]:
    """The tensors inside flat buffers, for any symstep optimizer, so that norms stay per tensor.

    They lie end to end unless `offsets` are given. With no `gradients`, `weights.grad` is read on
    each step.
    """
    sizes = [prod(shape) for shape in shapes]
    starts = [0, *accumulate(sizes)][:-1] if offsets is None else list(offsets)
    for name, buffer in (("weights", weights), ("gradients", gradients)):
        if buffer is not None and (
            buffer.shape != (weights.numel(),) or not buffer.is_contiguous()
        ):
            raise ValueError(f"`{name}` must be contiguous, with one axis as long as the weights.")
    if len(starts) != len(sizes):
        raise ValueError(f"There are {len(sizes)} shapes, but {len(starts)} offsets.")
    slices = []
    for number, (shape, start, size) in enumerate(zip(shapes, starts, sizes, strict=True)):
        if not 0 <= start <= len(weights) - size:
            raise ValueError(f"Tensor {number} does not lie within the {len(weights)} elements.")
        part = Slice(weights.detach()[start : start + size].view(tuple(shape)))
        part._flat, part._span = (weights, gradients), slice(start, start + size)
        slices.append(part)
    return slices
