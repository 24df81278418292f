import copy
import inspect
import math
import pickle
import threading

import pytest
import sympy
import torch
from support import assert_close, assert_same, clones, parameters, python, run
from sympy import Eq, sqrt

import symstep
from symstep import Rule, RuleError, option, rule


def test_sympy_is_untouched_after_tracing_and_in_other_threads():
    x, answers = sympy.Symbol("x"), []

    def ask():
        assert (x.name, x.transpose(), sympy.Ne(x, x), ~(x < 1)) == ("x", x, False, x >= 1)
        answers.append((x == 1, x != 1, bool(x), 2 * (x + 1) == 2 * x + 2))

    def failing(w, g, s):
        thread = threading.Thread(target=ask)
        thread.start()
        thread.join()
        return w if g else g

    classes = (sympy.Basic, sympy.Expr, sympy.Add, sympy.Lt, type(sympy.exp))
    before = [dict(vars(kind)) for kind in classes]
    with pytest.raises(RuleError):
        rule(failing)
    ask()
    assert answers == [(False, True, True, True)] * 2
    assert [dict(vars(kind)) for kind in classes] == before


def test_equations_are_listed_in_order_and_a_name_can_be_assigned_again():
    @rule
    def twice(w, g, s, *, lr=0.1):
        s.m = s.m + g
        s.m = s.m / 2
        return w - lr * s.m

    assert all(isinstance(equation, Eq) for equation in twice.equations)
    assert twice.trace().describe() == ["m = g + m_prev", "m_2 = m/2", "w_next = w - lr*m_2"]


def test_a_rule_can_derive_its_step_with_sympy():
    @rule
    def proximal(w, g, s, *, lr=0.1, ridge=0.5):
        x = sympy.Symbol("x", real=True)
        objective = g * x + (x - w) ** 2 / (2 * lr) + ridge * x**2 / 2
        return sympy.solve(sympy.diff(objective, x), x)[0]

    params = parameters()
    before = clones(params)
    run(symstep.Optimizer(params, proximal))
    assert_close(params, [(q - 0.1 * p.grad) / 1.05 for p, q in zip(params, before, strict=True)])


def test_options_and_rank_are_plain_python_while_tracing():
    @rule
    def shaped(w, g, s, *, rounds=option(2), mode="half", cap=None):
        for _ in range(rounds):
            g = g / 2 if mode == "half" else g * 2
        g = g if cap is None else sympy.Min(g, cap)
        return w - w.ndim * g

    vector, matrix, cube = (torch.zeros(shape) for shape in [(2,), (2, 2), (2, 2, 2)])
    groups = [{"params": [vector, matrix]}, {"params": [cube], "mode": "double", "cap": 5.0}]
    optimizer = symstep.Optimizer(groups, shaped, rounds=3)
    for p in (vector, matrix, cube):
        p.grad = torch.ones_like(p)
    optimizer.step()
    assert [p.max().item() for p in (vector, matrix, cube)] == [-1 / 8, -2 / 8, -15]


def test_state_can_start_from_the_weight_and_the_first_gradient(backend):
    @rule
    def anchored(w, g, s, *, scale=2.0):
        s.init(anchor=w, first=scale * g, count=10)
        s.count = s.count + 1
        return s.anchor - s.first * s.count

    (p,) = parameters([(5,)])
    start = p.detach().clone()
    optimizer = symstep.Optimizer([p], anchored, backend=backend)
    run(optimizer)
    first = p.grad.clone()
    run(optimizer, steps=2)
    assert_close([p], [start - 2 * first * 13])
    assert optimizer.state[p]["count"].shape == ()


def test_one_rule_can_call_another():
    @rule
    def halved(w, g, s, *, lr=0.2):
        return symstep.rules.adam(w, g, s, lr=lr / 2)

    params = parameters()
    twins = clones(params)
    run(symstep.Optimizer(params, halved), torch.optim.Adam(twins, lr=0.1), steps=3)
    assert_close(params, twins)


def test_bare_equations_are_assignments_in_order(backend):
    w, g, m, lr, mu = sympy.symbols("w g m lr mu")
    momentum = Rule("momentum", [Eq(m, mu * m + g), Eq(w, w - lr * m)], lr=0.01, mu=0.9)
    params = parameters()
    twins = clones(params)
    ours = symstep.Optimizer(params, momentum, backend=backend, lr=0.1)
    run(ours, torch.optim.SGD(twins, lr=0.1, momentum=0.9), steps=5)
    assert_close(params, twins)


