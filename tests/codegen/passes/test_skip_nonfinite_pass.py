"""After `skip_nonfinite`, a step on a NaN or an infinity stores just what was there."""

import numpy as np
import pytest
from graphs import STEP, M, Sketch, applied, evaluate, live, memory, stored

from symstep.codegen.ir import ELEMENT, MODEL, WEIGHT, DType, Fold, Op, Ref, Space
from symstep.codegen.passes.skip_nonfinite import skip_nonfinite

NONFINITE = [np.nan, np.inf, -np.inf]


def momentum():
    graph = Sketch()
    w, g, m, t = graph.inputs()
    m = graph.apply(Op.ADD, m, g)
    return graph.flow({WEIGHT: graph.apply(Op.SUB, w, m), M: m, STEP: t})


def test_a_finite_gradient_steps_as_before():
    flow, held = momentum(), memory(3, w=[1, 2], g=[3e38, -3e38], m=[5, 6])
    np.testing.assert_equal(stored(applied(skip_nonfinite, flow), held), stored(flow, held))


@pytest.mark.parametrize("bad", NONFINITE)
def test_one_bad_element_keeps_the_weight_the_state_and_the_count(bad):
    held = memory(3, w=[1, 2], g=[1, bad], m=[5, 6])
    found = stored(applied(skip_nonfinite, momentum()), held)
    np.testing.assert_equal(found, {ref: held[ref] for ref in (WEIGHT, M, STEP)})


def test_another_tensors_gradient_counts_too():
    flow, held = applied(skip_nonfinite, momentum()), memory(w=[1, 2], g=[1, 1], m=[5, 6])
    (largest,) = (node for node in live(flow) if node.op is Op.EXCHANGE)
    assert (largest.domain, largest.attribute.fold) == (MODEL, Fold.MAX)
    np.testing.assert_equal(evaluate(flow.stores[WEIGHT], held, {largest: np.inf}), [1, 2])


def test_encoded_bits_are_put_back_and_a_probe_still_reports():
    graph, probe = Sketch(), Ref(Space.SLOT, "probe")
    _, g, _, t = graph.inputs()
    flow = applied(skip_nonfinite, graph.flow({M: graph.cast(g, DType.I16), probe: t}))
    found = stored(flow, memory(3, g=[np.nan, 1], m=[0x7FC1, -1]))
    np.testing.assert_equal(found, {M: [0x7FC1, -1], probe: 4})
    assert found[M].dtype == np.int16


@pytest.mark.parametrize("last", [4, *NONFINITE])
def test_a_matrix_operation_sees_only_finite_gradients(last):
    graph = Sketch(shape=(2, 2))
    turned = graph.matrix("transpose", (2, 2), DType.F32, graph.as_matrix(graph.inputs()[1]))
    flow = applied(
        skip_nonfinite, graph.flow({WEIGHT: graph.broadcast_to(turned, ELEMENT, DType.F32)})
    )
    (operation,) = (node for node in live(flow) if node.op is Op.MATRIX)
    held = memory(w=np.ones((2, 2)), g=[[1, 2], [3, last]])
    expected = ([[1, 3], [2, 4]],) * 2 if last == 4 else (0, 1)
    np.testing.assert_array_equal(evaluate(operation, held), expected[0])
    np.testing.assert_array_equal(stored(flow, held)[WEIGHT], expected[1])
