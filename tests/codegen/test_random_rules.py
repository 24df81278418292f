"""Random rules give SymPy's own result on every back end."""

import pytest
import sympy
import torch
from sympy import Abs, Max, Min, Rational, sqrt

import symstep

hypothesis = pytest.importorskip("hypothesis")
st = hypothesis.strategies

# Each is total and continuous, so that rounding cannot send two evaluations different ways.
UNARY = [
    lambda x: -x,
    lambda x: x**2,
    lambda x: x / 3,
    lambda x: 1 - x,
    lambda x: sqrt(x**2 + 1),
    lambda x: sympy.log(Abs(x) + 2),
    sympy.tanh,
    sympy.sin,
    sympy.erf,
]
BINARY = [
    lambda x, y: x + y,
    lambda x, y: x - y,
    lambda x, y: x * y,
    lambda x, y: x / (1 + y**2),
    lambda x, y: (x / (2 + Abs(y))) ** 2,
    lambda x, y: symstep.where(x > y, x - y, (y - x) / 2),
    Max,
    Min,
]
REDUCTIONS = {
    symstep.total: sum,
    symstep.mean: lambda xs: sum(xs) / len(xs),
    symstep.norm: lambda xs: sqrt(sum(x**2 for x in xs)),
    symstep.rms: lambda xs: sqrt(sum(x**2 for x in xs) / len(xs)),
    symstep.amax: max,
    symstep.amin: min,
}
SIZES = (3, 2)

picks = st.integers(0, 99)
operations = st.one_of(
    st.tuples(st.just("map"), st.sampled_from(UNARY), picks),
    st.tuples(st.just("map"), st.sampled_from(BINARY), picks, picks),
    st.tuples(st.just("map"), st.sampled_from(BINARY), picks, picks),
    st.tuples(st.sampled_from(["tensor", "model"]), st.sampled_from(list(REDUCTIONS)), picks),
)


def interpret(program, inputs, apply, reduce):
    """Each operation draws on the values so far. Returns the new weight and the two states."""
    values = list(inputs)
    for kind, function, *chosen in program:
        args = [values[-1 - pick % len(values)] for pick in chosen]
        if kind == "map":
            values.append(apply(function, *args))
        else:
            values.append(reduce(function, apply(lambda x, g: x + g, *args, inputs[1]), kind))
    squash = lambda x, g: sympy.tanh(x) + g / 4  # noqa: E731
    return [apply(squash, values[-1 - back], inputs[1]) for back in (0, 2, 4)]


def as_rule(program):
    def random_rule(w, g, s, *, lr=0.375):
        count = iter(range(1000))

        def apply(function, *args):
            if (n := next(count)) % 3:
                setattr(s, f"x{n}", function(*args))
                return getattr(s, f"x{n}")
            return function(*args)

        inputs = [w, g, s.a, s.b, lr, s.t]
        w, s.a, s.b = interpret(program, inputs, apply, lambda f, x, over: f(x, over=over))
        return w

    return symstep.rule(random_rule)


def by_sympy(program, w, grads):
    def apply(function, *columns):
        return [sympy.S(function(*row)).evalf(40) for row in zip(*columns, strict=True)]

    def reduce(function, xs, over):
        parts = [xs] if over == "model" else [xs[: SIZES[0]], xs[SIZES[0] :]]
        return [REDUCTIONS[function](part) for part in parts for _ in part]

    w, a, b = [Rational(x) for x in w], [sympy.S.Zero] * len(w), [sympy.S.Zero] * len(w)
    for t, g in enumerate(grads, 1):
        scalars = [[value] * len(w) for value in (Rational(3, 8), sympy.S(t))]
        w, a, b = interpret(program, [w, [Rational(x) for x in g], a, b, *scalars], apply, reduce)
    return [float(x) for x in w + a + b]


@hypothesis.settings(
    max_examples=25,
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(hypothesis.HealthCheck),
)
@hypothesis.given(program=st.lists(operations, min_size=4, max_size=12))
def test_random_rules_agree_with_sympy(program, backend):
    torch.manual_seed(1)
    start, *grads = torch.randn(3, sum(SIZES), dtype=torch.float64)
    params = [part.clone() for part in start.split(SIZES)]
    optimizer = symstep.Optimizer(params, as_rule(program), backend=backend)
    for grad in grads:
        for p, part in zip(params, grad.split(SIZES), strict=True):
            p.grad = part
        optimizer.step()
    state = [optimizer.state[p][key] for key in "ab" for p in params]
    expected = by_sympy(program, start.tolist(), [grad.tolist() for grad in grads])
    # A dozen float64 operations, each of which may magnify an earlier rounding error.
    assert torch.cat(params + state).tolist() == pytest.approx(expected, rel=1e-10, abs=1e-10)
