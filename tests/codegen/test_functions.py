"""Every function of the language, on every back end, against SymPy at high precision."""

import math

import pytest
import sympy
import torch
from support import assert_same
from sympy import Abs, Eq, Max, Min, Ne, Piecewise, Rational, floor, sqrt

import symstep
from symstep import where
from symstep.rules.language.nodes import FUNCTIONS

BINARY = {"Mod", "Min", "Max", "atan2", "hypot"}
POSITIVE = {"log", "log2", "log10", "asech"}
BEYOND_ONE = {"acosh", "asec", "acsc", "acoth"}
XS = [-0.875, -0.5, -0.125, 0.0625, 0.375, 0.75]
YS = [0.375, -0.75, 0.625, -0.25, -0.5, 0.3125]


def applied(function):
    name = function.__name__
    if name in BINARY:
        return function
    if name in BEYOND_ONE:
        return lambda x, y: function(x + 2)
    return lambda x, y: function(Abs(x) if name in POSITIVE else x)


CASES = {function.__name__: applied(function) for function in FUNCTIONS} | {
    "powers": lambda x, y: x**3 / y**2 + x**-5 + Abs(x) ** 0.75 + Abs(y) ** Rational(-3, 2),
    "pow": lambda x, y: Abs(x) ** y + 2**x + x**11 + sympy.cbrt(Abs(y)) + sympy.E**x * sympy.pi,
    "roots_of_unknown_sign": lambda x, y: Abs(sympy.exp(sqrt(x + 1))) + Abs(sympy.log(y + 1)),
    "logic": lambda x, y: where(((x > 0) | ~(y >= 0)) ^ (x <= y) & Ne(x, 0.75), x, y),
    "nested": lambda x, y: where(
        where(x > 0, y, -y) > 0, 1, Piecewise((2, Eq(x, -0.5)), (3, True))
    ),
    "staircase": lambda x, y: floor(x * 16 / 3) + (x * 16) % 5 + (y * 16) // 7,
}


def evaluate(cases, xs, ys, backend, dtype=torch.float32, per_tensor=False):
    """Keep each case as state, so that one kernel computes them all."""

    def probe(w, g, s):
        x, y = (symstep.amax(w), symstep.amax(g)) if per_tensor else (w, g)
        for name, case in cases.items():
            s.init(**{name: 0})
            setattr(s, name, case(x, y))
        return w

    weights, grads = torch.tensor(xs, dtype=dtype), torch.tensor(ys, dtype=dtype)
    params = [w.clone() for w in (weights.split(1) if per_tensor else [weights])]
    for p, grad in zip(params, grads.split(1) if per_tensor else [grads], strict=True):
        p.grad = grad
    optimizer = symstep.Optimizer(params, symstep.rule(probe), backend=backend)
    optimizer.step()
    return {name: torch.hstack([optimizer.state[p][name] for p in params]) for name in cases}


@pytest.mark.parametrize(
    ("dtype", "per_tensor", "tolerance"),
    # CUDA's library promises 4 ulps for its worst function, and a few cases chain several.
    [(torch.float32, False, 1e-6), (torch.float64, False, 1e-14), (torch.float32, True, 1e-14)],
    ids=["float32", "float64", "scalar"],
)
def test_each_function_agrees_with_sympy(dtype, per_tensor, tolerance, backend):
    results = evaluate(CASES, XS, YS, backend, dtype, per_tensor)
    for name, case in CASES.items():
        exact = [sympy.S(case(Rational(x), Rational(y))) for x, y in zip(XS, YS, strict=True)]
        if name == "nested":
            exact = [case(sympy.Float(x), sympy.Float(y)) for x, y in zip(XS, YS, strict=True)]
        assert all(x.evalf().is_real for x in exact), f"Give {name} operands in its domain."
        expected = [float(value.evalf(30)) for value in exact]
        assert results[name].tolist() == pytest.approx(expected, rel=tolerance, abs=0), name


