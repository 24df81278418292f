"""What is proved about state holds in real runs, whatever the hyperparameters become."""

import math
import random
from collections import Counter

import pytest
import sympy
import torch
from support import assert_same, clones, parameters, params_of, run, through_file
from sympy import Abs, Max, Min, sqrt

import symstep
from symstep import first, mean, rule, rules, where
from symstep.codegen.analysis.bounds import Bounds, bands_of
from symstep.codegen.analysis.compressibility import Role, verdicts
from symstep.codegen.compiler import program_of


def proof_inputs(chosen, **values):
    return chosen.trace(**values), bands_of(chosen.bind(chosen.defaults | values).numbers)


def stored(chosen, **settings):
    state = program_of(chosen, **{"state_format": "int8"} | settings).state
    return {s.key: s.encoding.dtype for s in state if s.encoding.dtype.size < 4}


def dividing_by(equation):
    def divided(w, g, s, *, lr=0.01, b=0.9, decay=0.1):
        s.v = equation(s.v, g, w, s.t, lr, b, decay)
        return w - lr * g / (sqrt(Abs(s.v)) + 1e-8)

    return rule(divided)


@pytest.mark.parametrize(
    ("equation", "role", "is_unsigned"),
    [
        (lambda v, g, w, t, lr, b, d: b * v + (1 - b) * g * g, Role.FADING, True),
        (lambda v, g, w, t, lr, b, d: v + (1 - b) * (g**2 - v), Role.FADING, True),
        (lambda v, g, w, t, lr, b, d: v + lr * (g**2 - v), Role.FADING, True),
        (lambda v, g, w, t, lr, b, d: b * t / (t + 1) * v + g**2, Role.FADING, True),
        (lambda v, g, w, t, lr, b, d: b * v + (g + d * w) ** 2, Role.FADING, True),
        (lambda v, g, w, t, lr, b, d: b * v + (lr * g + lr * d * w) ** 2, Role.FADING, True),
        (lambda v, g, w, t, lr, b, d: b * v + Max(0, 1 - t / 99) * g, Role.DELICATE, False),
        (lambda v, g, w, t, lr, b, d: b * v + (1 - 2 * b) * g**2, Role.DELICATE, False),
        (lambda v, g, w, t, lr, b, d: b * v + g - mean(g), Role.DELICATE, False),
        (lambda v, g, w, t, lr, b, d: b * v + g**2 - mean(v), Role.DELICATE, False),
        (lambda v, g, w, t, lr, b, d: where(first(v), g, b * v + g**2), Role.DELICATE, False),
        (lambda v, g, w, t, lr, b, d: b * v + mean(g**2, "model"), Role.FADING, True),
        (lambda v, g, w, t, lr, b, d: b * v + mean(d * g**2, "model"), Role.DELICATE, False),
        (lambda v, g, w, t, lr, b, d: v + (g**2 - v) / t, Role.SUM, True),
        (lambda v, g, w, t, lr, b, d: (1 - Min(1, t / 1e9) / 2) * v + g**2, Role.FADING, True),
        (lambda v, g, w, t, lr, b, d: Max(b, 1 - (t - 1) / 1e9) * v + g**2, Role.SUM, True),
        (lambda v, g, w, t, lr, b, d: (b + Abs(g)) * v + g**2, Role.SUM, True),
        (lambda v, g, w, t, lr, b, d: where(lr > 0, b * v + g**2, v), Role.FADING, True),
        (lambda v, g, w, t, lr, b, d: where(g > 0, b * v + g**2, v), Role.SUM, True),
        (lambda v, g, w, t, lr, b, d: Min(v + g**2, 1), Role.SUM, True),
        (lambda v, g, w, t, lr, b, d: b * v + Max(0, 1 - t / 99) * w**2, Role.WEIGHTS, True),
        (lambda v, g, w, t, lr, b, d: b * v + (d * w - lr * g) ** 2, Role.WEIGHTS, True),
    ],
)
def test_a_role_holds_for_every_step(equation, role, is_unsigned):
    verdict = verdicts(*proof_inputs(dividing_by(equation)))["v"]
    assert (verdict.role, verdict.is_unsigned) == (role, is_unsigned)


@pytest.mark.parametrize(
    ("fed", "is_linear"),
    [
        (lambda g, t: g**2, False),
        (lambda g, t: Min(Abs(g), 1) ** 2, False),
        (lambda g, t: Abs(g), True),
        (lambda g, t: Abs(g - mean(g, over=1)), True),
        (lambda g, t: Abs(g) / symstep.rms(g), True),
        (lambda g, t: where(t < 99, Abs(g), g**2), True),
    ],
)
def test_a_denominator_that_may_be_linear_gets_the_higher_floor(fed, is_linear):
    chosen = dividing_by(lambda v, g, w, t, lr, b, d: b * v + fed(g, t))
    assert verdicts(*proof_inputs(chosen))["v"].is_linear == is_linear


