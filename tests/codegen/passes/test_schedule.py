"""`schedule` cuts a graph into few stages, which together store what the graph does."""

from dataclasses import replace

import numpy as np
import pytest
from graphs import STEP, M, Sketch, contents, evaluate, memory, stored

from symstep import RuleError
from symstep.codegen.composites.statistics import expand, over_model
from symstep.codegen.ir import ELEMENT, GRADIENT, WEIGHT, DType, Fold, Op, Space, Statistic
from symstep.codegen.passes.schedule import MOST_PASSES, schedule
from symstep.codegen.program import Exchange, Stage
from symstep.codegen.signature import KernelSignature

SIGNATURE = KernelSignature(shape=(4, 4), order=(0, 1))
HELD = memory(2, **dict(zip("wgm", np.random.default_rng(0).random((3, 4, 4)), strict=True)))


@pytest.fixture
def graph():
    return Sketch(DType.F64, shape=(4, 4))


def total(graph, x, axes=None):
    return expand(graph, Statistic("total", axes), x)


def scheduled(flow):
    """The stages. Run in place, each seeing only its reads, they must equal the uncut graph."""
    before, held = contents(flow), dict(HELD)
    stages, _ = schedule(flow, SIGNATURE)
    assert contents(flow) == before
    for stage in (stage for stage in stages if isinstance(stage, Stage)):
        values = {node: held[ref] for node, ref in stage.reads.items()}
        for node in stage.body:
            assert set(node.args) <= values.keys()
            assert node.op not in (Op.REDUCE, Op.EXCHANGE, Op.HANDOFF, Op.BROADCAST)
            values[node] = evaluate(node, {}, values)
        for ref, node in stage.writes.items():
            axes = tuple(a for a in (0, 1) if a not in ref.domain.extent)
            x = values[node]
            held[ref] = x.sum(axes, keepdims=ref.domain.is_array) if ref.fold else x
    np.testing.assert_equal({ref: held[ref] for ref in flow.stores}, stored(flow, HELD))
    return stages


def outline(stages):
    return " ".join("exchange" if isinstance(s, Exchange) else s.scope.name.lower() for s in stages)


def writer(stages, ref):
    (position,) = (n for n, stage in enumerate(stages) if ref in getattr(stage, "writes", ()))
    return position


def test_scalar_work_reaches_the_elements_through_a_slot(graph):
    w, g, _, t = graph.inputs()
    root = graph.call("sqrt", t)
    new = graph.apply(Op.SUB, w, graph.apply(Op.DIV, g, root))
    scalars, elements = stages = scheduled(graph.flow({WEIGHT: new, STEP: t}))
    assert outline(stages) == "tensor element"
    (slot,) = set(elements.reads.values()) - {WEIGHT, GRADIENT}
    assert (slot.space, scalars.writes[slot]) == (Space.SLOT, root)


def test_independent_reductions_share_a_pass_and_the_count_is_stored_last(graph):
    w, g, _, t = graph.inputs()
    ratio = graph.apply(Op.DIV, total(graph, graph.apply(Op.MUL, w, t)), total(graph, g))
    new = graph.apply(Op.MUL, g, graph.apply(Op.DIV, ratio, t))
    stages = scheduled(graph.flow({WEIGHT: new, STEP: t}))
    assert outline(stages) == "tensor element tensor element"
    assert [ref.space for ref in stages[1].writes] == [Space.PARTIAL] * 2
    assert writer(stages, STEP) == 2


@pytest.mark.parametrize(("needs_old", "position"), [(False, 0), (True, 2)])
def test_state_is_stored_early_unless_its_old_value_is_needed_later(graph, needs_old, position):
    _, g, old, _ = graph.inputs()
    m = graph.apply(Op.ADD, old, g)
    new = graph.apply(Op.DIV, old if needs_old else m, total(graph, m))
    stages = scheduled(graph.flow({WEIGHT: new, M: m}))
    assert writer(stages, M) == position
    assert (GRADIENT in stages[2].reads.values()) == needs_old


def test_a_model_reduction_is_an_exchange(graph):
    _, g, _, _ = graph.inputs()
    whole = over_model(graph, Fold.SUM, total(graph, g), "sum of g")
    stages = scheduled(graph.flow({WEIGHT: graph.apply(Op.DIV, g, whole)}))
    assert outline(stages) == "element tensor exchange tensor element"
    (transfer,) = stages[2].transfers
    assert (transfer.key, transfer.fold, writer(stages, transfer.ref)) == ("sum of g", Fold.SUM, 1)


def test_axis_and_matrix_work_get_stages_that_share_a_last_pass(graph):
    _, g, _, _ = graph.inputs()
    rows = graph.call("sqrt", total(graph, g, (1,)))
    turned = graph.matrix("transpose", (4, 4), DType.F64, graph.as_matrix(g))
    stages = scheduled(graph.flow({WEIGHT: graph.apply(Op.DIV, turned, rows)}))
    assert outline(stages) == "element axis matrix element"
    assert [stage.tiling is None for stage in stages] == [False, False, True, False]


def test_a_pass_over_the_elements_waits_for_axis_work_that_lets_it_do_more(graph):
    _, g, _, _ = graph.inputs()
    divisors = total(graph, g), graph.call("sqrt", total(graph, g, (1,)))
    sums = (total(graph, graph.apply(Op.DIV, g, x)) for x in divisors)
    stages = scheduled(graph.flow({WEIGHT: graph.apply(Op.MUL, g, graph.apply(Op.ADD, *sums))}))
    assert outline(stages).count("element") == 3


def test_a_predicate_is_read_by_the_stage_that_it_governs(graph):
    _, g, m, t = graph.inputs()
    is_due = graph.apply(Op.EQ, t, 3.0)
    flow = graph.flow({M: graph.where(is_due, g, m)})
    scalars, elements = scheduled(replace(flow, predicates={M: is_due, g: is_due}))
    assert elements.predicates.keys() == {M, g}
    flag = scalars.writes[elements.reads[elements.predicates[M]]]
    assert [evaluate(flag, memory(t - 1)) for t in (2, 3, 4)] == [0, 1, 0]


def test_each_dependent_reduction_costs_a_pass_up_to_the_limit(graph):
    chain = [graph.inputs()[1]]
    for _ in range(MOST_PASSES):
        chain.append(graph.apply(Op.DIV, chain[-1], total(graph, chain[-1])))
    stages, _ = schedule(graph.flow({WEIGHT: chain[-2]}), SIGNATURE)
    assert sum(stage.domain == ELEMENT for stage in stages) == MOST_PASSES
    with pytest.raises(RuleError, match=f"more than {MOST_PASSES} passes"):
        schedule(graph.flow({WEIGHT: chain[-1]}), SIGNATURE)
