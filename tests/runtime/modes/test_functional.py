"""The pure function, and `differentiable=True`."""

import re
import runpy

import pytest
import sympy
import torch
from support import ROOT, assert_close, assert_same, clones, parameters, snapshot
from torch.func import grad, jacfwd, vmap

import symstep
from symstep import call, matmul, rules, transpose, where

SHAPES = [(), (0, 3), (5,), (4, 3), (2, 3, 1, 2)]
WRAPPED = [
    rules.clipped(rules.lookahead(rules.ema(rules.adam))),
    rules.cautious(rules.graft(rules.adam, rules.sgd)),
    rules.adaptively_clipped(rules.centralised(rules.sgd)),
]
EVERY_RULE = [*rules.CATALOGUE.values(), *WRAPPED]


@symstep.rule
def polyak(w, g, s, *, loss=symstep.step_input(), least=0.0):
    return w - (loss - least) / symstep.total(g**2, over="model") * g


def name_of(rule):
    return getattr(rule, "name", None)


def shapes_for(rule):
    return SHAPES[3:] if "muon" in rule.name else SHAPES


@pytest.mark.parametrize("rule", [*EVERY_RULE, polyak], ids=name_of)
def test_it_steps_as_the_optimizer_does_and_changes_nothing(rule):
    params = parameters(shapes_for(rule))
    optimizer = symstep.Optimizer(params, rule, backend="torch", seed=3)
    step, inputs = symstep.functional(rule, seed=3), dict.fromkeys(rule.inputs, 0.7)
    weights = [p.detach().clone() for p in params]
    state = step.init(weights)
    for t in range(3):
        gradients = [torch.randn_like(w) for w in weights]
        gradients[-1] = None if t == 1 else gradients[-1]
        for param, gradient in zip(params, gradients, strict=True):
            param.grad = gradient
        optimizer.step(**inputs)
        given = weights, gradients, state
        before = torch.utils._pytree.tree_map_only(torch.Tensor, torch.clone, given)
        weights, state = step(*given, **inputs)
        assert_same(given, before)
    assert_close(weights, params)
    for entry, param in zip(state, params, strict=True):
        if param.numel():
            torch.testing.assert_close(entry, optimizer.state[param])


def test_it_takes_sparse_gradients_and_complex_weights():
    params = [torch.randn(4, 3), torch.randn(5, dtype=torch.complex64)]
    gradients = [torch.randn(4, 3).relu(), torch.randn_like(params[1])]
    step = symstep.functional(rules.adam)
    found, _ = step(params, [gradients[0].to_sparse(), gradients[1]], step.init(params))
    params[0].grad, params[1].grad = gradients
    torch.optim.Adam(params).step()
    torch.testing.assert_close(found, params)


@pytest.mark.parametrize("rule", EVERY_RULE, ids=name_of)
def test_derivatives_are_finite_at_zero_weights_and_gradients(rule):
    w, g = (torch.zeros(4, 3, requires_grad=True) for _ in range(2))
    numbers = {k: v for k, v in rule.defaults.items() if type(v) is float}
    numbers = {k: torch.tensor(v, requires_grad=True) for k, v in numbers.items()}
    step = symstep.functional(rule, **numbers)
    weight, state = step(w, g, step.init(w))
    weight, state = step(weight, g, state)
    found = torch.autograd.grad(weight.sum(), [w, g, *numbers.values()], allow_unused=True)
    assert all(x.isfinite().all() for x in found if x is not None)


def test_the_slope_at_a_zero_second_moment_is_the_true_one():
    step, w = symstep.functional(rules.adam, lr=0.1, eps=1e-3), torch.ones(3).double()
    slope = grad(lambda g: step(w, g, step.init(w))[0].sum())(torch.zeros_like(w))
    assert_close([slope], [torch.full_like(w, -0.1 / 1e-3)])  # Of -lr * g / (|g| + eps).


def test_an_untaken_arm_adds_nothing_to_any_derivative():
    @symstep.rule
    def guarded(w, g, s, *, lr=0.5):
        return w - where(g > 0, lr * w * sympy.log(g) / sympy.sqrt(g), lr * g)

    step = symstep.functional(guarded)

    def moved(w, g, lr):
        return step(w, g, {}, lr=lr)[0]

    args = [torch.tensor(x).double().requires_grad_() for x in ([1, 2, 3], [-1, 4, -0.5], 0.5)]
    assert torch.autograd.gradcheck(moved, args, check_forward_ad=True)
    assert torch.autograd.gradgradcheck(moved, args)
    at_zero = jacfwd(moved, 1)(args[0], torch.zeros(3).double(), args[2])
    assert_same(at_zero, -0.5 * torch.eye(3).double())


@pytest.mark.parametrize(
    ("rule", "options"),
    [(rules.clipped(rules.lamb), {}), (rules.adafactor, {}), (rules.muon, {"precision": None})],
    ids=name_of,
)
def test_derivatives_agree_with_finite_differences(rule, options):
    step = symstep.functional(rule, **options)

    def two_steps(w, g, lr):
        w, state = step(w, g, step.init(w), lr=lr)
        return step(w, g * w, state, lr=lr)[0]

    args = [*parameters([(3, 2), (3, 2)], torch.float64), torch.tensor(0.1).double()]
    assert torch.autograd.gradcheck(two_steps, [x.requires_grad_() for x in args], fast_mode=True)