def test_state_is_followed_through_other_state():
    @rule
    def relayed(w, g, s, *, b=0.9):
        s.even, s.odd = s.odd + g, s.even
        s.older, s.old = b * s.older + s.old, w
        s.m = b * s.m + s.even
        return w - s.m - s.older

    assert stored(relayed) == {"m": "int8"}


@pytest.mark.parametrize(
    ("chosen", "settings", "expected"),
    [
        (rules.centralised(rules.muon), {}, {"momentum_buffer": "int8"}),
        (rules.centralised(rules.lamb), {}, {"exp_avg": "int8", "exp_avg_sq": "uint8"}),
        (rules.stable_adamw, {}, {"exp_avg": "int8", "exp_avg_sq": "uint8"}),
        (rules.clipped(rules.novograd), {}, {"exp_avg": "int8"}),
        (rules.prodigy, {}, {"exp_avg": "int8", "exp_avg_sq": "uint8", "s": "int8"}),
        (rules.adadelta, {}, {"square_avg": "uint8"}),
        (rules.rmsprop, {"alpha": 0.0}, {"square_avg": "uint8"}),
        (rules.rmsprop, {"alpha": torch.tensor(0.9)}, {"square_avg": "uint8"}),
        (rules.rmsprop, {"alpha": torch.tensor(0.9, device="meta")}, {}),
        (rules.rmsprop, {"alpha": 1.5, "state_format": {"square_avg": "int8"}}, {}),
        (rules.sgd, {"momentum": 1.0}, {}),
    ],
)
def test_formats_follow_the_equations_and_the_values(chosen, settings, expected):
    assert stored(chosen, **settings) == expected


def test_momentum_with_an_annealed_beta_gets_signed_codes():
    @rule
    def annealed(w, g, s, *, lr=0.01, b=0.9):
        beta = b * (1 - 0.5 * 0.96 ** (s.t / 250))
        s.m = beta * s.m + (1 - beta) * g
        return w - lr * s.m

    assert stored(annealed) == {"m": "int8"}


@rule
def inverse(w, g, s, *, lr=0.01, gain=0.5):
    s.v = s.v / 2 + gain * g**2
    return w - lr * g / (1 + Abs(s.v))


@pytest.mark.parametrize("as_tensor", [False, True])
def test_a_value_that_leaves_its_band_loses_no_sign(as_tensor, backend):
    gain = torch.tensor(0.5, device="cpu") if as_tensor else 0.5
    (p,) = parameters([(4, 64)])
    optimizer = symstep.Optimizer([p], inverse, gain=gain, state_format="int8", backend=backend)
    p.grad = torch.ones_like(p)
    optimizer.step()
    assert optimizer.state[p]["v_codes"].dtype is torch.uint8
    optimizer.param_groups[0]["gain"] = gain.fill_(-2) if as_tensor else -2.0
    optimizer.step()
    torch.testing.assert_close(optimizer.state[p]["v"], torch.full_like(p, 0.25 - 2))

    before = p.detach().clone(), optimizer.state[p]["v"].clone()
    optimizer.param_groups[0]["gain"] = 0.5
    with pytest.raises(ValueError, match="negative values"):
        optimizer.step()
    assert_same([p, optimizer.state[p]["v"]], list(before))


def test_a_scheduler_takes_momentum_out_of_int8_and_back():
    (p,) = parameters([(4, 64)])
    optimizer = symstep.optim.SGD([p], momentum=0.9, state_format="int8", backend="torch")
    for momentum in (0.9, 0.95, 1.0, 1.2, 0.8):
        optimizer.param_groups[0]["momentum"] = momentum
        run(optimizer)
        assert ("momentum_buffer_codes" in optimizer.state[p]) == (momentum < 1)


def test_unsigned_codes_never_hide_a_sign_that_came_from_edited_state(backend):
    @rule
    def smoothed(w, g, s):
        s.total = s.total + g**2
        s.v = s.v / 2 + s.total
        return w - g / (1 + s.v)

    (p,) = parameters([(2, 32)])
    optimizer = symstep.Optimizer([p], smoothed, state_format="int8", backend=backend)
    run(optimizer)
    optimizer.state[p]["total"][0] = -1e3
    run(optimizer)
    assert optimizer.float32_state_dict()["state"][0]["v"].isnan().all(1).tolist() == [True, False]


