"""Programs run their kernels in order, and meet at each exchange."""

import pytest

from symstep import RuleError
from symstep.codegen.ir import TENSOR, Fold, Ref, Space
from symstep.codegen.program import Exchange, Program, Stage, Transfer
from symstep.runtime.launch.order import Launch, ModelFold, ShardFold, order_of

KERNEL = Stage(TENSOR, {}, (), {}, {}, None)
A, B = Transfer("a", Fold.SUM, Ref(Space.SLOT, "a")), Transfer("b", Fold.MAX, Ref(Space.SLOT, "b"))
SHARDS = Transfer("", Fold.SUM, Ref(Space.SLOT, "shards"), axes=(0,))


def order(*outlines):
    """Each outline has a program's kernels, and a tuple of transfers for each exchange."""
    stages = [tuple(x if x is KERNEL else Exchange(x) for x in outline) for outline in outlines]
    return list(order_of([Program("rule", (), each, (), {}, (), ()) for each in stages]))


def fold(transfer, *programs):
    slots = [(number, transfer.ref) for number in programs]
    return ModelFold(transfer.fold, slots, slots)


def test_without_exchanges_programs_run_in_turn():
    assert order([KERNEL, KERNEL], [], [KERNEL]) == [Launch(0, 0), Launch(0, 1), Launch(2, 0)]


def test_a_model_reduction_waits_for_every_share_and_holds_up_no_other_program():
    assert order([KERNEL, (A,), KERNEL], [KERNEL], [KERNEL, KERNEL, (A,), KERNEL]) == [
        *(Launch(0, 0), Launch(1, 0), Launch(2, 0), Launch(2, 1)),
        *(fold(A, 0, 2), Launch(0, 1), Launch(2, 2)),
    ]


def test_one_exchange_may_meet_two():
    found = order([(A, B), KERNEL], [(A,), KERNEL, (B,), KERNEL])
    assert found == [fold(A, 0, 1), Launch(1, 0), fold(B, 0, 1), Launch(0, 0), Launch(1, 1)]


def test_a_program_that_needs_a_reduction_twice_gives_one_share():
    again = A._replace(ref=Ref(Space.SLOT, "again"))
    (found,) = order([(A, again)], [(A,)])
    assert [number for number, _ in found.sources] == [0, 1]
    assert found.targets == [(0, A.ref), (0, again.ref), (1, A.ref)]


def test_shards_of_all_programs_are_folded_at_once():
    assert order([KERNEL, (SHARDS,), KERNEL], [(SHARDS,), KERNEL]) == [
        *(Launch(0, 0), ShardFold([(0, SHARDS), (1, SHARDS)]), Launch(0, 1), Launch(1, 0))
    ]


def test_an_exchange_over_both_shards_and_the_model_waits_for_both():
    assert order([(SHARDS, A), KERNEL], [(SHARDS,), KERNEL, (A,)]) == [
        *(ShardFold([(0, SHARDS), (1, SHARDS)]), Launch(1, 0), fold(A, 0, 1), Launch(0, 0))
    ]


def test_a_model_reduction_beside_shards_costs_no_further_collective():
    both = ShardFold([(0, SHARDS), (1, SHARDS)])
    assert order([(SHARDS, A), (SHARDS,)], [(SHARDS,), (SHARDS,)]) == [both, fold(A, 0), both]


def test_opposite_orders_are_refused():
    with pytest.raises(RuleError, match="opposite orders"):
        order([(A,), KERNEL, (B,)], [(B,), KERNEL, (A,)])
