"""What a rule's code does with a symbolic value means what it does in torch, or is refused."""

import collections
import functools
import math
import operator
import statistics

import numpy as np
import pytest
import sympy
import torch
from support import assert_close

import symstep
from symstep import RuleError, rule
from symstep.rules.language import nodes
from symstep.rules.language.tracing import traps

nan, inf = math.nan, math.inf
W = torch.tensor([[0.5, -1.5, 2.0], [0.25, 1.0, -3.0]], dtype=torch.float64)
G = torch.tensor([[1.5, -0.75, 0.0], [-2.0, 0.5, 3.0]], dtype=torch.float64)
WILD = torch.tensor([[nan, inf, 0.0], [-inf, -800.0, 3.0]], dtype=torch.float64)
MODULES = {
    m.__name__: m for m in (collections, functools, math, operator, statistics, sympy, torch)
}
NAMES = vars(sympy) | {
    name: getattr(symstep.rules.language, name) for name in symstep.rules.language.__all__
}
NAMES |= MODULES | {"np": np, "x": sympy.Symbol("x"), "__name__": "user"}
ON_TENSORS = {
    "where": torch.where,
    "total": torch.sum,
    "mean": torch.mean,
    "Max": lambda *xs: functools.reduce(torch.maximum, map(torch.as_tensor, xs)),
    "Min": lambda *xs: functools.reduce(torch.minimum, map(torch.as_tensor, xs)),
    "Not": torch.logical_not,
    "Nand": lambda a, b: ~(a & b),
    "Mod": torch.remainder,
    "simplify": lambda x: x,
    "oo": inf,
    "np": np,
}
ON_TENSORS |= {name: getattr(torch, name.lower()) for name in ("Eq", "Ne", "Lt", "Ge")}
ON_TENSORS |= {name: getattr(torch, name) for name in ("exp", "sign", "floor", "tanh")}


def written(text, file="<rule>"):
    """Statements, then the value to return, parted by semicolons. All are on line 2."""
    *statements, value = text.split("; ")
    body = "; ".join([*statements, f"return {value}"])
    scope = dict(NAMES)
    exec(compile(f"def r(w, g, s, *, beta=0.75):\n    {body}", file, "exec"), scope)
    return rule(scope["r"])


def stepped(made, gradient):
    p = W.clone()
    p.grad = gradient
    symstep.Optimizer([p], made, backend="torch").step()
    return p


@pytest.mark.parametrize(
    "text",
    [
        "where(Ne(g, g), 7, 1)",
        "where(Eq(g, g), 7, 1)",
        "where(g >= g, 7, 1)",
        "where(g + 1 > g, 7, 1)",
        "where(abs(g) >= 0, 7, 1)",
        "where(Ge(g**2, 0), 7, 1)",
        "where(exp(g) > 0, 7, 1)",
        "where(Lt(abs(g), oo), 7, 1)",
        "where(g <= oo, 7, 1)",
        "where(Eq(abs(g), oo), 7, 1)",
        "where(Not(g > 1), 7, 1)",
        "where(Nand(g > 1, w > 0), 7, 1)",
        "where((g > 0) | (g <= 0), 7, 1)",
        "where((g > 0) ^ (g <= 0), 7, 1)",
        "where((g > 0) ^ True, 7, 1)",
        "where(g > 0, 1, where(g <= 0, 2, 3))",
        "where(where(g > 0, 0, 1) > 0.5, 7, 1)",
        "where(total(where(g > 0, 1, 0)) > 1, 7, 1)",
        "simplify(total(where(g > 0, 1, 0)))",
        "total(where(abs(g) >= 0, 1, 0))",
        "Min(abs(g), 0)",
        "Max(g, oo)",
        "Max(abs(w), -abs(g))",
        "Max(*(g * n + w**n for n in range(1, 30)))",
        "Mod(floor(g), 1)",
        "0 % (w + 9)",
        "abs(w - g - beta)",
        "tanh(w - g - beta) + abs(-w - g)",
        "np.float64(2) * g - np.int64(3) * w",
        "g + 0 * w + total(mean(w))",
        "sum([g, w]) + w % 2 + w // 2",
    ],
)
def test_a_spelling_gives_what_it_gives_on_tensors(text):
    made = written(text)
    for g in (G, WILD):
        expected = eval(text, ON_TENSORS | {"w": W, "g": g, "beta": 0.75}).double().expand(W.shape)
        torch.testing.assert_close(stepped(made, g), expected, equal_nan=True)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("Piecewise((1, g > 0), (2, g <= 0), (3, True))", [3, 1, 2, 2, 2, 1]),
        ("where(abs(g) >= beta, 1, 0).subs(beta, 0)", [0, 1, 1, 1, 1, 1]),
        ("sign(g**2 + 1)", [nan, 1, 1, 1, 1, 1]),
        ("s.a = g > 0; s.b = where(w > 0, 1, 0); where(s.a ^ s.b, 1, 0)", [1, 1, 1, 1, 1, 1]),
        ("s.seen = s.seen | (g > 0); where(~s.seen, 1, 0)", [1, 0, 1, 1, 1, 0]),
        ("s.u = 2 * w; s.u.subs(w, 1) + s.u.xreplace({w: 2}) + s.u.coeff(w)", [8] * 6),
        ("s.u = 2 * w; integrate(s.u, w) - w**2 + Derivative(s.u, w).doit()", [2] * 6),
        ("s.u = exp(w); series(s.u, w, 0, 2).removeO() - w + limit(s.u, w, 0)", [2] * 6),
        ("solve(w - x - beta - 1, x, dict=True)[0][x].expand() - w", [-1.75] * 6),
    ],
)
def test_sympys_own_spellings(text, expected):
    result = stepped(written(text), WILD).flatten().tolist()
    assert result == pytest.approx(expected, nan_ok=True)


