"""`decompose` leaves only primitives, which compute what the composite means."""

import numpy as np
import pytest
import sympy
from graphs import M, Sketch, applied, evaluate, live, memory, stored

from symstep.codegen.composites.functions import COMPOSITES, PRIMITIVES
from symstep.codegen.composites.statistics import statistic
from symstep.codegen.ir import ELEMENT, TENSOR, WEIGHT, Draw, DType, Op
from symstep.codegen.passes.decompose import decompose

X = np.array([[-2.5, -0.75, 0.25], [0.5, 1.5, 4.0]])


def decomposed(flow):
    new = applied(decompose, flow)
    assert not {Op.STATISTIC, Op.DRAW} & {node.op for node in live(new)}
    assert {node.name for node in live(new) if node.op is Op.CALL} <= PRIMITIVES.keys()
    return new


@pytest.mark.parametrize("name", COMPOSITES)
def test_a_function_has_sympys_values(name):
    graph, more = Sketch(DType.F64), {"Mod": [-2.0], "Heaviside": [0.5]}.get(name, [])
    w, *_ = graph.inputs()
    flow = decomposed(graph.flow({WEIGHT: graph.call(name, w, *more)}))
    points = [*X.flat, *[0.0] * (name in ("sign", "Heaviside", "Mod", "sinc", "frac"))]
    exact = [complex(getattr(sympy, name)(x, *more)) for x in points]
    expected = [np.nan if z.imag else z.real for z in exact]
    np.testing.assert_allclose(stored(flow, memory(w=points))[WEIGHT], expected, rtol=1e-14)


@pytest.mark.parametrize("axes", [None, (0,), (1,)])
@pytest.mark.parametrize(
    ("name", "reference"),
    [
        ("total", np.sum),
        ("total_square", lambda x, axis: np.sum(x**2, axis)),
        ("mean", np.mean),
        ("norm", lambda x, axis: np.linalg.norm(x, axis=axis)),
        ("rms", lambda x, axis: np.sqrt(np.mean(x**2, axis))),
        ("amax", np.max),
    ],
)
def test_a_statistic_has_numpys_value(name, reference, axes):
    graph = Sketch(DType.F64, shape=X.shape)
    whole = statistic(graph, name, graph.inputs()[0], axes)
    assert whole.op is Op.STATISTIC
    (share,) = decomposed(graph.flow({}, whole)).contributions
    np.testing.assert_allclose(evaluate(share, memory(w=X)).squeeze(), reference(X, axes), 1e-14)


@pytest.mark.parametrize("size", [1e-30, 1e30])
def test_a_norm_is_in_range_where_float32_squares_are_not(size):
    graph = Sketch()
    flow = decomposed(graph.flow({}, statistic(graph, "norm", graph.inputs()[0], None)))
    found = evaluate(flow.contributions[0], memory(w=[3 * size, 4 * size]))
    np.testing.assert_allclose(found, 5 * size, rtol=2**-23)


@pytest.mark.parametrize(("name", "mean", "std"), [("uniform", 0.5, 12**-0.5), ("normal", 0, 1)])
def test_noise_has_its_moments_and_differs_by_stream_and_step(name, mean, std):
    graph, count = Sketch(), 10_000
    *_, t = graph.inputs()
    draws = {
        ref: graph.node(Op.DRAW, DType.F32, ELEMENT, t, attribute=Draw(name, stream))
        for ref, stream in ((WEIGHT, "a"), (M, "b"))
    }
    flow, four_errors = decomposed(graph.flow(draws)), 4 / count**0.5
    found = [x for step in (0, 1) for x in stored(flow, memory(step, w=np.ones(count))).values()]
    np.testing.assert_allclose(np.mean(found, 1), mean, atol=four_errors * std)
    np.testing.assert_allclose(np.std(found, 1), std, rtol=four_errors)
    np.testing.assert_allclose(np.corrcoef(found), np.eye(4), atol=four_errors)


def test_work_on_a_scalar_operand_alone_is_done_once_for_a_tensor():
    graph = Sketch()
    w, _, _, t = graph.inputs()
    flow = decomposed(graph.flow({WEIGHT: graph.call("Mod", w, t)}))
    comparisons = [node.domain for node in live(flow) if node.op is Op.LT]
    assert sorted(comparisons) == [TENSOR, TENSOR, ELEMENT]  # The first two find the sign of t.


def test_what_is_kept_stays_whole_and_names_survive():
    graph = Sketch()
    value = graph.named("direction", graph.call("sinc", graph.call("sign", graph.inputs()[1])))
    flow = applied(decompose, graph.flow({WEIGHT: value}), kept=["sign"])
    assert {node.name for node in live(flow) if node.op is Op.CALL} == {"sign", "sin"}
    assert flow.graph.names[flow.stores[WEIGHT]] == "direction"
