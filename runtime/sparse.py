"""Sparse gradients: which rows a step visits, and how their values are paired with them."""

from collections.abc import Sequence
from dataclasses import replace
from math import prod
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from symstep.codegen import sparsity
from symstep.codegen.encodings import Codes
from symstep.codegen.ir import GRADIENT, ROWS
from symstep.codegen.storage import Rows, Storage, shape_for
from symstep.codegen.tasks import Contribution, Probe
from symstep.rules.language import RuleError

from .bucket import Bucket
from .gradients import Finder, laid_like
from .members import Member

_SHORTEST_PAIRED_ROW = 8
"""Below this, a dense copy of the gradient is hardly larger than an index of the rows."""


def choose_rows(
    member: Member,
    is_lazy: bool,
    contributions: tuple[Contribution, ...],
    probes: tuple[Probe, ...],
    backend: str,
) -> Storage:
    """The member's storage, with the rows to visit. With none, the gradient is made dense."""
    trace, storage, param = member.trace, member.storage, member.param
    obstacle = sparsity.why_not_lazy(trace, contributions)
    obstacle = obstacle if param.is_contiguous() else "the parameter is not contiguous"
    if storage.sparse_dims > 1 and any(type(e) is Codes for _, e in storage.encodings):
        obstacle = "int8 state needs a gradient that lists whole rows"
    arrays = member.program.array_state
    obstacle = obstacle or sparsity.why_probes_need_all_rows(trace, arrays, probes, is_lazy)
    if is_lazy and obstacle:
        with member.blamed():
            raise RuleError(f"lazy=True cannot skip the rows without a gradient: {obstacle}.")
    if not obstacle and (is_lazy or sparsity.ignores_zero_gradients(trace, arrays)):
        rows = Rows.LISTED
    else:
        is_wide = prod(param.shape[storage.sparse_dims :]) >= _SHORTEST_PAIRED_ROW
        is_plain = param.is_contiguous() and not (trace.uses_axes or trace.uses_matrices)
        is_plain &= storage.sparse_dims == 1 or not storage.encodings
        if not (is_wide and is_plain and backend != "torch"):
            return storage
        rows = Rows.ALL
    shape = shape_for(trace, param.shape, is_tiled=True)
    return replace(storage, rows=rows, shape=shape, order=tuple(range(param.ndim)))


class Listed(NamedTuple):
    values: Tensor
    rows: Tensor
    """For `LISTED`, each value's row. For `ALL`, each row's value, or -1."""


class SparseGradients:
    def __init__(self, bucket: Bucket) -> None:
        self._bucket = bucket
        self._rows = next((grid.rows for grid in bucket.program.grid_columns), None)
        self.stepped: list[Tensor] = []

    @torch.no_grad()
    def read(self, find: Finder) -> Sequence[Any] | None:
        bucket = self._bucket
        grads = [find(member.param) for member in bucket.members]
        pairs = list(zip(bucket.members, grads, strict=True))
        if not all(grad is None or member.takes(grad) for member, grad in pairs):
            return None
        found = [None if grad is None else self._pair(grad, member) for member, grad in pairs]
        self.stepped = [member.param for member, grad in pairs if grad is not None]
        active = np.array([grad is not None for grad in grads])
        bucket.set_active(active, [len(x.rows) if x else 0 for x in found])
        bucket.set_addresses(GRADIENT, [x.values.data_ptr() if x else 0 for x in found])
        if self._rows:
            bucket.set_addresses(ROWS, [x.rows.data_ptr() if x else 0 for x in found])
        return [x if self._rows or not x else x.values for x in found]

    def _pair(self, grad: Tensor, member: Member) -> Listed:
        param, sizes = member.param, grad.shape[: grad.sparse_dim()]
        indices = grad._indices()
        if indices.numel():
            ranges = zip(*(bound.tolist() for bound in indices.aminmax(dim=1)), sizes, strict=True)
            if not all(low >= 0 and high < size for low, high, size in ranges):
                raise ValueError(
                    f"The sparse gradient of {member.label()} has an index out of range."
                )
        if not self._rows:
            return Listed(laid_like(grad, param), indices[0, :0])
        grad = grad.coalesce()
        rows, *inner = grad._indices()
        for index, size in zip(inner, sizes[1:], strict=True):
            rows = rows * size + index
        if self._rows is Rows.ALL:
            numbers = torch.arange(len(rows), device=rows.device)
            rows = rows.new_full((sizes.numel(),), -1).index_copy_(0, rows, numbers)
        return Listed(grad._values().contiguous(), rows.contiguous())
