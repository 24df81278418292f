"""A rule over a limit is refused before SymPy runs away, and one under them passes every stage."""

import pytest
import sympy
import torch
from support import assert_close

import symstep
from symstep import RuleError, rule, where
from symstep.rules.language.tracing import traps
from symstep.rules.language.tracing.limits import DEEPEST_EQUATION


def looped(step, rounds):
    def iterates(w, g, s):
        x = g
        for n in range(1, rounds + 1):
            x = step(x, w, n)
        return x

    return rule(iterates)


@pytest.mark.parametrize(
    ("step", "message"),
    [
        (lambda x, w, n: 1.5 * x - 0.5 * x**3, "more than 10,000"),
        (lambda x, w, n: where(w > n, n, x), "nested more than"),
        (lambda x, w, n: where(x > n, w, n), "nested more than"),
        (lambda x, w, n: sympy.tanh(x + w), "nested more than"),
        (lambda x, w, n: (2 * x) ** 2, "a constant has grown"),
    ],
)
def test_an_endless_loop_is_refused_at_its_line(step, message):
    with pytest.raises(RuleError, match=rf"{message}.*`s\.x = ") as caught:
        looped(step, 10**9)
    assert caught.value.location == (__file__, step.__code__.co_firstlineno)


@pytest.mark.parametrize("step", [lambda x, w, n: -x, lambda x, w, n: ((x + w) ** 400).expand()])
def test_sympy_is_stopped_when_it_has_done_too_much(step, monkeypatch):
    monkeypatch.setattr(traps, "MOST_WORK", 50_000)
    with pytest.raises(RuleError, match="takes too long"):
        looped(step, 10**9)


def test_a_huge_expression_that_was_made_beforehand_is_refused():
    w, x = sympy.symbols("w g")
    for _ in range(40):
        x = sympy.Add(x, sympy.Pow(x, 3, evaluate=False), evaluate=False)
    equation = sympy.Eq(w, x, evaluate=False)
    with pytest.raises(RuleError, match=r"more than"):
        symstep.Rule("bare", [equation])
    with pytest.raises(RuleError, match=r"more than"):
        symstep.rules.sgd.replace(update=x)
    with pytest.raises(RuleError, match=r"more than"):
        symstep.rules.sgd.subs(lr=x)


@pytest.mark.parametrize(
    ("step", "rounds"),
    [
        (lambda x, w, n, f=where: f(w > n, n / 8, x), DEEPEST_EQUATION - 1),
        (lambda x, w, n, f=None: 1 / (x + w), DEEPEST_EQUATION // 2),
    ],
)
def test_the_deepest_equation_steps_and_prints(step, rounds):
    with pytest.raises(RuleError, match="nested"):
        looped(step, rounds + 1)
    made = looped(step, rounds)
    p = torch.tensor([0.5, 7.5, 100.0], dtype=torch.float64)
    p.grad = expected = torch.ones_like(p)
    for n in range(1, rounds + 1):
        expected = step(expected, p, n, torch.where)
    symstep.Optimizer([p], made, backend="torch").step()
    assert_close([p], [expected])
    assert symstep.latex(made).count("w_{t-1}") >= rounds
    compile(symstep.generate(made, "triton"), "kernel", "exec")