@pytest.mark.parametrize(
    ("text", "advice"),
    [
        ("g.transpose()", "x.T"),
        ("sympy.transpose(g)", "symstep.transpose"),
        ("sympy.adjoint(g)", "symstep.transpose"),
        ("g[g > 0]", "`gather`"),
        ("g.sum()", "symstep.total"),
        ("g.clamp_(0, 1)", "sympy.Min"),
        ("g.diff()", "not a tensor's"),
        ("g.expand(w.shape)", "not a tensor's"),
        ("g if 'embed' in w.name else w", "group"),
        ("g if getattr(w, '_no_decay', False) else w", "no `._no_decay`"),
        ("g if beta.is_zero else w", "nonzero"),
        ("g if hasattr(s.m, 'shape') else w", "w.shape"),
        ("g if s else w", "s.init"),
        ("g if 'm' in s else w", "s.init"),
        ("g if machine_epsilon() else w", "`where"),
        ("g if s.t == torch.tensor(1) else w", "sympy.Eq"),
        ("g if s.t in collections.UserList([1]) else w", "sympy.Eq"),
        ("g if s.t % 2 in {0} else w", "`in`"),
        ("s.k = s.t - 1; {0: g}.get(s.k, w)", "a dict"),
        ("{0.75: g}.get(beta, w)", "a dict"),
        ("[g, w][s.t]", "plain number"),
        ("statistics.mode([s.t, 1, 1])", "a dict"),
        ("max(g)", "amax"),
        ("g / len(g)", "size"),
        ("round(g)", "floor"),
        ("g / Max(abs(g))", "amax"),
        ("Min(g)", "amin"),
        ("im(g)", "takes `im"),
        ("beta ^ s.t", r"`\*\*`"),
        ("1 - beta ^ s.t", r"`\*\*`"),
        ("(g + w) ^ 2", r"`\*\*`"),
        ("g ^ 2", r"`\*\*`"),
        ("where(s.t & 1, g, w)", "combine conditions"),
        ("where(~g, g, w)", "combine conditions"),
        ("s.t >> 1", "combine conditions"),
        ("s.a, s.b = s.a ^ s.b, g; w", "`s.b` is a number"),
        ("total(g**0)", "numel"),
        ("norm(g / g)", "numel"),
        ("total(0 * g + beta)", "numel"),
        ("total(0 * g + 1)", "numel"),
        ("total(beta * (0.5 - 0 * g))", "numel"),
        ("norm(2 ** (0 * g))", "numel"),
        ("total(g + mean(g, 0) - g)", "numel"),
        ("s.ones = where(g > 0, 1, 1); total(s.ones)", "numel"),
        ("s.zeros = 0 * g; numel(s.zeros)", "numel"),
        ("where(Eq(g - g, 0), g, 0)", "isfinite"),
    ],
)
def test_a_spelling_is_refused_with_its_line_and_the_way_out(text, advice):
    with pytest.raises(RuleError, match=advice) as caught:
        written(text)
    assert caught.value.location == ("<rule>", 2)


