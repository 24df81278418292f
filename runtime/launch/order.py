"""Order the stages of several programs so that they meet at each exchange."""

from collections import Counter, deque
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from symstep.codegen.ir import Fold, Ref
from symstep.codegen.program import Exchange, Program, Stage, Transfer
from symstep.rules.language import RuleError

Posted = dict[str, dict[tuple[int, Transfer], None]]
"""For each model reduction that is still open, the programs that have handed in their shares."""


class Launch(NamedTuple):
    """Run one kernel of one program."""

    program: int
    kernel: int


class ShardFold(NamedTuple):
    """Finish these programs' reductions over shards, all at once."""

    shares: list[tuple[int, Transfer]]


class ModelFold(NamedTuple):
    """Finish one model reduction: fold a slot of each program, and hand each the result."""

    fold: Fold
    sources: list[tuple[int, Ref]]
    targets: list[tuple[int, Ref]]


def order_of(programs: Sequence[Program]) -> Iterator[Launch | ShardFold | ModelFold]:
    """The work of one step. Each program runs on until it needs a value from the others."""
    expected = Counter(t.key for program in programs for t in program.model_transfers)
    posted: Posted = {key: {} for key in expected}
    queues = [deque(program.stages) for program in programs]
    launched = [0] * len(programs)
    while any(queues):
        before = sum(map(len, queues)) + len(posted)
        shares: list[tuple[int, Transfer]] = []
        for number, queue in enumerate(queues):
            while queue:
                if isinstance(stage := queue[0], Stage):
                    yield Launch(number, launched[number])
                    launched[number] += 1
                elif over_shards := [t for t in stage.transfers if t.axes]:
                    shares += [(number, transfer) for transfer in over_shards]
                    queue[0] = rest = Exchange(tuple(t for t in stage.transfers if not t.axes))
                    _waits(rest, number, posted)
                    break
                elif _waits(stage, number, posted):
                    break
                queue.popleft()
        if shares:
            yield ShardFold(shares)
        for key in [key for key, parts in posted.items() if len(parts) == expected[key]]:
            parts = list(posted.pop(key))
            targets = [(number, transfer.ref) for number, transfer in parts]
            yield ModelFold(parts[0][1].fold, list(dict(targets).items()), targets)
        if not shares and before == sum(map(len, queues)) + len(posted):
            raise RuleError(
                "the parameter groups need their model reductions in opposite orders. Compute "
                "them in one order in every branch."
            )


def _waits(stage: Exchange, number: int, posted: Posted) -> bool:
    """Post a program's share of each open reduction, and say whether there was one."""
    unfinished = [transfer for transfer in stage.transfers if transfer.key in posted]
    for transfer in unfinished:
        posted[transfer.key][number, transfer] = None
    return bool(unfinished)
