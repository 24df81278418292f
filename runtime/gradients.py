"""Find each step's gradients where autograd left them."""

from collections.abc import Sequence
from itertools import compress, repeat
from operator import is_not
from typing import Any

import numpy as np
import torch
from torch import Tensor

from . import layout
from .groups import Member
from .watch import address_of, grad_of, guard


class Gradients:
    """Checks in full only when their pattern, shapes or strides change. Keeps none alive."""

    def __init__(self, members: Sequence[Member]) -> None:
        self._members = members
        self._params = [member.param for member in members]
        self._present: list[bool] | None = None
        self._guard: Any = None
        self._relaid: list[int] = []
        self._last_addresses: Any = None
        self.active = np.zeros(len(members), dtype=bool)
        self.addresses = np.zeros(len(members), dtype=np.int64)
        self.stepped: list[Tensor] = []

    def read(self) -> tuple[list[Any], bool] | None:
        """The gradients, and whether `active` or `addresses` changed. None if a dtype did."""
        grads = list(map(grad_of, self._params))
        present = list(map(is_not, grads, repeat(None)))
        found = list(compress(grads, present))
        if not (present == self._present and self._guard(*found)) and not self._check(grads):
            return None
        if self._relaid:
            for row in self._relaid:
                grads[row] = _laid_like(grads[row], self._params[row])
            found = list(compress(grads, present))
        addresses = np.fromiter(map(address_of, found), np.int64, len(found))
        if np.array_equal(addresses, self._last_addresses):
            return grads, False
        if not addresses.all() and any(found[n].numel() for n in np.flatnonzero(addresses == 0)):
            raise ValueError("The memory of a gradient has been freed.")
        self.addresses[self.active] = self._last_addresses = addresses
        return grads, True

    def _check(self, grads: list[Any]) -> bool:
        relaid = []
        for row, (grad, member) in enumerate(zip(grads, self._members, strict=True)):
            if grad is not None:
                layout.check_gradient(grad, member.param, member.label)
                if layout.DTYPE_NAMES[grad.dtype] != member.storage.gradient:
                    return False
                if not layout.lies_like(grad, member.param):
                    relaid.append(row)
        present = [grad is not None for grad in grads]
        self._guard = guard(list(compress(grads, present)))
        self._present, self._relaid, self._last_addresses = present, relaid, None
        self.active = np.array(present, dtype=bool)
        self.stepped = list(compress(self._params, present))
        return True


def _laid_like(grad: Tensor, param: Tensor) -> Tensor:
    dense = torch.empty_strided(param.shape, param.stride(), dtype=grad.dtype, device=grad.device)
    return dense.copy_(grad.detach())
