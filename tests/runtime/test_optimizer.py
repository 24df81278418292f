"""torch's optimizer contract."""

import math
import weakref

import numpy as np
import pytest
import torch
from support import (
    assert_close,
    assert_same,
    clones,
    give_gradients,
    parameters,
    params_of,
    run,
    snapshot,
    through_file,
)

import symstep
from symstep import rules
from symstep.runtime.backends import cache, choice


def twins(name="Adam", backend="auto", groups=lambda params: params, **settings):
    params = parameters()
    ours = getattr(symstep.optim, name)(groups(params), backend=backend, **settings)
    return ours, getattr(torch.optim, name)(groups(clones(params)), **settings)


def test_groups_have_their_own_hyperparameters_and_options(backend):
    def groups(params):
        own = {"lr": 0.1, "betas": (0.5, 0.6), "amsgrad": True, "weight_decay": 0.3, "name": "own"}
        return [{"params": params[:3]}, {"params": []}, {"params": params[3:], **own}]

    ours, theirs = twins(backend=backend, groups=groups)
    run(ours, theirs, steps=4)
    assert_close(params_of(ours), params_of(theirs))


def test_any_hyperparameter_may_change_on_any_step_without_a_recompile(backend):
    ours, theirs = twins("AdamW", backend, betas=[0.9, 0.99])
    run(ours, theirs)
    plan, kernels = ours.describe_step().plan, len(cache._loaded)
    for step in range(5):
        for optimizer in (ours, theirs):
            group = optimizer.param_groups[0]
            group.update(lr=np.float64(0.01 * step), eps=10.0**-step, weight_decay=step % 2)
            group["betas"] = (0.1 * step, 0.9)
        run(ours, theirs)
    assert (ours.describe_step().plan, len(cache._loaded)) == (plan, kernels)
    assert_close(params_of(ours), params_of(theirs))


def test_a_list_changed_in_place_is_noticed():
    ours, theirs = twins()
    betas = ours.param_groups[0]["betas"] = theirs.param_groups[0]["betas"] = [0.9, 0.99]
    run(ours, theirs, steps=2)
    betas[0] = 0.1
    run(ours, theirs)
    assert_close(params_of(ours), params_of(theirs))


def test_momentum_can_start_and_stop_in_the_middle_of_a_run(backend):
    ours, theirs = twins("SGD", backend, lr=0.1, dampening=0.5)
    for momentum in (0, 0, 0.9, 0.8, 0, 0.7):
        ours.param_groups[0]["momentum"] = theirs.param_groups[0]["momentum"] = momentum
        run(ours, theirs)
    assert_close(params_of(ours), params_of(theirs))


def test_tensor_hyperparameters_are_read_on_every_step(backend):
    def groups(params):
        return [{"params": params[:3]}, {"params": params[3:], "lr": 0.05}]

    ours, theirs = twins("AdamW", backend, groups)
    rate = ours.param_groups[0]["lr"] = torch.tensor([0.0], dtype=torch.float64)
    for value in (0.1, 0.0, 0.3):
        rate.fill_(value)
        theirs.param_groups[0]["lr"] = value
        run(ours, theirs)
    assert_close(params_of(ours), params_of(theirs))


def test_a_parameter_without_a_gradient_pauses_and_keeps_its_own_count(backend):
    ours, theirs = twins("NAdam", backend, lr=0.1, weight_decay=0.5)
    for missing in ([0, 4], [], [2, 3], range(5), [4], [4]):
        give_gradients(params_of(ours), params_of(theirs))
        for optimizer in (ours, theirs):
            for index in missing:
                params_of(optimizer)[index].grad = None
            optimizer.step()
    assert_close(params_of(ours), params_of(theirs))
    assert [ours.state[p]["step"].item() for p in params_of(ours)] == [4, 5, 4, 4, 2]


