"""What passes through `call` is the same in a step, the pure function, `check` and a file."""

import math
import runpy
from functools import partial

import pytest
import sympy
import torch
from support import assert_close, assert_same

import symstep
from symstep import RuleError, call, rule, where

G = torch.tensor([[3.0, -1.0, 2.0], [-4.0, 0.5, 6.0], [1.5, -2.5, 7.0]])
SCALE = 3.0


def leading(x, count):
    return x.flatten().topk(count).values.sum()


def remainder(x, number):
    return x * (number % 2)


def complement(x, beta):
    return x * (1 - beta)


def masked(x, mask):
    return x.masked_fill(~mask, 0)


def is_positive(x):
    return x > 0


def far_index(x):
    return x.argmax() + 2**24 + 1


def spectrum(x):
    return torch.fft.fft(x)


def signal(x):
    return torch.fft.ifft(x).real


def scaled(x, *, by=1.0, limit=math.inf, dtype=torch.float64):
    return (SCALE * by * x.to(dtype)).clamp(max=limit)


def by_default(w, g):
    total = 0
    for k in (1, 2):

        def band(x, k=k):
            return torch.triu(x, k)

        total += call(band, g, shape=w.shape)
    return total


def by_closure(w, g):
    total = 0
    for k in (1, 2):

        def inner(x):
            return torch.triu(x, k)  # noqa: B023

        def band(x):
            return inner(x)

        total += call(band, g, shape=w.shape)
    return total


def by_partial(w, g):
    return sum(call(partial(torch.triu, diagonal=k), g, shape=w.shape) for k in (1, 2))


BANDS = G.triu(1) + G.triu(2)
CASES = {
    "count": (lambda w, g: call(leading, g, 2, shape=()), torch.full((3, 3), 13.0)),
    "large constant": (lambda w, g: call(remainder, g, 2**24 + 1, shape=w.shape), G),
    "float": (lambda w, g: 2**30 * call(complement, g, 1 - 2**-30, shape=w.shape), G),
    "condition": (lambda w, g: call(masked, g, g > 0, shape=w.shape), G.relu()),
    "bool result": (
        lambda w, g: call(masked, g, call(is_positive, g, shape=w.shape), shape=w.shape),
        G.relu(),
    ),
    "bool as number": (lambda w, g: g * call(is_positive, g, shape=w.shape), G.relu()),
    "index": (lambda w, g: call(remainder, g, call(far_index, g, shape=()), shape=w.shape), G),
    "complex": (lambda w, g: call(signal, call(spectrum, g, shape=w.shape), shape=w.shape), G),
    "defaults": (by_default, BANDS),
    "closure": (by_closure, BANDS),
    "partial": (by_partial, BANDS),
    "keywords": (lambda w, g: call(partial(scaled, by=2.0), g, shape=w.shape), 6 * G),
}


def rule_of(value):
    def calling(w, g, s):
        s.value = value(w, g)
        return s.value

    return rule(calling)


def stepped(make, gradient=G):
    p = torch.zeros(gradient.shape)
    p.grad = gradient.to(p.device, copy=True)
    make([p]).step()
    return p.cpu()


@pytest.mark.parametrize("name", CASES)
def test_values_arrive_intact(name, device, tmp_path):
    value, expected = CASES[name]
    calling, w = rule_of(value), torch.zeros_like(G)
    symstep.export(calling, tmp_path / "file.py", shapes=[G.shape])
    found = [
        stepped(partial(symstep.Optimizer, rule=calling, backend="torch", debug=True)),
        stepped(runpy.run_path(tmp_path / "file.py")["Calling"]),
        symstep.functional(calling)(w, G, {})[0],
    ]
    assert_close(found, [expected] * 3)
    assert symstep.check(calling, backends=["torch"], shapes=[G.shape])


def test_hyperparameters_and_counts_keep_their_digits_and_may_decide_a_shape(backend):
    def head(x, length):
        return x[: int(length)]

    @rule
    def calling(w, g, s, *, beta=1 - 2**-30, length=2):
        s.head = call(head, g, length, shape=(2, 3))
        s.kept = call(masked, g, sympy.Eq(s.t, 1), shape=w.shape)
        return 2**30 * call(complement, s.kept, beta, shape=w.shape) + symstep.total(s.head)

    assert_same(stepped(partial(symstep.Optimizer, rule=calling, backend=backend)), G + 6.5)


def coin(x):
    return x if x.is_meta or torch.rand(()) < 0.7 else -x


@pytest.mark.parametrize(
    ("function", "shape", "message"),
    [
        (torch.randn_like, (3, 3), r"other results each time.*`normal\(\)`"),
        (coin, (3, 3), "other results each time"),
        (spectrum, (3, 3), "complex"),
        (lambda x: x.ndim, (), "returns `int`"),
    ],
)
def test_what_cannot_arrive_intact_is_refused_before_any_write(function, shape, message):
    calling = rule_of(lambda w, g: w + call(function, g, shape=shape))
    p = torch.ones(3, 3)
    p.grad = G
    with pytest.raises(RuleError, match=f"`value`.*{message}"):
        symstep.Optimizer([p], calling, backend="torch").step()
    assert p.eq(1).all()
    with pytest.raises(RuleError, match=f"`value`.*{message}"):
        symstep.functional(calling)(p, G, {})


def test_a_random_function_is_not_exported():
    with pytest.raises(RuleError, match="other results each time"):
        symstep.export(
            rule_of(lambda w, g: call(torch.randn_like, g, shape=w.shape)), shapes=[(3,)]
        )


def test_a_function_may_seed_a_generator_of_its_own():
    def seeded(x, t):
        return torch.randn(x.shape, generator=torch.Generator().manual_seed(int(t)))

    calling = rule(lambda w, g, s: call(seeded, g, s.t, shape=w.shape))
    assert_same(stepped(partial(symstep.Optimizer, rule=calling, backend="torch")), seeded(G, 1))


def test_an_integer_is_never_rounded():
    calling = rule_of(lambda w, g: w + call(far_index, g, shape=()))
    with pytest.raises(RuleError, match="float32 would round"):
        stepped(partial(symstep.Optimizer, rule=calling, backend="torch"))


def test_check_takes_a_function_that_needs_square_matrices_or_holds_float32():
    mixer = torch.eye(4)
    calling = rule_of(
        lambda w, g: call(lambda x: torch.linalg.matrix_exp(x.tanh()) @ mixer, g, shape=w.shape)
    )
    assert symstep.check(calling, backends=["torch"])


STALE = """
import torch

def bent(x):
    return x + {}
"""


@pytest.mark.parametrize("period", [1, 100])
def test_a_file_that_would_step_otherwise_is_not_written(period, tmp_path):
    """The function's source has changed since it was imported."""
    source, target = tmp_path / "source.py", tmp_path / "target.py"
    source.write_text(STALE.format(1))
    bent = runpy.run_path(str(source))["bent"]
    source.write_text(STALE.format(1.5))
    target.write_text("before")

    @rule
    def seldom(w, g, s):
        return w - where(sympy.Eq(sympy.Mod(s.t, period), 0), call(bent, g, shape=w.shape), g)

    with pytest.raises(ValueError, match=r"Nothing was exported.*(weights differ|`bent`)"):
        symstep.export(seldom, target, shapes=[(3,)])
    assert target.read_text() == "before"
    assert sorted(tmp_path.iterdir()) == [source, target]
