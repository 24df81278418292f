"""Lowering turns equations into one graph in plain floats, for each task."""

import numpy as np
import pytest
import sympy
from graphs import STEP, M, live, memory, stored

from symstep import RuleError, matmul, mean, norm, normal, rule, transpose
from symstep.codegen.ir import ACTIVE, WEIGHT, DType, Op, Ref, Space
from symstep.codegen.ir.verify import verify
from symstep.codegen.lower.step import lower
from symstep.codegen.signature import KernelSignature
from symstep.codegen.tasks import Start, Step, View

LR = Ref(Space.HYPERPARAMETER, "lr")
HELD = memory(3, w=[8.0, 4.0], g=[2.0, -6.0], m=[1.0, 2.0]) | {LR: 0.5}
STARTED = Ref(Space.SCALAR, "m_initialized")


def lowered(function, task=None, **signature):
    trace = rule(function).trace((2, 3))
    before = trace.describe()
    flow = lower(trace, KernelSignature(shape=(2, 3), **signature), task or Step())
    assert trace.describe() == before
    verify(flow.stores, flow.contributions, "lowering")
    return flow


def momentum(w, g, s, *, lr=0.1):
    s.m = s.m + g
    s.view(ahead=w - s.m)
    return w - lr * s.m / s.t


def test_a_step_stores_the_weight_the_state_and_the_count():
    found = stored(lowered(momentum), HELD)
    np.testing.assert_equal(found, {WEIGHT: [7.625, 4.5], M: [3, -4], STEP: 4})


def test_a_tensor_without_a_gradient_keeps_its_count():
    assert stored(lowered(momentum), HELD | {ACTIVE: 0})[STEP] == 3


@pytest.mark.parametrize(("weight", "dtype"), [("bfloat16", DType.F32), ("float64", DType.F64)])
def test_elements_are_plain_floats_and_scalar_work_is_float64(weight, dtype):
    nodes = [x for x in live(lowered(momentum, weight=weight)) if x.dtype is not DType.BOOL]
    assert {x.dtype for x in nodes if x.domain.is_array} == {dtype}
    assert [(x.domain.is_array, x.dtype) for x in nodes if x.op is Op.DIV] == [(False, DType.F64)]


def test_composites_stay_whole():
    def noisy(w, g, s):
        return w - sympy.sign(g) * norm(w) + normal()

    assert {"sign", "norm", "normal"} <= {node.name for node in live(lowered(noisy))}


def test_each_state_gets_the_coarsest_domain_that_holds_it():
    def varied(w, g, s, *, lr=0.1):
        s.late = s.late + s.rows  # Its domain is known only once that of `rows` is.
        s.rows = s.rows + mean(g, over=1)
        s.rate = s.rate + lr
        s.size = s.size + norm(g)
        s.shared = s.shared + norm(g, over="model")
        s.gram = s.gram + matmul(g, transpose(g))
        s.wide = s.wide + lr
        return w - s.late * s.rate * s.size * s.shared * s.wide * matmul(s.gram, g)

    state = lowered(varied, wide_state=frozenset({"wide"})).state
    assert {spec.key: str(spec.domain) for spec in state} == {
        **dict.fromkeys(("step", "rate", "size"), "tensor"),
        **dict.fromkeys(("late", "rows"), "axis[0]"),
        **{"shared": "model", "gram": "matrix[2, 2]", "wide": "element"},
    }


@pytest.mark.parametrize(("step", "expected"), [(0, [8, 4]), (3, [7, 2])])
def test_a_view_reads_stored_state_and_writes_only_the_weight(step, expected):
    found = stored(lowered(momentum, View("ahead")), HELD | {STEP: step})
    np.testing.assert_equal(found, {WEIGHT: expected})


@pytest.mark.parametrize(("has_started", "m"), [(0, [16, 8]), (1, [1, 2])])
def test_a_computed_start_is_used_once(has_started, m):
    def started(w, g, s):
        s.init(m=2 * w)
        s.m = s.m + g
        return w - s.m

    held = HELD | {STARTED: has_started}
    np.testing.assert_equal(stored(lowered(started, Start()), held), {M: m, STARTED: 1})
    np.testing.assert_equal(stored(lowered(started), held)[M], np.add(m, [2, -6]))


def test_a_shape_that_does_not_fit_names_its_equation():
    def misfit(w, g, s):
        s.m = s.m + matmul(g, transpose(g)) * g
        return w - s.m

    with pytest.raises(RuleError, match=r"equation for `m`.*do not broadcast"):
        lowered(misfit)