def test_centralised_momentum_keeps_its_signs_and_resumes():
    start, chosen = parameters([(8, 64)]), rules.centralised(rules.lamb)
    exact, ours, resumed = (
        symstep.Optimizer(clones(start), chosen, state_format=form, backend="torch")
        for form in ("float32", "int8", "int8")
    )
    run(exact, ours, steps=3)
    resumed.load_state_dict(through_file(ours.state_dict()))
    found = resumed.float32_state_dict()["state"][0]["exp_avg"]
    expected = exact.state[params_of(exact)[0]]["exp_avg"]
    assert (found - expected).norm() < 0.03 * expected.norm()  # Codes lie up to 6% apart.


OPERATIONS = [
    *(lambda x, y: x + y, lambda x, y: x - y, lambda x, y: x * y, lambda x, y: 1 - x),
    *(lambda x, y: x**2, lambda x, y: x**3, lambda x, y: Abs(x), lambda x, y: sqrt(Abs(x))),
    *(lambda x, y: 1 / (x + 0.3), lambda x, y: x / (x + y**2 + 0.1), lambda x, y: Abs(x) ** y),
    *(lambda x, y: sympy.exp(-x), lambda x, y: sympy.log(Abs(x) + 0.5), lambda x, y: sympy.tanh(x)),
    *(lambda x, y: sympy.sign(x), lambda x, y: sympy.floor(x), lambda x, y: sympy.cos(x)),
    *(lambda x, y: mean(x), lambda x, y: symstep.total(x), lambda x, y: symstep.amin(x)),
    *(lambda x, y: where(x > y, y, x / 2), lambda x, y: sympy.Mod(x, y**2 + 0.5), Max, Min),
]
VALUES = [-3.0, -1.0, -0.4, 0.0, 1e-9, 0.01, 0.3, 0.5, 0.9, 0.9, 0.999, 1.0, 1.5, 40.0]


def random_rule(seed):
    def drawn(w, g, s, *, p=0.5, q=0.5):
        dice = random.Random(seed)
        old = [s.a, s.b]
        pool = [g, g**2, w, p, q, p**s.t, 1 / s.t, *old]
        for n in range(6):
            setattr(s, f"x{n}", dice.choice(OPERATIONS)(*dice.sample(pool, 2)))
            pool += [getattr(s, f"x{n}")] * 2
        for name, x in zip("ab", old, strict=True):
            rate, fed = dice.choice([p, q, dice.choice(pool)]), dice.choice(pool)
            forms = [rate * x + fed, x + rate * (fed - x), Max(rate * x, fed), fed + x / 2]
            setattr(s, name, dice.choice(forms))
        return w - sympy.sin(s.a + s.b + g)

    return rule(drawn)


def test_random_rules_stay_within_their_bounds():
    checked = Counter()
    for seed in range(60):
        dice, chosen = random.Random(seed), random_rule(seed)
        values = {"p": dice.choice(VALUES), "q": dice.choice(VALUES)}
        trace, bands = proof_inputs(chosen, **values)
        bounds, p = Bounds(trace, bands), torch.randn(64, dtype=torch.float64)
        optimizer = symstep.Optimizer([p], chosen, backend="torch", **values)
        for step in range(8):
            p.grad = torch.randn_like(p) * 10 ** dice.uniform(-3, 1)
            optimizer.step()
            for variable in trace.state:
                bound, found = bounds.of(variable.final), optimizer.state[p][variable.name]
                assert not ((found < bound.low) | (found > bound.high)).any(), (seed, step)
        checked["unsigned"] += len(bounds.nonnegative)
        checked["signed"] += 2 - len(bounds.nonnegative)
    assert min(checked.values()) > 20


def test_random_rules_forget_an_error_as_fast_as_was_proved():
    checked = 0
    for seed in range(100, 150):
        dice, chosen = random.Random(seed), random_rule(seed)
        values = {"p": dice.choice(VALUES), "q": dice.choice(VALUES)}
        trace, bands = proof_inputs(chosen, **values)
        if trace.atoms(sympy.Piecewise):  # An error may change the arm that is taken.
            continue
        bounds = Bounds(trace, bands)
        for variable in (v for v in trace.state if math.isfinite(bounds.retention(v))):
            start = torch.randn(64, dtype=torch.float64)
            twins = [start, start.clone()]
            optimizer = symstep.Optimizer(twins, chosen, backend="torch", **values)
            twins[0].grad = twins[1].grad = torch.randn_like(start)
            optimizer.step()
            optimizer.state[start][variable.name] += 0.25
            optimizer.step()
            a, b = (optimizer.state[p][variable.name] for p in twins)
            rounding = 1e-12 * (1 + a.abs())
            assert not ((a - b).abs() > 0.25 * bounds.retention(variable) + rounding).any(), seed
            checked += bounds.retention(variable) < 1
    assert checked > 15
