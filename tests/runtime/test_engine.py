"""Preparing a step, launching it, and describing it."""

import pytest
import torch
from support import assert_close, assert_same, clones, give_gradients, parameters, run, snapshot

import symstep
from symstep import rules
from symstep.runtime.planning.plan import LaunchPlan


@pytest.mark.parametrize("replans", [False, True])
def test_preparing_changes_nothing_and_launching_reads_only_what_was_prepared(replans, backend):
    params = parameters()
    ours = symstep.optim.AdamW(params, lr=0.1, backend=backend)
    theirs = torch.optim.AdamW(twins := clones(params), lr=0.1)
    run(ours, theirs)
    give_gradients(params, twins)
    if replans:
        ours.state[params[2]]["exp_avg"] = ours.state[params[2]]["exp_avg"].clone()
    before = snapshot(ours)
    step = ours._engine.prepare(ours, {}, lambda p: p.grad)
    assert_same(snapshot(ours), before)
    ours.zero_grad()
    ours.param_groups[0]["lr"] = 5.0
    ours._engine.launch(step)
    theirs.step()
    assert_close(params, twins)


def test_a_gradient_that_arrives_while_a_bucket_is_planned_waits_for_its_own(monkeypatch):
    """In backward each device has a thread, and the others go on meanwhile."""

    def attach(*args):
        usual(*args)
        late.grad = torch.ones(2)

    usual, (early, late) = LaunchPlan.attach, (torch.zeros(2, requires_grad=True) for _ in range(2))
    monkeypatch.setattr(LaunchPlan, "attach", attach)
    optimizer, early.grad = symstep.optim.SGD([early, late], lr=1, backend="torch"), torch.ones(2)
    optimizer._engine.step(optimizer, {}, {early: early.grad}.get)
    assert (early.tolist(), late.tolist()) == ([-1, -1], [0, 0])
    optimizer._engine.step(optimizer, {}, {late: late.grad}.get)
    assert (early.tolist(), late.tolist()) == ([-1, -1], [-1, -1])


def test_a_description_has_the_idle_parameters_and_the_hidden_state():
    params = parameters([(3,), (5,)])
    optimizer = symstep.optim.SGD(params, momentum=0.9, backend="torch")
    assert optimizer.describe_step().plan is None
    give_gradients(params[:1])
    optimizer.step()
    step = optimizer.describe_step()
    assert [bound.param.shape for bound in step.bound_params] == [(3,), (5,)]
    assert (step.rules, step.options.backend) == ({"sgd": rules.sgd}, "torch")
    assert (len(step.plan.bound_params), step.state[params[0]]["step"]) == (1, 1)
    step.put_state(step.bound_params[0], step.state[params[0]] | {"momentum_buffer": torch.ones(3)})
    assert_same(optimizer.state[params[0]], {"momentum_buffer": torch.ones(3)})


def test_a_description_chooses_a_seed_only_when_asked():
    optimizer = symstep.optim.SGD(parameters([(3,)], torch.bfloat16))
    step = optimizer.describe_step()
    assert step.groups[0]["seed"] is None
    step.choose_seeds()
    assert optimizer.param_groups[0]["seed"] == 0