def test_groups_can_be_added_and_parameters_swapped(backend):
    ours, theirs = twins("Adam", backend)
    run(ours, theirs, steps=2)
    for optimizer in (ours, theirs):
        optimizer.add_param_group({"params": torch.ones(4, requires_grad=True), "lr": 0.5})
    run(ours, theirs)
    for optimizer in (ours, theirs):
        optimizer.param_groups[0]["params"][2] = torch.ones(6, requires_grad=True)
    run(ours, theirs)
    assert_close(params_of(ours), params_of(theirs))


def test_frozen_parameters_get_state_only_once_they_train():
    frozen, codes, live = torch.ones(3), torch.ones(3, dtype=torch.int8), parameters([(3,)])[0]
    optimizer = symstep.optim.Adam([frozen, codes, live], lr=0.5)
    live.grad = torch.ones(3)
    optimizer.step()
    assert list(optimizer.state) == [live]
    frozen.grad = torch.ones(3)
    optimizer.step()
    assert_close([frozen], [torch.full((3,), 0.5)])


def test_lazy_modules_are_bound_when_they_have_shapes():
    layer = torch.nn.LazyLinear(2)
    optimizer = symstep.optim.SGD(layer.parameters(), lr=1.0)
    optimizer.step()
    layer(torch.ones(3)).sum().backward()
    expected = layer.weight.detach() - 1
    optimizer.step()
    assert_close([layer.weight], [expected])


def test_the_closure_runs_first_with_gradients_on_and_hooks_fire_once():
    p = torch.ones(1, requires_grad=True)
    optimizer = symstep.optim.SGD([p], lr=0.25)
    calls = []
    optimizer.register_step_pre_hook(lambda *_: calls.append("before"))
    optimizer.register_step_post_hook(lambda *_: calls.append("after"))

    def closure():
        loss = p.square().sum()
        loss.backward()
        return loss

    with torch.no_grad():
        assert optimizer.step(closure).item() == 1
    assert (p.item(), calls) == (0.5, ["before", "after"])


def test_a_backward_pass_over_stale_weights_raises(backend):
    (p,) = parameters([(3,)])
    loss = p.square().sum()
    run(symstep.optim.SGD([p], backend=backend))
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_gradients_are_left_unchanged_and_not_kept_alive(backend):
    (p,) = parameters([(30,)])
    optimizer = symstep.optim.SGD([p], weight_decay=1, momentum=0.9, backend=backend)
    p.grad = torch.ones(30)
    optimizer.step()
    assert p.grad.eq(1).all()
    reference = weakref.ref(p.grad)
    optimizer.zero_grad()
    assert reference() is None


def test_state_that_is_replaced_moved_or_deleted_is_respected(backend):
    ours, theirs = twins("Adam", backend)
    edits = [
        lambda state, p: state[p].update(exp_avg=torch.ones(p.shape[::-1]).T),
        lambda state, p: state[p].update(step=torch.tensor(7.0, device="cpu")),
        lambda state, p: setattr(state[p]["exp_avg_sq"], "data", torch.ones_like(p)),
        lambda state, p: state.update({p: {k: v.clone() for k, v in state[p].items()}}),
        lambda state, p: state.pop(p),
        lambda state, p: state.clear(),
    ]
    for edit in edits:
        run(ours, theirs)
        for optimizer in (ours, theirs):
            edit(optimizer.state, params_of(optimizer)[-1])
        run(ours, theirs)
        assert_close(params_of(ours), params_of(theirs))
        assert_close(*([o.state[params_of(o)[-1]]["exp_avg_sq"]] for o in (ours, theirs)))


def test_a_buffer_assigned_before_the_first_step_counts_as_started():
    ours, theirs = twins("SGD", momentum=0.9)
    for optimizer in (ours, theirs):
        p = params_of(optimizer)[-1]
        optimizer.state[p]["momentum_buffer"] = torch.ones_like(p)
    run(ours, theirs)
    assert_close(params_of(ours), params_of(theirs))


