"""Order the launches of several batches so that they meet at each exchange."""

from collections import Counter, deque
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from symstep.codegen.ir import Fold
from symstep.codegen.program import Exchange, Stage, Transfer
from symstep.rules.language import RuleError

from .batch import KernelBatch
from .collectives import Collective


@dataclass(frozen=True, eq=False)
class Combine:
    """Finish one model reduction: fold a slot of every tensor, and hand each the result."""

    fold: Fold
    sources: list[Tensor]
    targets: list[Tensor]

    def __call__(self) -> None:
        device = self.sources[0].device
        values = self.sources[0]
        if len(self.sources) > 1:
            values = torch.cat([source.to(device) for source in self.sources])
        result = values.sum() if self.fold is Fold.SUM else values.amax()
        for target in self.targets:
            target.copy_(result)


def interleave(batches: Sequence[KernelBatch]) -> list[tuple[int, int] | Combine | Collective]:
    """The work of one step: pairs of a batch and one of its kernels, and combines."""
    expected = Counter(t.key for batch in batches for t in batch.program.model_transfers)
    posted: dict[str, dict[tuple[int, Transfer], None]] = {key: {} for key in expected}
    queues = [deque(batch.program.stages) for batch in batches]
    launched = [0] * len(batches)
    work: list[tuple[int, int] | Combine | Collective] = []
    while any(queues):
        before = sum(map(len, queues)) + len(posted)
        shares: list[tuple[KernelBatch, Transfer]] = []
        for number, queue in enumerate(queues):
            while queue:
                if isinstance(stage := queue[0], Stage):
                    work.append((number, launched[number]))
                    launched[number] += 1
                elif over_shards := [t for t in stage.transfers if t.axes]:
                    shares += [(batches[number], transfer) for transfer in over_shards]
                    queue[0] = rest = Exchange(tuple(t for t in stage.transfers if not t.axes))
                    _waits(rest, number, posted)
                    break
                elif _waits(stage, number, posted):
                    break
                queue.popleft()
        work += Collective.all_for(shares)
        for key in [key for key, parts in posted.items() if len(parts) == expected[key]]:
            parts = list(posted.pop(key))
            sources = {number: batches[number].column(t.ref) for number, t in parts}
            targets = [batches[number].column(t.ref) for number, t in parts]
            work.append(Combine(parts[0][1].fold, list(sources.values()), targets))
        if not shares and before == sum(map(len, queues)) + len(posted):
            raise RuleError(
                "the parameter groups need their model reductions in opposite orders. Compute "
                "them in one order in every branch."
            )
    return work


def _waits(
    stage: Exchange, number: int, posted: dict[str, dict[tuple[int, Transfer], None]]
) -> bool:
    """Post a batch's share of each open reduction, and say whether there was one."""
    unfinished = [transfer for transfer in stage.transfers if transfer.key in posted]
    for transfer in unfinished:
        posted[transfer.key][number, transfer] = None
    return bool(unfinished)
