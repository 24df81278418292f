"""`predicate_branches` says on just which steps a load, a store or a matrix is needed."""

import pytest
from graphs import STEP, M, Sketch, applied, evaluate, memory

from symstep.codegen.composites.statistics import expand
from symstep.codegen.ir import ELEMENT, WEIGHT, DType, Op, Statistic
from symstep.codegen.passes.branches import predicate_branches


@pytest.fixture
def graph():
    return Sketch(shape=(2, 2))


def steps_needed(flow):
    """For each predicate, the steps up to the sixth on which it holds."""
    new = applied(predicate_branches, flow)
    assert new.stores == flow.stores
    return {
        key: [t for t in range(1, 7) if evaluate(condition, memory(t - 1))]
        for key, condition in new.predicates.items()
    }


def test_each_arms_loads_are_predicated_and_its_arithmetic_is_not(graph):
    w, g, m, t = graph.inputs()
    arms = graph.apply(Op.SUB, w, g), graph.apply(Op.SUB, w, m)
    flow = graph.flow({WEIGHT: graph.where(graph.apply(Op.LT, t, 3.0), *arms), STEP: t})
    assert steps_needed(flow) == {g: [1, 2], m: [3, 4, 5, 6]}


def test_a_store_that_puts_back_what_was_there_is_skipped(graph):
    _, g, m, t = graph.inputs()
    needed = steps_needed(graph.flow({M: graph.where(graph.apply(Op.EQ, t, 4.0), g, m)}))
    assert needed == {M: [4], g: [4], m: []}


def test_nested_and_separate_conditions_combine(graph):
    w, g, m, t = graph.inputs()
    is_early, is_odd = graph.apply(Op.LT, t, 4.0), graph.truth(graph.call("fmod", t, 2.0))
    stores = {
        WEIGHT: graph.where(is_early, graph.where(is_odd, g, w), w),
        M: graph.where(graph.apply(Op.EQ, t, 6.0), g, m),
    }
    assert steps_needed(graph.flow(stores)) == {WEIGHT: [1, 3], M: [6], g: [1, 3, 6], w: [], m: []}


def test_a_matrix_operation_and_its_handoffs_are_skipped(graph):
    _, g, _, t = graph.inputs()
    sent = graph.as_matrix(g)
    turned = graph.matrix("transpose", (2, 2), DType.F32, sent)
    back = graph.broadcast_to(turned, ELEMENT, DType.F32)
    flow = graph.flow({WEIGHT: graph.where(graph.apply(Op.EQ, t, 2.0), back, g)})
    assert steps_needed(flow) == {sent: [2], turned: [2], back: [2]}


def test_what_a_reduction_reads_is_needed_even_if_its_arm_is_not_taken(graph):
    _, g, m, t = graph.inputs()
    total = expand(graph, Statistic("total", None), g)
    flow = graph.flow({WEIGHT: graph.where(graph.apply(Op.LT, t, 2.0), total, m)})
    assert steps_needed(flow) == {m: [2, 3, 4, 5, 6]}


@pytest.mark.parametrize("is_reduced", [False, True])
def test_a_condition_on_the_elements_predicates_nothing(graph, is_reduced):
    w, g, m, _ = graph.inputs()
    x = expand(graph, Statistic("total", None), w) if is_reduced else w
    assert steps_needed(graph.flow({M: graph.where(graph.apply(Op.LT, x, 0.0), g, m)})) == {}


def test_with_too_many_conditions_nothing_needed_is_skipped(graph):
    _, g, m, t = graph.inputs()
    value = m
    for step in (*range(10, 40), 5):
        value = graph.where(graph.apply(Op.EQ, t, float(step)), g, value)
    needed = steps_needed(graph.flow({M: value}))
    assert 5 in needed.get(M, [5])
    assert 5 in needed.get(g, [5])