@pytest.mark.parametrize("per_tensor", [False, True])
def test_nan_is_never_dropped(per_tensor, backend):
    cases = {"a": Max, "b": Min, "c": lambda x, y: sympy.sign(x + y)}
    results = evaluate(cases, [math.nan, 1.0], [1.0, math.nan], backend, per_tensor=per_tensor)
    assert all(result.isnan().all() for result in results.values())


def test_values_at_zero(backend):
    cases = {f.__name__: applied(f) for f in (sympy.sign, sympy.sinc, sympy.Heaviside, sympy.Mod)}
    cases |= {"select": lambda x, y: where(Ne(x, 0), y / x, 7), "pow": lambda x, y: x**x}
    results = evaluate(cases, [0.0], [-2.0], backend)
    assert [result.item() for result in results.values()] == [0, 1, 0.5, 0, 7, 1]


def test_infinite_constants_and_conditions_as_numbers(backend):
    def bounds(w, g, s):
        s.init(low=sympy.oo, high=-sympy.oo)
        s.low, s.high = Min(s.low, g), Max(s.high, g)
        s.rising = g > 0
        return where(s.rising, s.rising * 2, where(w > 0, -sympy.oo, 1e60))

    p = torch.tensor([1.0, 1.0, -1.0])
    p.grad = torch.tensor([3.0, -4.0, -5.0])
    optimizer = symstep.Optimizer([p], symstep.rule(bounds), backend=backend)
    optimizer.step()
    assert p.tolist() == [2, -math.inf, math.inf]
    assert_same([optimizer.state[p]["low"], optimizer.state[p]["high"]], [p.grad, p.grad])


def test_order_of_evaluation_stays_in_range(backend):
    def extremes(w, g, s, *, tiny=1e-30):
        s.init(scaled=0, ratio=0, relative=0)
        s.scaled = tiny * g**2
        s.ratio = (g / w) ** 2
        s.relative = (g / symstep.norm(g)) ** 2
        return w

    p = torch.tensor([2.0**101])
    p.grad = torch.tensor([2.0**100])
    optimizer = symstep.Optimizer([p], symstep.rule(extremes), backend=backend, tiny=2.0**-100)
    optimizer.step()
    state = optimizer.state[p]
    assert [state[key].item() for key in ("scaled", "ratio", "relative")] == [2.0**100, 0.25, 1]


def test_whole_quotients_are_not_floored_short(backend):
    def count(w, g, s, *, period=49):
        return floor(g / period) + 100 * floor(49 * s.t / period) + 1000 * floor(g / 41)

    p = torch.zeros(2)
    p.grad = torch.tensor([49.0, 41.0])
    symstep.Optimizer([p], symstep.rule(count), backend=backend).step()
    assert p.tolist() == [1101, 1100]


def test_named_equations_are_not_reassociated(backend):
    def kahan(w, g, s):
        s.y = g - s.lost
        s.sum = w + s.y
        s.gained = s.sum - w
        s.lost = s.gained - s.y
        return s.sum

    p = torch.ones(1)
    optimizer = symstep.Optimizer([p], symstep.rule(kahan), backend=backend)
    p.grad = torch.full((1,), 2.0**-27)
    for _ in range(32):
        optimizer.step()
    assert p.item() == 1 + 2.0**-22


def test_scalars_are_computed_in_float64(backend):
    def complement(w, g, s, *, beta=0.9999):
        return (1 - beta) * g

    p = torch.zeros(1)
    p.grad = torch.ones(1)
    symstep.Optimizer([p], symstep.rule(complement), backend=backend).step()
    assert p.item() == torch.tensor(1 - 0.9999).item()


def test_conditions_on_the_step_combine_with_conditions_on_elements(backend):
    def mixed(w, g, s):
        late, positive = s.t > 1, g > 0
        parts = late & positive, late | positive, late ^ positive
        return 1000 * w + sum(symstep.where(part, 10**n, 0) for n, part in enumerate(parts))

    p = torch.zeros(2)
    p.grad = torch.tensor([-1.0, 1.0])
    optimizer = symstep.Optimizer([p], symstep.rule(mixed), backend=backend)
    optimizer.step()
    optimizer.step()
    assert p.tolist() == [110, 110_011]
