"""Finish reductions across tensors: over the model, and over shards by collectives."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from symstep.codegen.ir import Fold, Space
from symstep.codegen.program import Transfer
from symstep.runtime.internals import copy_all

from .batch import KernelBatch


def combine(fold: Fold, sources: Sequence[Tensor], targets: Sequence[Tensor]) -> None:
    """Fold the slots of every tensor of the model, and hand each the result."""
    values = sources[0]
    if len(sources) > 1:
        values = torch.cat([source.to(values.device) for source in sources])
    result = values.sum() if fold is Fold.SUM else values.amax()
    for target in targets:
        target.copy_(result)


class Collective:
    """One call on a process group, whose ranks all hold shares of the same sizes and order."""

    def __init__(self, process_group: Any) -> None:
        self._ranks = process_group
        self._shares: dict[Fold, list[Tensor]] = {fold: [] for fold in Fold}
        self._absent: list[tuple[Tensor, float]] = []
        """The shares of empty shards, which no kernel writes."""

    @classmethod
    def all_for(cls, shares: Sequence[tuple[KernelBatch, Transfer]]) -> list["Collective"]:
        found: dict[str, Collective] = {}
        for batch, transfer in shares:
            adapters: list[Any] = [bound.adapter for bound in batch.bound_params]
            if transfer.ref.space is Space.SLOT:
                tensors, absent = [batch.column(transfer.ref)], []
            else:
                tensors = [batch.workspace.of(transfer.ref, row) for row in range(len(adapters))]
                absent = [x for x, a in zip(tensors, adapters, strict=True) if not a.local.numel()]
            for ranks in adapters[0].process_groups(transfer.axes):
                found.setdefault(ranks.group_name, cls(ranks))._shares[transfer.fold] += tensors
            # The earliest collective of all, so that no result is overwritten.
            next(iter(found.values()))._absent += [(x, transfer.fold.identity) for x in absent]
        return list(found.values())

    def __call__(self) -> None:
        for tensor, identity in self._absent:
            tensor.fill_(identity)
        sums, tensors = self._shares[Fold.SUM], self._shares[Fold.SUM] + self._shares[Fold.MAX]
        values = torch.cat([tensor.reshape(-1) for tensor in tensors])
        if len(sums) == len(tensors):
            dist.all_reduce(values, group=self._ranks)
        else:  # A reduction by MAX could drop a NaN, and would be a second collective.
            everyones = values.new_empty(self._ranks.size(), len(values))
            dist.all_gather(list(everyones), values, group=self._ranks)
            summed = sum(tensor.numel() for tensor in sums)
            values = torch.cat([everyones[:, :summed].sum(0), everyones[:, summed:].amax(0)])
        results = values.split([tensor.numel() for tensor in tensors])
        copy_all(tensors, [r.view(t.shape) for r, t in zip(results, tensors, strict=True)])


def gathered(
    shards: Sequence[Tensor], axes: Sequence[tuple[int, ...]], adapter: Any
) -> list[Tensor]:
    """Stacks of whole arrays from stacks of this rank's shards, however uneven those are."""
    shapes = [
        torch.Size(
            [len(x), *(adapter.shape[a] if a in cut else n for a, n in enumerate(x.shape[1:]))]
        )
        for x, cut in zip(shards, axes, strict=True)
    ]
    sizes = [shape.numel() for shape in shapes]
    memory = shards[0].new_zeros(sum(sizes))
    wholes = [part.view(shape) for part, shape in zip(memory.split(sizes), shapes, strict=True)]
    for whole, shard, cut in zip(wholes, shards, axes, strict=True):
        # Along an axis that it is not cut on, an array is repeated, and counts only once.
        others = adapter.process_groups(tuple(set(adapter.sharded) - set(cut)))
        if not any(ranks.rank() for ranks in others):
            whole[(slice(None), *adapter.window(cut))] = shard
    for ranks in adapter.process_groups(adapter.sharded):
        dist.all_reduce(memory, group=ranks)
    return wholes
