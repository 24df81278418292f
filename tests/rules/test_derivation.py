"""Rules made from rules, checked against torch's optimizers and against rules written in full."""

import pickle
import sys

import pytest
import torch
from support import assert_close, clones, parameters, python, run
from sympy import Eq, Function, Max, sign, sqrt, symbols, tanh

import symstep
from symstep import Rule, RuleError, descend, rule
from symstep.cli import main
from symstep.rules import adam, adamw, cautious, clipped, ema, graft, lamb, lion, muon, sgd

w, g, m, t, lr, mu, eps, exp_avg_sq = symbols("w g m t lr mu eps exp_avg_sq")
HEAVY = Rule("heavy", [Eq(m, mu * m + g), Eq(w, w - lr * m)], lr=0.01, mu=0.9)


def assert_trains_as(ours, theirs, **settings):
    """`theirs` is a rule, or makes a torch optimizer."""
    params = parameters([(5,), (3, 4)], torch.float64)
    twins = clones(params)
    is_rule = isinstance(theirs, Rule)
    other = symstep.Optimizer(twins, theirs, backend="torch") if is_rule else theirs(twins)
    run(symstep.Optimizer(params, ours, backend="torch", **settings), other, steps=5)
    assert_close(params, twins)


def lion_but(squash, beta2=0.99):
    @rule
    def written_out(w, g, s, *, lr=1e-4):
        s.direction = squash(0.9 * s.m + 0.1 * g)
        s.m = beta2 * s.m + (1 - beta2) * g
        return descend(lr * s.direction)

    return written_out


def test_replacing_the_decay_turns_adam_into_adamw(backend):
    params = parameters([(5,), (3, 4)])
    twins, derived = clones(params), adam.replace(decay=lambda lr, w, shrink=0.1: lr * shrink * w)
    ours = symstep.Optimizer(params, derived, backend=backend, shrink=0.3, lr=0.1)
    run(ours, torch.optim.AdamW(twins, weight_decay=0.3, lr=0.1), steps=3)
    assert_close(params, twins)


def test_a_replacement_may_keep_state_of_its_own():
    def update(s, lr, exp_avg, exp_avg_sq, correction1, correction2, eps):
        s.most = Max(s.most, exp_avg_sq)
        return lr * exp_avg / correction1 / (sqrt(s.most / correction2) + eps)

    derived = adam.replace(update=update)
    assert_trains_as(derived, lambda p: torch.optim.Adam(p, amsgrad=True))


def test_any_equation_has_a_previous_value():
    derived = sgd.replace(update=lambda update, update_prev: 0.9 * update_prev + update)
    assert_trains_as(derived, lambda p: torch.optim.SGD(p, momentum=0.9))


def test_bare_equations_take_expressions():
    derived = HEAVY.replace(w_next=w - lr * (g + mu * m))
    assert_trains_as(derived, lambda p: torch.optim.SGD(p, 0.01, momentum=0.9, nesterov=True))


def test_an_equation_that_the_defaults_leave_out_can_be_replaced():
    derived = sgd.replace(momentum_buffer=g)
    assert_trains_as(derived, torch.optim.SGD, momentum=0.9)
    assert derived.trace(momentum=0.9).state == ()


def test_the_new_weight_can_be_replaced_after_descend():
    derived = adamw.replace(w_next=lambda w, update: w - update)
    assert_trains_as(derived, torch.optim.Adam)


def test_a_substituted_keyword_reaches_the_rules_own_questions_and_is_gone():
    derived = sgd.subs(momentum=0.9, nesterov=True)
    assert_trains_as(derived, lambda p: torch.optim.SGD(p, momentum=0.9, nesterov=True))
    with pytest.raises(TypeError, match="momentum"):
        symstep.Optimizer(parameters(), derived, momentum=0.5)


def test_a_keyword_can_become_a_schedule():
    def scheduled(params):
        optimizer, steps = torch.optim.SGD(params), iter(range(1, 9))
        optimizer.register_step_pre_hook(
            lambda *_: optimizer.param_groups[0].update(momentum=1 - 1 / (next(steps) + 1))
        )
        return optimizer

    assert_trains_as(sgd.subs(momentum=1 - 1 / (t + 1)), scheduled)


def test_substitutions_of_each_kind():
    assert_trains_as(adam.subs(g=-g), lambda p: torch.optim.Adam(p, maximize=True))
    assert_trains_as(adam.subs(eps, 100 * eps), lambda p: torch.optim.Adam(p, eps=1e-6))
    assert_trains_as(lion.subs({sign: tanh}, beta2=0.5), lion_but(tanh, 0.5))
    plain = adam.subs(correction1=1, correction2=1, beta1=0, beta2=0.99)
    assert_trains_as(plain, lambda p: torch.optim.RMSprop(p, lr=1e-3))
    by_expression = adam.subs({sqrt(exp_avg_sq): exp_avg_sq}, correction2=1)
    assert_trains_as(by_expression, adam.subs({sqrt: lambda x: x}, correction2=1))
    assert not by_expression.equations[-2].has(sqrt(by_expression.equations[1].lhs))


def test_substitutions_are_made_at_once():
    first, second = symbols("correction1 correction2")
    swapped = adam.subs({first: second, second: first})
    assert_trains_as(swapped, adam.replace(correction1=1 - 0.999**t, correction2=1 - 0.9**t))