def test_bare_equations_take_the_count_tuples_and_initial_values():
    w, g, t, v, beta1, beta2 = sympy.symbols("w g t v beta1 beta2")
    equations = [Eq(v, beta1 * v + g**2), Eq(w, w - beta2 * g / sqrt(v) / t)]
    p = torch.zeros(1, requires_grad=True)
    optimizer = symstep.Optimizer([p], Rule("r", equations, initial={v: 14}, betas=(0.5, 2.0)))
    p.grad = torch.full((1,), 3.0)
    optimizer.step()
    assert p.item() == -1.5


@pytest.mark.parametrize(
    ("make", "advice"),
    [
        (lambda w, g, x: [Eq(w, w - x * g)], "Pass `x=...`"),
        (lambda w, g, x: [Eq(x, g)], "new weight"),
        (lambda w, g, x: [Eq(x, x + 1), Eq(w, x)], "evaluate=False"),
        (lambda w, g, x: [Eq(w - x, g)], "not `Eq"),
    ],
)
def test_a_mistake_in_bare_equations_names_the_line(make, advice):
    equations = make(*sympy.symbols("w g x", real=True))
    line = inspect.currentframe().f_lineno + 2
    with pytest.raises(RuleError, match=advice) as caught:
        Rule("bare", equations)
    assert caught.value.location == (__file__, line)


NOTEBOOK_CELL = """
import symstep, torch
@symstep.rule
def cell(w, g, s, *, lr=0.5):
    s.m = s.m / 2 + g
    return w - lr * s.m
"""


def test_a_rule_with_no_source_file_pickles_into_another_process(tmp_path):
    scope = {"__name__": "__main__"}
    exec(NOTEBOOK_CELL, scope)
    p = torch.zeros(3, requires_grad=True)
    optimizer = symstep.Optimizer([p], scope["cell"], backend="torch")
    p.grad = torch.ones(3)
    optimizer.step()
    (tmp_path / "saved").write_bytes(pickle.dumps(optimizer))
    resume = (
        "import pickle, torch; o = pickle.load(open('saved', 'rb'));"
        "(p,) = o.param_groups[0]['params']; p.grad = torch.ones(3); o.step(); print(p[0].item())"
    )
    assert python("-c", resume, cwd=tmp_path).stdout == "-1.25\n"


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
@pytest.mark.parametrize("steps_before", [0, 2])
def test_a_copied_optimizer_goes_on_alike_and_apart(duplicate, steps_before):
    original = symstep.optim.SGD(parameters(), momentum=0.9, dampening=0.5)
    run(original, steps=steps_before)
    twin = duplicate(original)
    run(original, twin, steps=2)
    assert_same(twin.param_groups[0]["params"], original.param_groups[0]["params"])
    assert_same(twin.state_dict()["state"], original.state_dict()["state"])


@pytest.mark.parametrize("name", symstep.rules.CATALOGUE)
def test_each_catalogue_rule_traces_and_cites_its_source(name):
    found = getattr(symstep.rules, name)
    assert found.equations[-1].lhs.name == "w_next"
    assert "Matches" in found.__doc__
    assert pickle.loads(pickle.dumps(found)) is found


def stepped(function, grad, steps=1):
    p = torch.ones(len(grad))
    p.grad = torch.tensor(grad)
    optimizer = symstep.Optimizer([p], rule(function))
    for _ in range(steps):
        optimizer.step()
    return p.tolist()


@pytest.mark.parametrize(
    "guarded",
    [
        lambda g: symstep.where(abs(g) < math.inf, g, 0),
        lambda g: symstep.where(symstep.isfinite(g), g, 0),
        lambda g: symstep.where(~symstep.isfinite(g), 0, g),
        lambda g: symstep.where(~(abs(g) < 10), 0, g),
    ],
)
def test_a_guard_against_nan_is_not_simplified_away(guarded):
    assert stepped(lambda w, g, s: w - guarded(g), [2.0, math.inf, math.nan]) == [-1, 1, 1]


def test_diff_sees_through_named_equations():
    def penalised(w, g, s):
        s.square = w**2
        s.penalty = 3 * s.square
        return w - sympy.diff(s.penalty, w)

    assert stepped(penalised, [0.0]) == [-5]


def test_rules_called_from_one_rule_keep_their_state_apart():
    def both(w, g, s):
        first = symstep.rules.adam(w, g, s, lr=0.1)
        symstep.rules.lion(w, g, s)
        s.init(seen=0)
        s.seen = s.exp_avg
        return first

    assert stepped(both, [1.0], steps=2) == pytest.approx([0.8])
    assert [v.name for v in rule(both).trace().state][:3] == [
        "exp_avg",
        "exp_avg_sq",
        "lion_exp_avg",
    ]


def test_none_and_a_number_are_different_variants_of_a_keyword():
    limited = rule(lambda w, g, s, *, limit=None: w - (g if limit is None else limit))
    assert limited.trace(limit=None) is not limited.trace(limit=2.0)
