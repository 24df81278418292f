"""Find each step's gradients where autograd left them, and point a batch's tables at them."""

from collections.abc import Callable, Sequence
from itertools import compress, repeat
from operator import attrgetter, is_not
from typing import Any

import numpy as np
import torch
from torch import Tensor

from symstep.codegen.ir import GRADIENT
from symstep.runtime.internals import tensor_check
from symstep.runtime.params import layout

from .batch import KernelBatch

Finder = Callable[[Tensor], Any]
"""Gives the gradient that a parameter is to be stepped by, or None."""
grad_of = attrgetter("grad")
address_of = Tensor.data_ptr


class NoGradients:
    """The reader for a task that needs no gradients, and covers every parameter."""

    def __init__(self, batch: KernelBatch) -> None:
        self.stepped = [bound.param for bound in batch.bound_params]
        batch.set_active(np.ones(len(self.stepped), dtype=bool))

    def read(self, find: Finder) -> Sequence[Any]:
        return self.stepped


class DenseGradients:
    """Reads a batch's gradients. It checks them in full only when their form changes."""

    def __init__(self, batch: KernelBatch) -> None:
        self._batch = batch
        self._params = [bound.param for bound in batch.bound_params]
        self._adapters = [bound.adapter for bound in batch.bound_params]
        self._present: list[bool] | None = None
        self._tensor_check: Any = None
        self._relaid: list[int] = []
        self._last_addresses: list[int] | None = None
        self.stepped: list[Tensor] = []
        """The parameters that had a gradient when last read."""

    def read(self, find: Finder) -> Sequence[Any] | None:
        """What must stay alive through the launches, or None if it needs other kernels."""
        grads = self._adapters[0].local_gradients(list(map(find, self._params)), self._adapters)
        present = list(map(is_not, grads, repeat(None)))
        found = list(compress(grads, present))
        if not (present == self._present and self._tensor_check(*found)) and not self._check(grads):
            return None
        if self._relaid:
            for row in self._relaid:
                grads[row] = laid_like(grads[row], self._adapters[row].local)
            found = list(compress(grads, present))
        addresses = list(map(address_of, found))
        if addresses != self._last_addresses:
            if not all(addresses) and any(x.numel() and not x.data_ptr() for x in found):
                raise ValueError("The memory of a gradient has been freed.")
            column = np.zeros(len(grads), dtype=np.int64)
            column[self._batch.active] = self._last_addresses = addresses
            self._batch.set_column(GRADIENT, column)
        return grads

    def _check(self, grads: list[Any]) -> bool:
        relaid = []
        for row, (grad, bound) in enumerate(zip(grads, self._batch.bound_params, strict=True)):
            if grad is not None:
                if not bound.takes(grad):
                    return False
                if not layout.lies_like(grad, bound.local):
                    relaid.append(row)
        present = [grad is not None for grad in grads]
        self._tensor_check = tensor_check(list(compress(grads, present)))
        self._present, self._relaid, self._last_addresses = present, relaid, None
        self._batch.set_active(np.array(present, dtype=bool))
        self.stepped = list(compress(self._params, present))
        return True


def laid_like(grad: Tensor, param: Tensor) -> Tensor:
    """A dense copy of a gradient, with its parameter's strides."""
    dense = torch.empty_strided(param.shape, param.stride(), dtype=grad.dtype, device=grad.device)
    return dense.zero_().add_(grad.detach()) if grad.is_sparse else dense.copy_(grad.detach())
