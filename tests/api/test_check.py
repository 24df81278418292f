"""`symstep check`, and the blame for a step that would not be finite."""

import linecache

import pytest
import sympy
import torch
from support import assert_same, clones, give_gradients, parameters, params_of, snapshot
from sympy import log, sqrt
from sympy.codegen.cfunctions import fma

import symstep
from symstep import norm, rules, where
from symstep.cli import main
from symstep.rules.language import nodes
from symstep.runtime.backends.numba import launcher
from symstep.runtime.backends.torch import pure
from symstep.runtime.modes import live
from symstep.runtime.modes.debug import NonFiniteError, require_finite_step
from symstep.workbench.check import exact


@symstep.rule
def no_epsilon(w, g, s, *, lr=0.1):
    s.unused = where(norm(g) > 0, log(norm(g)), 0)
    s.v = 0.9 * s.v + g**2
    s.u = g / sqrt(s.v)  # blamed
    return w - lr * s.u * sympy.tanh(s.unused)


@symstep.rule
def fourth_power(w, g, s, *, lr=0.1):
    s.quartic = g**4  # blamed
    s.size = sqrt(sqrt(s.quartic))
    return w - lr * g / (s.size + 1e-8)


@symstep.rule
def cancelling(w, g, s):
    s.shifted = 1 + g
    s.back = s.shifted - 1  # blamed
    s.m = s.m + s.back
    return w - s.m


@symstep.rule
def relative(w, g, s, *, lr=0.1):
    s.share = g / norm(w)  # blamed
    return w - lr * s.share


@symstep.rule
def by_rate(w, g, s, *, lr=0.1, loss=symstep.step_input()):
    s.z = s.z + loss * g / lr  # blamed
    return w - lr**2 * s.z


def is_marked(location):
    return location.file == __file__ and "# blamed" in linecache.getline(*location)


@pytest.mark.parametrize(
    ("rule", "cases", "problem"),
    [
        (no_epsilon, ["zero gradients", "zero weights and gradients"], "first in a division"),
        (fourth_power, ["large gradients (1e15)"], "overflows"),
        (cancelling, ["tiny gradients (1e-15)"], "loses its digits"),
        (relative, ["zero weights", "zero weights and gradients"], "NaN or infinity"),
        (by_rate, ["lr = 0"], "NaN or infinity"),
    ],
    ids=lambda value: getattr(value, "name", ""),
)
def test_the_first_line_to_fail_is_named(rule, cases, problem):
    report = symstep.check(rule, backends=["torch"])
    assert not report
    assert [finding.case for finding in report.findings] == cases
    for finding in report.findings:
        assert is_marked(finding.location)
        assert problem in finding.problem


@pytest.mark.parametrize("name", rules.CATALOGUE)
def test_the_catalogue_passes_or_says_why_not(name):
    rule = rules.CATALOGUE[name]
    findings = symstep.check(rule, backends=["torch"], shapes=[(2, 2)]).findings
    if rule is rules.prodigy:
        (finding,) = findings
        assert finding.equation.startswith("exp_avg_sq =")
        assert "underflows" in finding.problem
        assert "underflows" in rule.__doc__
    else:
        assert not findings


def test_every_function_has_an_exact_value_that_torch_agrees_with():
    @symstep.rule
    def everything(w, g, s):
        s.x = 0.3 + sympy.tanh(g) / 8
        for function in nodes.FUNCTIONS:
            name = function.__name__
            x = s.x + 1 if name in ("acosh", "acoth", "asec", "acsc") else s.x
            second = [0.125] * (name in ("Mod", "Min", "Max", "atan2", "hypot"))
            s.init(**{name: 1})
            setattr(s, name, where(symstep.isfinite(g), function(x, *second), getattr(s, name)))
        return w

    assert symstep.check(everything, backends=["torch"], shapes=[(1,)])


def test_a_back_end_that_goes_wrong_is_named(monkeypatch):
    @symstep.rule
    def plain(w, g, s):
        return w - g  # blamed

    monkeypatch.setattr(launcher.Launcher, "launch", lambda self, kernel: None)
    finding, *_ = symstep.check(plain, backends=["torch", "numba"]).findings
    assert finding.backends == ("numba",)
    assert is_marked(finding.location)


def test_the_command_checks_every_back_end_and_gives_a_status(tmp_path, capsys):
    file = tmp_path / "mine.py"
    file.write_text(
        "from symstep import rule\n@rule\ndef mine(w, g, s, *, eps=0.0):\n"
        "    s.u = g / (abs(g) + eps)\n    return w - s.u\n"
    )
    assert main(["check", f"{file}:mine"]) == 1
    text = capsys.readouterr().out
    assert f"{file}:4: `u = " in text
    assert "on torch, numba" in text
    assert main(["check", f"{file}:mine", "--set", "eps=1e-8", "--backend", "numba"]) == 0
    assert main(["check", f"{file}:mine", "--shape", "0"]) == 2


def blame_for(optimizer):
    before = snapshot(optimizer)
    with pytest.raises(NonFiniteError) as raised:
        require_finite_step(optimizer, {})
    assert_same(snapshot(optimizer), before)
    return raised.value