@pytest.mark.parametrize("count", [2, 60])
def test_launches_do_not_grow_with_tensors_or_groups(count, device, monkeypatch):
    backend = "triton" if device.type == "cuda" else "numba"
    launcher, launches = choice.launcher_for(backend), []
    launch = launcher.launch
    monkeypatch.setattr(launcher, "launch", lambda *args: launches.append(launch(*args)))
    params = parameters([(n + 1,) * (n % 3) for n in range(count)])
    run(symstep.optim.LAMB([{"params": p, "lr": 0.1 / (n + 1)} for n, p in enumerate(params)]))
    assert len(launches) == 4


def test_works_when_built_and_first_stepped_in_inference_mode(backend):
    params = parameters()
    reference = torch.optim.Adam(clones(params))
    give_gradients(params, params_of(reference))
    with torch.inference_mode():
        ours = symstep.optim.Adam(params, backend=backend, flatten=True)
        ours.step()
    reference.step()
    run(ours, reference)
    assert_close(params, params_of(reference))
    sum(p.square().sum() for p in params).backward()


@pytest.mark.parametrize(
    ("settings", "error", "message"),
    [
        ({"weight_deacy": 0.1}, TypeError, "Did you mean `weight_decay`"),
        ({"lr": -1}, ValueError, "`lr`.*at least 0"),
        ({"lr": math.nan}, ValueError, "`lr` must be a number"),
        ({"lr": "1e-3"}, ValueError, "`lr` must be a number"),
        ({"lr": None}, ValueError, "`lr` must be a number"),
        ({"lr": torch.ones(2)}, ValueError, "1-element"),
        ({"betas": 0.9}, ValueError, "2 numbers"),
        ({"betas": (0.9, 0.9, 0.9)}, ValueError, "2 numbers"),
        ({"betas": (0.9, 1.0)}, ValueError, "below 1"),
        ({"maximize": "yes"}, ValueError, "must be a bool"),
        ({"backend": "cuda"}, ValueError, "`backend`"),
        ({"weight_format": "up"}, ValueError, "`weight_format`"),
        ({"state_format": "int3"}, ValueError, "`state_format`"),
        ({"seed": 0.5}, ValueError, "`seed`"),
    ],
)
def test_bad_settings_are_refused_for_the_optimizer_and_for_a_group(settings, error, message):
    with pytest.raises(error, match=message):
        symstep.Optimizer(parameters(), rules.lamb, **settings)
    optimizer = symstep.Optimizer(parameters(), rules.lamb)
    with pytest.raises(error, match=message):
        optimizer.add_param_group({"params": parameters(), **settings})
    assert (len(optimizer.param_groups), len(optimizer.state)) == (1, 0)


def test_a_keyword_without_a_default_is_required():
    needy = symstep.rule(lambda w, g, s, *, lr: w - lr * g)
    with pytest.raises(TypeError, match="needs a value for 'lr'"):
        symstep.Optimizer(parameters(), needy)
    assert symstep.Optimizer([{"params": parameters(), "lr": 1}], needy).param_groups[0]["lr"] == 1


def test_classes_refuse_unknown_keywords():
    with pytest.raises(TypeError, match=r"AdamW.*'momentum'"):
        symstep.optim.AdamW(parameters(), momentum=0.9)


@pytest.mark.parametrize(
    "spoil",
    [
        lambda o, p: o.param_groups[1].update(lr=math.nan),
        lambda o, p: o.param_groups[1].update(lr=torch.tensor(math.nan)),
        lambda o, p: o.param_groups[1].update(betas=None),
        lambda o, p: o.state[p].update(exp_avg=torch.zeros(2)),
        lambda o, p: setattr(p, "data", torch.zeros(4)),
        lambda o, p: setattr(p.grad, "data", torch.zeros(4)),
        lambda o, p: p.grad.untyped_storage().resize_(0),
    ],
)
def test_a_refused_step_writes_nothing(spoil):
    params = parameters([(5,)], torch.float64) + parameters([(6,)])
    optimizer = symstep.optim.Adam([{"params": p} for p in params])
    run(optimizer)
    spoil(optimizer, params[1])
    before = snapshot(optimizer)
    for _ in range(2):
        with pytest.raises(ValueError, match=r"\w"):
            optimizer.step()
    assert_same(snapshot(optimizer), before)