def is_accepted(function):
    try:
        rule(function)
    except RuleError:
        return False
    return True


def test_no_attribute_of_a_tensor_or_an_array_reaches_sympys_of_that_name():
    theirs = {name for name in {*dir(torch.Tensor), *dir(np.ndarray)} if name[0] != "_"}
    assert theirs & traps.ALLOWED == set()
    assert theirs & traps.SEE_THROUGH_NAMES == {"diff"}
    accepted = set()

    def tries_all(w, g, s):
        for value in (g, s.t, g + w, g**2, abs(g), g > 0, (g > 0) & (w > 0), symstep.norm(g)):
            for name in {name for name in dir(value) if name[0] != "_"} | theirs:
                try:
                    getattr(value, name)
                except (RuleError, AttributeError):
                    continue
                accepted.add(name)
        return w

    rule(tries_all)
    assert accepted - traps.ALLOWED - traps.SEE_THROUGH_NAMES == {
        "ndim",
        "shape",
        "expand",
        "T",
        "mT",
    }


@pytest.mark.parametrize(
    ("module", "names"),
    [
        (np, "mean sum max std median cumsum sort transpose size real abs any array ones_like"),
        (np.linalg, "norm"),
        (torch, "mean sum sign tensor as_tensor zeros_like numel"),
        (math, "sqrt floor ceil trunc isnan isfinite fabs fsum prod"),
        (statistics, "mean median"),
    ],
)
def test_other_libraries_functions_are_refused(module, names):
    def applying(function):
        return lambda w, g, s: w + function(g)

    assert [name for name in names.split() if is_accepted(applying(getattr(module, name)))] == []


def test_every_function_takes_a_sum_with_more_minus_than_plus():
    def applies(w, g, s):
        for n, function in enumerate(nodes.FUNCTIONS):
            is_binary = function.__name__ in ("Mod", "Min", "Max", "atan2", "hypot")
            s.sum = w - g - s.t
            operands = [w - g - s.t, s.sum]
            s.init(**{f"whole{n}": 0, f"named{n}": 0})
            for name, x in zip((f"whole{n}", f"named{n}"), operands, strict=True):
                setattr(s, name, function(x, -w - g) if is_binary else function(x))
        return w

    p = W.clone()
    p.grad = G
    optimizer = symstep.Optimizer([p], rule(applies), backend="torch")
    optimizer.step()
    state, count = optimizer.state[p], range(len(nodes.FUNCTIONS))
    whole, named = ([state[f"{name}{n}"] for n in count] for name in ("whole", "named"))
    torch.testing.assert_close(whole, named, equal_nan=True)


def test_a_sum_that_a_zero_gradient_leaves_negative_can_step_sparsely():
    p = W.clone()
    p.grad = G.to_sparse(1)
    symstep.Optimizer([p], written("abs(w + g - beta - s.t)"), backend="torch").step()
    assert_close([p], [(W + G - 1.75).abs()])


def test_bare_and_derived_rules_are_built_with_the_same_care():
    w, g = sympy.symbols("w g")
    bare = symstep.Rule("bare", [sympy.Eq(w, symstep.where(g**2 >= 0, 1, 0))])
    derived = written("s.floor = beta; where(abs(g) >= s.floor, 1, 0)").subs(floor=0)
    for made in (bare, derived):
        assert stepped(made, WILD).flatten().tolist() == [0, 1, 1, 1, 1, 1]


@pytest.mark.parametrize("name", ["sched", "code", "random"])
def test_a_file_may_be_named_like_a_standard_module(name, tmp_path):
    file = str(tmp_path / f"{name}.py")
    scope = {"__name__": name, "__file__": file}
    exec(compile("def r(w, g, s):\n    return g if s.t == 1 else w", file, "exec"), scope)
    with pytest.raises(RuleError, match=r"sympy\.Eq") as caught:
        rule(scope["r"])
    assert caught.value.location == (file, 2)