@pytest.mark.parametrize(
    "wrap",
    [clipped, cautious, lambda x: ema(clipped(x)), lambda x: graft(adam, x)],
    ids=["clipped", "cautious", "stacked", "graft"],
)
def test_names_keep_their_meaning_inside_a_wrapper(wrap):
    derived = lion.replace(
        direction=lambda g, exp_avg_prev, beta1: tanh(beta1 * exp_avg_prev + (1 - beta1) * g)
    )
    assert_trains_as(wrap(derived), wrap(lion_but(tanh)))


def test_a_wrappers_equations_can_be_replaced():
    assert_trains_as(clipped(adam).replace(clip=1), torch.optim.Adam)
    latest = ema(sgd).replace(ema=lambda w_next: w_next)
    assert str(clipped(latest).equations[-1].rhs) == "w_next"


def test_derived_rules_can_be_derived_from():
    twice = lamb.replace(trust=lambda trust: 2 * trust).replace(trust=lambda trust: trust / 2)
    assert_trains_as(twice, lamb)


def test_one_assignment_of_several_is_named_as_it_is_shown():
    change = symstep.difference(muon, muon.replace(x_3=lambda x_2: x_2))
    assert change.added == ["x_3 = x_2"]


def test_names_differ_between_variants_and_agree_between_processes():
    variants = [adam, adam.subs(eps=0), adam.subs(eps=1), adam.replace("mine", update=g)]
    groups = [{"params": parameters([(2,)]), "rule": variant} for variant in variants]
    names = [x["rule"] for x in symstep.Optimizer(groups, adam, backend="torch").param_groups]
    assert len(set(names)) == 4
    assert names[-1] == "mine"
    program = "import symstep; print(symstep.rules.adam.subs(eps=0).name)"
    assert python("-c", program).stdout.strip() == names[1]


def test_derived_rules_pickle():
    derived = cautious(lion.subs({sign: tanh}).replace(update=lambda update, k=2.0: k * update))
    restored = pickle.loads(pickle.dumps(derived))
    assert restored.name == derived.name
    assert_trains_as(restored, derived)


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda: adam.replace(exp_agv=g), "no equation `exp_agv`. Did you mean `exp_avg`"),
        (lambda: adam.replace(exp_avg=mu * g), "`mu` is not known.*new keyword"),
        (lambda: adam.replace(exp_avg=exp_avg_sq), "`exp_avg_sq` is not known at this point"),
        (lambda: adam.replace(exp_avg=lambda typo_prev: typo_prev), "never assigned"),
        (lambda: adam.replace(exp_avg="g + 1"), "expected one number"),
        (lambda: adam.replace(exp_avg=Function("f")(g)), "unknown function"),
        (lambda: adam.replace(exp_avg=lambda g: g if g > 0 else 0), "Python's `if`"),
        (lambda: adam.replace(exp_avg=lambda *x: 1), "names what it reads"),
        (lambda: adam.replace(), "say what to change"),
        (lambda: sgd.replace(momentum_buffer=mu), "`mu` is not known"),
        (lambda: adam.subs(epss=0), "no equation contains `epss`. Did you mean `eps`"),
        (lambda: symstep.rules.sgld.subs(t=2 * t), "no equation contains `t`"),
        (lambda: adam.subs({tanh: sign}), "no equation contains `tanh`"),
        (lambda: adam.subs({symstep.norm: symstep.rms}), "Give a call"),
        (lambda: adam.subs({sqrt: 2}), "needs a function"),
        (lambda: adam.subs(lr=-1), "at least 0"),
        (lambda: adam.subs(beta1=2), "below 1"),
        (lambda: adam.subs(betas=t), "takes 2"),
        (lambda: adam.subs(amsgrad=g), "must be a bool"),
        (lambda: adam.subs(w=2 * w), "Use `replace`"),
        (lambda: adam.subs(1, 2, 3), "write `rule.subs"),
    ],
)
def test_mistakes_are_reported_at_the_users_line(mistake, message):
    with pytest.raises(RuleError, match=message) as raised:
        mistake()
    assert raised.value.location == (__file__, mistake.__code__.co_firstlineno)


def test_a_changed_equation_is_blamed_on_the_line_that_changed_it():
    line, derived = sys._getframe().f_lineno, adam.replace(exp_avg=g)
    assert derived.trace().assignments[0].location == (__file__, line)


def test_a_difference_has_only_what_differs():
    change = symstep.difference(adam, adamw)
    assert change.removed == [
        "keyword weight_decay = 0",
        "keyword decoupled_weight_decay = False",
        "w_next = w - update",
    ]
    assert change.added[0] == "keyword weight_decay = 0.01"
    assert [line.split()[0] for line in change.added[1:]] == ["decay", "w_next"]
    assert r"{\color{blue} {{}= \eta \, \lambda \, w_{t-1}}}" in change._repr_latex_()
    assert not symstep.difference(adam, adam.replace(update=lambda update: update))


def test_diff_gives_each_rule_its_settings(capsys):
    assert main(["diff", "sgd", "adam", "--set", "momentum=0.9", "--set", "amsgrad=true"]) == 0
    text = capsys.readouterr().out
    assert text.startswith("--- sgd\n+++ adam\n")
    assert "\n- momentum_buffer = " in text
    assert "\n+ max_exp_avg_sq = " in text
    assert main(["diff", "sgd", "adam", "--set", "momentun=0.9"]) == 2
    assert "Did you mean `momentum`" in capsys.readouterr().err
