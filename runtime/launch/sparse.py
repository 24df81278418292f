"""Sparse gradients: which rows a step visits, and how their values are paired with them."""

from collections.abc import Sequence
from dataclasses import replace
from math import prod
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from symstep.codegen.analysis import sparsity
from symstep.codegen.ir import GRADIENT, ROWS
from symstep.codegen.signature import KernelSignature, Rows, shape_key
from symstep.codegen.tasks import Contribution, Probe
from symstep.rules.language import RuleError
from symstep.runtime.internals import sparse_parts
from symstep.runtime.params.bind import BoundParam

from .batch import KernelBatch
from .gradients import Finder, laid_like

_SHORTEST_PAIRED_ROW = 8
"""Below this, a dense copy of the gradient is hardly larger than an index of the rows."""


def choose_rows(
    bound: BoundParam,
    is_lazy: bool,
    contributions: tuple[Contribution, ...],
    probes: tuple[Probe, ...],
    backend: str,
) -> KernelSignature:
    """Its signature, with the rows to visit. With none, the gradient is made dense."""
    trace, signature, param = bound.trace, bound.signature, bound.param
    obstacle = sparsity.why_not_lazy(trace, contributions)
    obstacle = obstacle if param.is_contiguous() else "the parameter is not contiguous"
    if signature.sparse_dims > 1 and any(e.has_scales for _, e in signature.encodings):
        obstacle = "int8 state needs a gradient that lists whole rows"
    arrays = bound.program.array_state
    obstacle = obstacle or sparsity.why_probes_need_all_rows(trace, arrays, probes, is_lazy)
    if is_lazy and obstacle:
        with bound.blamed():
            raise RuleError(f"lazy=True cannot skip the rows without a gradient: {obstacle}.")
    if not obstacle and (is_lazy or sparsity.ignores_zero_gradients(trace, arrays)):
        rows = Rows.LISTED
    else:
        is_wide = prod(param.shape[signature.sparse_dims :]) >= _SHORTEST_PAIRED_ROW
        can_pair = param.is_contiguous() and not (trace.uses_axes or trace.uses_matrices)
        can_pair &= signature.sparse_dims == 1 or not signature.encodings
        if not (is_wide and can_pair and backend != "torch"):
            return signature
        rows = Rows.ALL
    shape = shape_key(trace, param.shape, is_tiled=True)
    return replace(signature, rows=rows, shape=shape, order=tuple(range(param.ndim)))


class Listed(NamedTuple):
    """A sparse gradient as the kernels read it."""

    values: Tensor
    rows: Tensor
    """For `LISTED`, each value's row. For `ALL`, each row's value, or -1."""


class SparseGradients:
    """As `DenseGradients`, for sparse ones, which are checked in full on every step."""

    def __init__(self, batch: KernelBatch) -> None:
        self._batch = batch
        self._rows = next((tiling.rows for tiling in batch.program.columns.tilings), None)
        self.stepped: list[Tensor] = []

    @torch.no_grad()
    def read(self, find: Finder) -> Sequence[Any] | None:
        batch = self._batch
        grads = [find(bound.param) for bound in batch.bound_params]
        pairs = list(zip(batch.bound_params, grads, strict=True))
        if not all(grad is None or bound.takes(grad) for bound, grad in pairs):
            return None
        found = [None if grad is None else self._pair(grad, bound) for bound, grad in pairs]
        self.stepped = [bound.param for bound, grad in pairs if grad is not None]
        active = np.array([grad is not None for grad in grads])
        batch.set_active(active, [len(x.rows) if x else 0 for x in found])
        batch.set_column(GRADIENT, [x.values.data_ptr() if x else 0 for x in found])
        if self._rows:
            batch.set_column(ROWS, [x.rows.data_ptr() if x else 0 for x in found])
        return [x if self._rows or not x else x.values for x in found]

    def _pair(self, grad: Tensor, bound: BoundParam) -> Listed:
        param, sizes = bound.param, grad.shape[: grad.sparse_dim()]
        indices, _ = sparse_parts(grad)
        if indices.numel():
            ranges = zip(*(limit.tolist() for limit in indices.aminmax(dim=1)), sizes, strict=True)
            if not all(low >= 0 and high < size for low, high, size in ranges):
                raise ValueError(
                    f"The sparse gradient of {bound.label()} has an index out of range."
                )
        if not self._rows:
            return Listed(laid_like(grad, param), indices[0, :0])
        (rows, *inner), values = sparse_parts(grad.coalesce())
        for index, size in zip(inner, sizes[1:], strict=True):
            rows = rows * size + index
        if self._rows is Rows.ALL:
            numbers = torch.arange(len(rows), device=rows.device)
            rows = rows.new_full((sizes.numel(),), -1).index_copy_(0, rows, numbers)
        return Listed(values.contiguous(), rows.contiguous())