@pytest.mark.parametrize("rule", [rules.clipped(rules.lamb), rules.soap, rules.sgld], ids=name_of)
def test_vmap_steps_a_population_with_its_own_rates(rule):
    step = symstep.functional(rule)

    def one(weights, gradients, state, lr):
        return step(weights, gradients, state, lr=lr)

    def random():
        return {"a": torch.randn(2, 3, 3).double(), "b": torch.randn(2, 4).double()}

    def member(tree, n):
        return torch.utils._pytree.tree_map(lambda x: x[n], tree)

    weights, rates = random(), torch.tensor([0.1, 0.3]).double()
    state = vmap(step.init)(weights)
    for _ in range(2):
        given = weights, random(), state, rates
        weights, state = vmap(one)(*given)
        for n in range(2):
            torch.testing.assert_close(member((weights, state), n), one(*member(given, n)))


@symstep.rule
def periodic_product(w, g, s):
    s.gram = where(sympy.Eq(sympy.Mod(s.t, 2), 0), s.gram + matmul(g, transpose(g)), s.gram)
    return w - 0.1 * (g + matmul(s.gram, g))


@symstep.rule
def late_call(w, g, s):
    return w - 0.1 * where(s.t > 2, call(torch.tril, g, shape=w.shape), g)


@pytest.mark.parametrize(
    ("rule", "options"),
    [(periodic_product, {}), (late_call, {}), (rules.soap, {"precondition_frequency": 2})],
    ids=name_of,
)
def test_vmap_lets_each_member_take_the_branch_of_its_own_step(rule, options):
    step, members = symstep.functional(rule, **options), []
    w = torch.randn(3, 4).double()  # Not square, or the choice of a Gram matrix would be fused.
    state = step.init(w)
    for _ in range(4):
        members.append((w, torch.randn_like(w), state))
        w, state = step(*members[-1])

    def stacked(trees):
        return torch.utils._pytree.tree_map(lambda *leaves: torch.stack(leaves), *trees)

    def with_slope(w, g, state):
        return step(w, g, state), grad(lambda g: step(w, g, state)[0].square().sum())(g)

    expected = stacked([with_slope(*member) for member in members])
    torch.testing.assert_close(vmap(with_slope)(*stacked(members)), expected)


def test_views_match_the_optimizers():
    (param,), step = parameters([(3,)]), symstep.functional(rules.schedule_free_sgd)
    optimizer = symstep.Optimizer([param], step.rule, backend="torch")
    w, state = param.detach().clone(), {}
    for _ in range(3):
        param.grad = torch.randn(3)
        optimizer.step()
        w, state = step(w, param.grad, state)
    optimizer.eval()
    assert_close([step.view("eval", w, state)], [param])


@pytest.mark.parametrize(
    ("arguments", "keywords", "message"),
    [
        (([torch.ones(2)], [torch.ones(3)], None), {}, r"of shape \[2\]"),
        (([torch.ones(2)], [], None), {}, "arranged as the weights"),
        ((torch.ones(2), torch.ones(2), {"exp_avg": torch.ones(3)}), {}, "`exp_avg` has the shape"),
        ((torch.ones(2).long(), None, None), {}, "tensor of floats"),
        ((torch.ones(2), None, None), {"lrr": 1}, "Did you mean `lr`"),
        ((torch.ones(2), None, None), {"lr": -1}, "at least 0"),
    ],
)
def test_mistakes_are_named(arguments, keywords, message):
    with pytest.raises((ValueError, TypeError), match=message):
        symstep.functional(rules.adam)(*arguments, **keywords)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("SGD", {"weight_decay": 0.1}),  # With momentum, torch cuts the graph at its first buffer.
        ("AdamW", {"amsgrad": True}),
        ("RMSprop", {"momentum": 0.5}),
        ("Adagrad", {"initial_accumulator_value": 0.25}),
        ("Adadelta", {}),
    ],
)
def test_differentiable_classes_have_torchs_derivatives(name, options, request):
    torch.set_default_dtype(torch.float64)  # Else torch corrects Adam's bias in float32.
    request.addfinalizer(lambda: torch.set_default_dtype(torch.float32))
    leaves = parameters([(3, 2), (3, 2)], torch.float64)

    def derivatives(module):
        start, target = clones(leaves)
        param = start.clone()
        optimizer = getattr(module, name)([param], lr=0.1, differentiable=True, **options)
        param.grad = target * start
        optimizer.step()
        return [param, *torch.autograd.grad(param.square().sum(), [start, target])]

    assert_close(derivatives(symstep.optim), derivatives(torch.optim))


@pytest.mark.filterwarnings("error")
def test_differentiable_steps_reach_a_tensor_rate_through_state_and_a_checkpoint():
    def train(start, lr):
        param = start.clone()
        optimizer = symstep.optim.Adam([param], lr=lr, differentiable=True)
        for _ in range(3):
            param.grad = param.clone() ** 3
            optimizer.step()
            assert optimizer.state_dict()["state"][0].keys() == {"step", "exp_avg", "exp_avg_sq"}
        return param

    args = [*parameters([(3,)], torch.float64), torch.tensor(0.1).double().requires_grad_()]
    assert torch.autograd.gradcheck(train, args, fast_mode=True)


def test_a_differentiable_step_refuses_a_leaf_before_it_writes():
    first, leaf = parameters([(2,), (2,)])
    optimizer = symstep.optim.Adam([first := first.clone(), leaf], differentiable=True)
    first.grad, leaf.grad = torch.ones(2, 2)
    before = snapshot(optimizer)
    with pytest.raises(RuntimeError, match="parameter 1 of group 0 cannot be a leaf"):
        optimizer.step()
    assert_same(snapshot(optimizer), before)


def test_the_example_tunes_its_rate(capsys):
    runpy.run_path(str(ROOT / "examples/hypergradient.py"))
    first, *_, last = map(float, re.findall(r"loss (\S+)", capsys.readouterr().out))
    assert last < first / 4
