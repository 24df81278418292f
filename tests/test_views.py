import copy

import pytest
import torch
from support import (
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
from symstep import RuleError, rules


def trained(rule=rules.schedule_free_adamw, dtype=torch.bfloat16, **settings):
    optimizer = symstep.Optimizer(parameters(dtype=dtype), rule, lr=0.1, **settings)
    run(optimizer, steps=3)
    return optimizer


def test_a_view_is_restored_exactly_and_changes_no_state(backend):
    optimizer = trained(rules.ema(rules.adamw), backend=backend, ema_decay=0.5)
    before = snapshot(optimizer)

    def step_inside():
        with optimizer.view("ema"):
            for p in params_of(optimizer):
                assert_same(p, optimizer.state[p]["ema"].to(p.dtype))
            optimizer.step()

    with pytest.raises(RuntimeError, match="inside the view 'ema'"):
        step_inside()
    assert_same(snapshot(optimizer), before)


def test_views_nest_and_leave_groups_that_lack_them_alone():
    a, b = parameters([(4,), (4,)])
    groups = [{"params": a}, {"params": b, "rule": rules.sgd}]
    optimizer = symstep.Optimizer(groups, rules.ema(rules.schedule_free_sgd))
    run(optimizer, steps=3)
    training = clones([a, b])
    optimizer.eval()
    evaluated = clones([a, b])
    with optimizer.view("ema"):
        assert_same([a, b], [optimizer.state[a]["ema"], training[1]])
    optimizer.eval()
    assert_same([a, b], evaluated)
    optimizer.train()
    assert_same([a, b], training)
    assert not torch.equal(evaluated[0], training[0])


def test_train_and_eval_do_nothing_for_other_rules_and_unknown_views_are_named():
    optimizer = trained(rules.ema(rules.adamw))
    before = snapshot(optimizer)
    optimizer.eval()
    assert_same(snapshot(optimizer), before)
    with pytest.raises(ValueError, match="have: 'ema'"), optimizer.view("emma"):
        pass


@pytest.mark.parametrize("model_first", [True, False])
@pytest.mark.parametrize("view", ["ema", "eval"])
def test_a_checkpoint_taken_inside_a_view_resumes_exactly(view, model_first):
    rule = rules.ema(rules.schedule_free_adamw)
    first = trained(rule)
    with first.view(view):
        weights, checkpoint = through_file([params_of(first), first.state_dict()])
        twin = copy.deepcopy(first)
    twin.train() if view == "eval" else twin._show(None)
    second = symstep.Optimizer(
        clones(weights) if model_first else parameters(dtype=torch.bfloat16), rule
    )
    second.load_state_dict(checkpoint)
    if not model_first:
        torch._foreach_copy_([p.data for p in params_of(second)], weights)
    if view == "eval" or not model_first:
        assert_same(params_of(second), weights)
        give_gradients(params_of(second))
        with pytest.raises(RuntimeError, match=r"Call train\(\)"):
            second.step()
        second.train()
    run(first, second, twin, steps=2)
    assert_same([snapshot(second), snapshot(twin)], [snapshot(first)] * 2)


def test_a_training_checkpoint_loaded_in_eval_mode_keeps_the_loaded_weights():
    optimizer = trained()
    before, checkpoint = snapshot(optimizer), through_file(optimizer.state_dict())
    run(optimizer, steps=2)
    optimizer.eval()
    with torch.no_grad():
        torch._foreach_copy_(params_of(optimizer), before[0])
    optimizer.load_state_dict(checkpoint)
    optimizer.train()
    assert_same(snapshot(optimizer), before)


def test_a_view_of_what_is_gone_after_the_step_is_refused():
    def stale(w, g, s):
        s.view(back=w + g)
        return w - g

    with pytest.raises(RuleError, match="reads `g`, which is gone"):
        symstep.rule(stale)
