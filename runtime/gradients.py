"""Find each step's gradients where autograd left them, and point a bucket's tables at them."""

from collections.abc import Callable, Sequence
from itertools import compress, repeat
from operator import is_not
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor

from symstep.codegen.ir import GRADIENT

from . import layout
from .bucket import Bucket
from .watch import address_of, guard

Finder = Callable[[Tensor], Any]
"""Gives the gradient that a parameter is to be stepped by, or None."""


class Gradients(Protocol):
    stepped: list[Tensor]
    """The parameters that had a gradient when last read."""

    def __init__(self, bucket: Bucket) -> None: ...

    def read(self, find: Finder) -> Sequence[Any] | None:
        """What must stay alive through the launches, or None if other kernels are due."""


class NoGradients:
    """For work that every parameter takes part in."""

    def __init__(self, bucket: Bucket) -> None:
        self.stepped = [member.param for member in bucket.members]
        bucket.set_active(np.ones(len(self.stepped), dtype=bool))

    def read(self, find: Finder) -> Sequence[Any]:
        return self.stepped


class DenseGradients:
    """Checks in full only when their pattern, shapes or strides change. Keeps none alive."""

    def __init__(self, bucket: Bucket) -> None:
        self._bucket = bucket
        self._params = [member.param for member in bucket.members]
        self._homes = [member.home for member in bucket.members]
        self._present: list[bool] | None = None
        self._guard: Any = None
        self._relaid: list[int] = []
        self._last_addresses: list[int] | None = None
        self.stepped: list[Tensor] = []

    def read(self, find: Finder) -> Sequence[Any] | None:
        grads = self._homes[0].local_gradients(list(map(find, self._params)), self._homes)
        present = list(map(is_not, grads, repeat(None)))
        found = list(compress(grads, present))
        if not (present == self._present and self._guard(*found)) and not self._check(grads):
            return None
        if self._relaid:
            for row in self._relaid:
                grads[row] = laid_like(grads[row], self._homes[row].local)
            found = list(compress(grads, present))
        addresses = list(map(address_of, found))
        if addresses != self._last_addresses:
            if not all(addresses) and any(x.numel() and not x.data_ptr() for x in found):
                raise ValueError("The memory of a gradient has been freed.")
            column = np.zeros(len(grads), dtype=np.int64)
            column[self._bucket.active] = self._last_addresses = addresses
            self._bucket.set_addresses(GRADIENT, column)
        return grads

    def _check(self, grads: list[Any]) -> bool:
        relaid = []
        for row, (grad, member) in enumerate(zip(grads, self._bucket.members, strict=True)):
            if grad is not None:
                if not member.takes(grad):
                    return False
                if not layout.lies_like(grad, member.local):
                    relaid.append(row)
        present = [grad is not None for grad in grads]
        self._guard = guard(list(compress(grads, present)))
        self._present, self._relaid, self._last_addresses = present, relaid, None
        self._bucket.set_active(np.array(present, dtype=bool))
        self.stepped = list(compress(self._params, present))
        return True


def laid_like(grad: Tensor, param: Tensor) -> Tensor:
    dense = torch.empty_strided(param.shape, param.stride(), dtype=grad.dtype, device=grad.device)
    return dense.zero_().add_(grad.detach()) if grad.is_sparse else dense.copy_(grad.detach())