def test_groups_stay_the_users_own_and_may_come_from_anywhere():
    a, b = torch.ones(1, requires_grad=True), torch.ones(1, requires_grad=True)
    group = {"params": [a], "lr": 1.0}
    optimizer = symstep.optim.SGD(symstep.optim.Adam([group]).param_groups)
    optimizer.param_groups.append(optimizer.defaults | {"params": [b], "lr": 0.25})
    group["lr"] = 0.5
    a.grad, b.grad = torch.ones(1), torch.ones(1)
    optimizer.step()
    assert (a.item(), b.item()) == (0.5, 0.75)


@pytest.mark.parametrize(("key", "value"), [("weight_decay", 0.1), ("maximize", True)])
def test_a_setting_that_the_rule_would_ignore_is_refused(key, value):
    plain = symstep.rule(lambda w, g, s: w - g)
    with pytest.raises(ValueError, match=f"{key}={value}, which rule '<lambda>' would ignore"):
        symstep.Optimizer([{"params": parameters(), key: value}], plain)
    groups = [{"params": parameters(), "rule": plain}, {"params": parameters()}]
    run(optimizer := symstep.Optimizer(groups, rules.adamw, backend="torch", **{key: value}))
    optimizer.load_state_dict(optimizer.state_dict())
    run(optimizer)
    optimizer.param_groups[0][key] = value
    with pytest.raises(ValueError, match="would ignore"):
        optimizer.step()


@pytest.mark.parametrize("kind", [symstep.optim.Muon, symstep.optim.Lion, symstep.paddle.Adam])
def test_a_group_with_its_own_rule_takes_only_the_keywords_that_were_given(kind):
    groups = [{"params": parameters([(3, 3)])}, {"params": parameters(), "rule": rules.lamb}]
    group = kind(groups, 0.5).param_groups[1]
    assert {key: group[key] for key in rules.lamb.defaults} == rules.lamb.defaults | {"lr": 0.5}


@pytest.mark.parametrize("kind", [symstep.optim.AdamW, symstep.optim.Lion])
def test_omegaconfs_containers_work_as_lists_and_dicts(kind):
    settings = {"betas": [0.5, 0.6], "state_format": {"*": "int8"}}
    config, params = pytest.importorskip("omegaconf").OmegaConf.create(settings), parameters()
    optimizers = [
        kind(clones(params), seed=0, **settings),
        kind(clones(params), seed=0, **config),
        kind([{"params": clones(params), **config}], seed=0),
    ]
    optimizers[2].param_groups[0]["betas"] = config.betas
    run(*optimizers, steps=2)
    for optimizer in optimizers:
        assert_same(snapshot(optimizer), snapshot(optimizers[0]))
        assert through_file(optimizer.state_dict())["param_groups"][0]["betas"][1] == 0.6


def test_a_hyperparameter_may_change_how_large_a_state_has_to_be():
    @symstep.rule
    def adaptive(w, g, s, *, adapt=0.0):
        s.init(gain=1)
        if symstep.nonzero(adapt):
            s.gain = s.gain + adapt * g
        return w - s.gain

    p = torch.zeros(2)
    p.grad = torch.tensor([1.0, 2.0])
    optimizer = symstep.Optimizer([p], adaptive)
    for optimizer.param_groups[0]["adapt"] in (0.0, 1.0, 0.0):
        optimizer.step()
        optimizer.load_state_dict(optimizer.state_dict())
    assert p.tolist() == [-5, -7]


def test_a_question_about_a_difference_is_asked_again_when_a_value_changes():
    @symstep.rule
    def damped(w, g, s, *, pair=(1.0, 2.0), keep=0.5):
        return w - (keep * g if symstep.nonzero(1 - keep) else 10 * g)

    p = torch.zeros(1)
    p.grad = torch.ones(1)
    optimizer = symstep.Optimizer([p], damped, backend="torch")
    for keep in (0.5, 0.25, 1.0):
        optimizer.param_groups[0]["keep"] = keep
        optimizer.step()
    assert p.item() == -10.75