def test_a_step_is_blamed_on_its_parameter_and_line():
    params = parameters([(3,), (2, 2)])
    optimizer = symstep.Optimizer(list(zip("ab", params, strict=True)), no_epsilon, backend="torch")
    give_gradients(params)
    require_finite_step(optimizer, {})
    params[1].grad[0, 1] = 0
    error = blame_for(optimizer)
    assert is_marked(error.fault.location)
    assert "parameter 'b', `u = g/sqrt(v)`" in str(error)


@symstep.rule
def decomposed(w, g, s):
    return w - symstep.call(lambda x: torch.linalg.svd(x).U, g + w, shape=w.shape)


@pytest.mark.parametrize(
    "rule",
    [rules.clipped(rules.adam), rules.adafactor, rules.muon, decomposed],
    ids=lambda rule: rule.name,
)
@pytest.mark.parametrize("culprit", ["gradient", "weight"])
def test_a_bad_input_is_traced_to_its_own_parameter(rule, culprit):
    params = parameters([(2, 2)] * 3)
    optimizer = symstep.Optimizer(params, rule, backend="torch")
    give_gradients(params)
    (params[1].grad if culprit == "gradient" else params[1].data)[0, 0] = torch.nan
    assert f"parameter 1 of group 0, the {culprit} is not finite" in str(blame_for(optimizer))


def test_a_bad_weight_is_named_even_if_the_rule_leaves_it_alone():
    param = torch.tensor([torch.nan])
    param.grad = torch.ones(1)
    optimizer = symstep.Optimizer([param], symstep.rule(lambda w, g, s: w), backend="torch")
    assert "the weight is not finite" in str(blame_for(optimizer))


def test_a_half_weight_that_would_overflow_is_blamed():
    param = torch.full((2,), 60000.0, dtype=torch.float16)
    param.grad = -param
    optimizer = symstep.Optimizer([param], rules.sgd, lr=1.0, backend="torch")
    assert "leaves the range of torch.float16" in str(blame_for(optimizer))


def test_rows_that_a_lazy_step_skips_are_not_blamed():
    @symstep.rule
    def signed(w, g, s):
        return w - g / abs(g)

    param = torch.ones(3, 2)
    param.grad = torch.tensor([[0.0, 0], [1, 2], [0, 0]]).to_sparse(1)
    require_finite_step(symstep.Optimizer([param], signed, lazy=True, backend="torch"), {})
    blame_for(symstep.Optimizer([param], signed, backend="torch"))


def test_the_debug_option_blames_a_line_and_writes_nothing():
    @symstep.rule
    def careless(w, g, s):
        s.v = 0.5 * s.v + g**2
        s.ratio = g / s.v
        return w - s.ratio

    params = [torch.ones(2, 40), torch.ones(3, dtype=torch.complex64)]
    optimizer = symstep.Optimizer(
        params, careless, debug=True, state_format="int8", backend="torch"
    )
    params[0].grad = torch.ones(2, 40)
    optimizer.step()
    params[0].grad, params[1].grad = torch.zeros(2, 40), torch.zeros_like(params[1])
    with pytest.raises(FloatingPointError, match=r"test_check.py:\d+.*parameter 1.*`ratio = "):
        optimizer.step()
    assert optimizer.state[params[0]]["step"] == 1


@pytest.mark.parametrize("faulty_rank", [1, 2])
def test_a_mistake_in_the_branch_for_one_rank_is_not_passed_over(faulty_rank):
    def branching(w, g, s):
        return w - (g.t() if w.ndim == faulty_rank else g)

    with pytest.raises(symstep.RuleError, match=r"Use `x\.T`"):
        symstep.check(symstep.rule(branching), backends=["torch"])


@pytest.mark.parametrize(
    "others",
    [
        [rules.prodigy],
        [rules.clipped(rules.sgd), rules.clipped(rules.prodigy), rules.clipped(rules.muon)],
    ],
    ids=["one", "several"],
)
def test_debug_takes_rules_with_different_model_reductions(others, device):
    def optimizer(params, **options):
        groups = [
            {"params": [p], "rule": r} for p, r in zip(params, [rules.adamw, *others], strict=False)
        ]
        return symstep.Optimizer(groups, rules.adamw, backend="torch", **options)

    params = parameters([(3, 4)] * (1 + len(others)))
    careful, plain = optimizer(params, debug=True), optimizer(clones(params))
    for _ in range(2):
        give_gradients(params, params_of(plain))
        foreseen = pure.run(list(live.jobs_of(careful.describe_step(), {}).values()))
        careful.step(), plain.step()
        torch.testing.assert_close([result.weight for result in foreseen], params)
    assert_same(snapshot(careful), snapshot(plain))


def test_a_keyword_with_no_default_is_given_a_value_in_its_range():
    @symstep.rule
    def decaying(w, g, s, *, beta: symstep.Decay):
        return w - g / (1 - beta)

    assert symstep.check(decaying, backends=["torch"])
    assert "class Decaying" in symstep.export(decaying)


def test_a_function_that_mpmath_lacks_is_evaluated_by_its_formula():
    assert exact._named(fma, 3)(2, 3, 4) == 10
