"""Each mistake in a rule is reported with its line and the way out."""

import inspect
import math

import pytest
import sympy
import torch

import symstep
from symstep import RuleError, nonzero, norm, rule, where


def misspelt_state(w, g, s, *, lr=0.1):
    s.momentum = 0.9 * s.momentun + g  # here
    return w - lr * s.momentum


def misspelt_initial_value(w, g, s):
    s.init(totl=1)  # here
    s.total = s.total + g
    return w - s.total


def hyperparameter_as_state(w, g, s, *, lr=0.1):
    return w - s.lr * g  # here


def stray_symbol(w, g, s):
    s.m = s.m + g
    return w - sympy.Symbol("eta") * s.m  # here


def unknown_function(w, g, s):
    s.u = sympy.gamma(g)  # here
    return w - s.u


def undefined_function(w, g, s):
    return w - sympy.Function("f")(g)  # here


def math_function(w, g, s):
    s.u = g / math.sqrt(g**2 + 1)  # here
    return w - s.u


def torch_function(w, g, s):
    return w - torch.sign(g)  # here


def tensor_method(w, g, s):
    return w - g.abs()  # here


def missing_return(w, g, s):
    s.m = s.m + g  # here


def if_relation(w, g, s):
    if s.t > 1:  # here
        return w - g
    return w


def if_symbol(w, g, s, *, decay=0.0):
    if decay:  # here
        return w - g
    return w


def if_compound(w, g, s):
    return w - (g if norm(g) + 1 else 0)  # here


def if_conjunction(w, g, s):
    return w - (g if (g > 0) & (w > 0) else 0)  # here


def builtin_max(w, g, s):
    return w - max(g, 0)  # here


def equals(w, g, s):
    return w - where(s.t == 1, g, 0)  # here


def equals_reflected(w, g, s):
    return w - where(0 == s.t % 5, g, 0)  # here  # noqa: SIM300


def differs(w, g, s, *, decay=0.0):
    return w - (g if decay != 0 else 0)  # here


def _is_start(t):
    return t in (1, 2)  # here


def equals_in_a_helper(w, g, s):
    return w - where(_is_start(s.t), g, 0)


def nonzero_of_a_tensor(w, g, s):
    return w - (g if nonzero(g) else 0)  # here


def loop_over_a_hyperparameter(w, g, s, *, rounds=3):
    return w - sum(g for _ in range(rounds))  # here


def assigns_the_count(w, g, s):
    s.t = s.t + 1  # here
    return w


def text_as_value(w, g, s):
    s.m = "g + 1"  # here
    return w


def divides_by_zero(w, g, s):
    return w - g / 0  # here


def no_state_argument(w, g, *, lr=0.1):  # here
    return w


def takes_the_optimizers_keyword(w, g, s, *, seed=1):  # here
    return w


@pytest.mark.parametrize(
    ("function", "advice"),
    [
        (misspelt_state, "Did you mean `s.momentum`"),
        (misspelt_initial_value, "Did you mean `s.total`"),
        (hyperparameter_as_state, "plain `lr`"),
        (stray_symbol, "`eta`.*keyword argument"),
        (unknown_function, "unknown function `gamma`.*tanh"),
        (undefined_function, "unknown function `f`"),
        (math_function, "`sympy.sqrt`, not `math.sqrt`"),
        (torch_function, "SymPy's functions"),
        (tensor_method, "SymPy's functions"),
        (missing_return, "End it with `return"),
        (if_relation, "`where"),
        (if_symbol, "nonzero"),
        (if_compound, "`where"),
        (if_conjunction, "`where"),
        (builtin_max, "sympy.Max"),
        (equals, "sympy.Eq"),
        (equals_reflected, "sympy.Eq"),
        (differs, "sympy.Ne"),
        (equals_in_a_helper, "sympy.Eq"),
        (nonzero_of_a_tensor, "asks about hyperparameters"),
        (loop_over_a_hyperparameter, "option"),
        (assigns_the_count, "built in"),
        (text_as_value, "SymPy expression"),
        (divides_by_zero, "division by zero"),
        (no_state_argument, r"\(w, g, s"),
        (takes_the_optimizers_keyword, "Rename"),
    ],
)
def test_a_mistake_names_its_line_and_the_way_out(function, advice):
    lines, start = inspect.getsourcelines(_is_start if function is equals_in_a_helper else function)
    line = start + next(n for n, text in enumerate(lines) if "# here" in text)
    with pytest.raises(RuleError, match=advice) as caught:
        rule(function)
    assert str(caught.value).startswith(f"{__file__}:{line}, rule {function.__name__!r}: ")


def misspelt_assignment(w, g, s):
    s.init(v=1)
    s.vv = s.v + g**2
    return w - g / s.v


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (misspelt_assignment, "Did you mean `s.v`"),
        (lambda w, g, s: w if s.t in {1, 2} else g, "`in`"),
        (lambda w, g, s: sympy.diff(symstep.norm(w), w), "one element's term"),
        (lambda w, g, s: 2 * symstep.rules.sgd(w, g, s), r"`\.update`"),
        (lambda w, g, s: (g + w).ndim, "`w.ndim`"),
        (lambda w, g, s: g * (w > 0), r"where\(condition, 1, 0\)"),
    ],
)
def test_more_mistakes_name_the_way_out(function, message):
    with pytest.raises(RuleError, match=message):
        rule(function)
