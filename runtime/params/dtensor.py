"""DTensor parameters: each rank steps its own shard, and state is placed like the parameter."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.tensor import DTensor, Replicate

from symstep.rules.language.trace import Shape
from symstep.runtime.internals import dtensor_around, shard_of, shard_shape_and_offsets

from . import layout
from .adapters import Adapter, Axes


class DTensorAdapter(Adapter):
    def __init__(self, param: Any, label: Callable[[], str]) -> None:
        super().__init__(param, shard_of(param))
        self.shape = tuple(param.shape)
        self._mesh, self._placements = self.kind = param.device_mesh, tuple(param.placements)
        self._axes = [getattr(placement, "dim", None) for placement in self._placements]
        self.sharded = tuple(sorted({axis for axis in self._axes if axis is not None}))
        if any(placement.is_partial() for placement in self._placements):
            raise ValueError(f"{label()} is a partial DTensor. Shard it or replicate it.")
        if self._mesh.get_coordinate() is None:
            raise ValueError(f"{label()} lies on a mesh that this rank is not part of.")
        size, self.offsets = shard_shape_and_offsets(param)
        if self.local.numel() != torch.Size(size).numel():
            raise ValueError(f"{label()} is not cut as its placements say.")
        if not self.local.numel():  # FSDP2 gives an empty shard one axis.
            self.local = self.local.detach().view(size)
        if self.sharded and not self.local.is_contiguous():
            raise ValueError(f"{label()} has a shard that is not contiguous.")

    @staticmethod
    def local_gradients(grads: list[Any], adapters: list[Any]) -> list[Any]:
        placements = adapters[0]._placements
        return [
            grad
            if grad is None
            else shard_of(grad)
            if type(grad) is DTensor and grad.placements == placements
            else adapter._local_gradient(grad)
            for grad, adapter in zip(grads, adapters, strict=True)
        ]

    def process_groups(self, axes: Axes) -> tuple[dist.ProcessGroup, ...]:
        """Those whose ranks hold the other parts along these axes."""
        return tuple(self._mesh.get_group(n) for n, a in enumerate(self._axes) if a in axes)

    def window(self, axes: Axes) -> tuple[slice, ...]:
        """Where this rank's part lies in a whole array."""
        spans = zip(self.offsets, self.local.shape, strict=True)
        cuts = [slice(at, at + n) if a in axes else slice(None) for a, (at, n) in enumerate(spans)]
        return tuple(cuts[: max(axes, default=-1) + 1])

    def is_exposed(self, state: Any, axes: Axes) -> bool:
        placed = isinstance(state, DTensor) and (state.device_mesh, state.placements)
        return placed == (self._mesh, self._placed(axes))

    def expose(self, local: Tensor, shape: Shape, axes: Axes) -> Tensor:
        strides = layout.strides_for(shape, layout.axis_order(local))
        with torch.inference_mode(False):
            return dtensor_around(local, self._mesh, self._placed(axes), shape, strides)

    def localise(self, state: Any, axes: Axes) -> Tensor:
        if self.is_exposed(state, axes):
            return shard_of(state)
        return super().localise(state, axes)[self.window(axes)]

    def _placed(self, axes: Axes) -> Sequence[Any]:
        pairs = zip(self._placements, self._axes, strict=True)
        return tuple(placement if axis in axes else Replicate() for placement, axis in pairs)

    def _local_gradient(self, grad: Any) -> Tensor:
        """Tensor parallelism leaves some gradients as partial sums."""
        if not isinstance(grad, DTensor):
            raise ValueError("The gradient of a DTensor parameter must be a DTensor.")
        return shard_of(grad.redistribute(self._mesh, self._placements))


def on_any_rank(verdicts: dict[Any, bool]) -> dict[Any, bool]:
    """For each DTensor, whether any rank of its mesh says so. Other tensors keep their verdicts."""
    agreed = dict(verdicts)
    for mesh in dict.fromkeys(p.device_mesh for p in verdicts if isinstance(p, DTensor)):
        params = [p for p in verdicts if isinstance(p, DTensor) and p.device_mesh == mesh]
        votes = torch.tensor([int(verdicts[p]) for p in params], device=mesh.device_type)
        for ranks in mesh.get_all_groups():
            dist.all_reduce(votes, group=ranks)
        agreed.update(zip(params, votes.bool().tolist(), strict=True))
    return agreed
