import copy
from contextlib import nullcontext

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
    twin.train() if view == "eval" else twin.leave_view(keep_edits=False)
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


EDITS = {
    "loaded": lambda p: p.detach().copy_(torch.randn_like(p)),
    "through data": lambda p: p.data.view(-1)[1500].add_(1),
    "doubled": lambda p: p.data.mul_(2),
    "negated": lambda p: p.data.neg_(),
    "permuted": lambda p: p.data.copy_(p.data.flip(1)),
    "replaced": lambda p: setattr(p, "data", p.data + 1),
}


@pytest.mark.parametrize("edit", EDITS)
def test_train_goes_on_from_edited_weights_as_the_schedulefree_package_does(edit, device):
    reference = pytest.importorskip("schedulefree").AdamWScheduleFree
    params = parameters([(64, 64), (5,)])
    ours = symstep.Optimizer(params, rules.schedule_free_adamw, lr=0.1)
    (theirs := reference(clones(params), lr=0.1)).train()
    run(ours, theirs, steps=3)
    untouched = params[1].clone()
    ours.eval(), theirs.eval()
    EDITS[edit](params[0])
    edited = params_of(theirs)[0].detach().copy_(params[0].detach()).clone()
    ours.eval()
    assert_same(params[0], edited)
    ours.train(), theirs.train()
    assert_same(params[1], untouched)
    run(ours, theirs)
    assert_close(params, params_of(theirs))


@pytest.mark.parametrize("keep_edits", [False, True])
@pytest.mark.parametrize("view", ["ema", "eval"])
def test_leaving_a_view_that_cannot_be_undone_keeps_both_sets_of_weights(view, keep_edits):
    def averaged(w, g, s, *, lr):
        s.mean = (s.mean + w) / 2
        s.view(ema=s.mean, eval=s.mean)
        return w - lr * g

    optimizer = trained(symstep.rule(averaged), backend="torch")
    expected, p = clones(params_of(optimizer)), params_of(optimizer)[2]
    with pytest.raises(RuntimeError, match="leave_view"), optimizer.view(view):
        p.data.fill_(7)
    assert p.eq(7).all()
    optimizer.leave_view(keep_edits=keep_edits)
    expected[2] = torch.full_like(p, 7) if keep_edits else expected[2]
    assert_same(params_of(optimizer), expected)
    run(optimizer)


def test_entering_the_view_that_is_on_does_nothing():
    optimizer = trained(rules.ema(rules.adamw), backend="torch")
    with optimizer.view("ema"):
        params_of(optimizer)[2].data.fill_(7)
        with optimizer.view("ema"):
            assert params_of(optimizer)[2].eq(7).all()
        optimizer.leave_view(keep_edits=True)
    assert params_of(optimizer)[2].eq(7).all()


@pytest.mark.parametrize("view", ["ema", "eval"])
def test_other_weights_loaded_beside_a_checkpoint_of_a_view_are_not_dropped(view):
    rule = rules.ema(rules.schedule_free_adamw)
    first = trained(rule, torch.float32, backend="torch")
    with first.view(view):
        checkpoint = through_file(first.state_dict())
    second = symstep.Optimizer(params := parameters(), rule, backend="torch")
    second.load_state_dict(checkpoint)
    others = parameters()
    torch._foreach_copy_([p.data for p in params], clones(others))
    with pytest.raises(RuntimeError, match="leave_view") if view == "ema" else nullcontext():
        second.train()
        second.eval()
    assert_close(params, others)


def test_trainer_ends_with_the_best_schedule_free_model(tmp_path):
    transformers = pytest.importorskip("transformers")

    class Constant(torch.nn.Linear):
        def forward(self, labels):
            return {"loss": (self.weight - labels).square().mean()}

    torch.nn.init.zeros_((model := Constant(1, 1, bias=False)).weight)
    every = {"eval_strategy": "steps", "eval_steps": 4, "save_steps": 4, "max_steps": 12}
    arguments = transformers.TrainingArguments(
        tmp_path, load_best_model_at_end=True, use_cpu=True, report_to=[], **every
    )
    # Training leads away from the held-out target, so the first checkpoint is the best.
    train, held_out = ([{"labels": torch.tensor([x])}] * 8 for x in (5.0, 0.0))
    optimizer = symstep.Optimizer(model.parameters(), rules.schedule_free_adamw, lr=0.1)
    trainer = transformers.Trainer(
        model, arguments, train_dataset=train, eval_dataset=held_out, optimizers=(optimizer, None)
    )
    trainer.train()
    assert trainer.state.best_model_checkpoint.endswith("-4")
    assert trainer.evaluate()["eval_loss"] == trainer.state.best_metric


def test_a_run_is_rolled_back_exactly_from_inside_the_view():
    optimizer = trained(backend="torch")
    expected = clones(params_of(optimizer))
    optimizer.eval()
    weights, checkpoint = through_file([params_of(optimizer), optimizer.state_dict()])
    optimizer.train()
    run(optimizer, steps=2)
    torch._foreach_copy_([p.data for p in params_of(optimizer)], weights)
    optimizer.eval()
    optimizer.load_state_dict(checkpoint)
    optimizer.train()
    assert_same(params_of(optimizer), expected)


def test_a_parameter_that_is_swapped_inside_a_view_does_not_train_on_from_the_view():
    optimizer = trained(dtype=torch.float32, backend="torch")
    expected, params = clones(params_of(optimizer)), optimizer.param_groups[0]["params"]
    optimizer.eval()
    old, (params[2],) = params[2], clones(params[2:3])
    optimizer.state[params[2]] = optimizer.state.pop(old)
    optimizer.train()
    assert_close(params, expected)
