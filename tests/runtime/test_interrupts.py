"""An exception at any line of a step, a load or a view leaves the optimizer usable and right."""

import contextlib
import copy
import sys
from functools import partial
from pathlib import Path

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
)

import symstep
from symstep import rules
from symstep.runtime.backends import cache

RUNTIME = (str(Path(symstep.optim.__file__).parent), str(Path(symstep.runtime.__file__).parent))


def interrupted(action, tried):
    """Raise at the first line that has not been tried. False if there is none."""

    def trace(frame, event, _):
        if not frame.f_code.co_filename.startswith(RUNTIME):
            return None
        line = frame.f_code, frame.f_lineno
        if event == "line" and line not in tried:
            tried.add(line)
            raise KeyboardInterrupt
        return trace

    before, is_recording = sys.gettrace(), torch.is_grad_enabled()
    sys.settrace(trace)
    try:
        action()
    except KeyboardInterrupt:
        return True
    finally:
        sys.settrace(before)
        torch.set_grad_enabled(is_recording)  # No `with` can survive this on its own last line.
    return False


def at_every_line(prepare, action, check):
    tried = set()
    action(prepare())  # Compiles.
    while interrupted(partial(action, optimizer := prepare()), tried):
        check(optimizer)
    assert len(tried) > 30


def build(params, rule=rules.schedule_free_sgd, **settings):
    return symstep.Optimizer(params, rule, lr=0.1, seed=0, **settings)


def assert_next_step_is_right(optimizer, **settings):
    """It is the step of a new optimizer that has the same weights and checkpoint."""
    fresh = build(clones(params_of(optimizer)), **settings)
    fresh.load_state_dict(optimizer.state_dict())
    stale = [p.grad for p in params_of(optimizer) if p.grad is not None]
    give_gradients(params_of(optimizer), params_of(fresh))
    for grad in stale:
        grad.fill_(torch.nan)
    optimizer.step(), fresh.step()
    assert_same(snapshot(optimizer), snapshot(fresh))


@pytest.mark.parametrize("options", [{}, {"offload": True}], ids=str)
def test_an_ordinary_step(options, device):
    def prepare():
        run(optimizer := build(parameters([(3,), (5,)]), **options))
        optimizer.earlier = [p.grad.fill_(torch.nan) for p in params_of(optimizer)]
        give_gradients(params_of(optimizer))
        params_of(optimizer)[0].grad, optimizer.param_groups[0]["lr"] = None, 0.2
        return optimizer

    def check(optimizer):
        params = params_of(optimizer)
        fresh = build(clones(params), **options)
        fresh.load_state_dict(optimizer.state_dict())
        params_of(fresh)[1].grad = params[1].grad.clone()
        optimizer.step(), fresh.step()  # With the very gradients of the interrupted step.
        assert_same(snapshot(optimizer), snapshot(fresh))
        assert_next_step_is_right(optimizer, **options)

    at_every_line(prepare, symstep.Optimizer.step, check)


def test_a_first_step_leaves_no_state_marked_as_started_that_is_not():
    def prepare():
        give_gradients(params := [torch.full((3,), 100.0, requires_grad=True)])
        return build(params)

    def check(optimizer):
        assert_next_step_is_right(optimizer)
        assert (params_of(optimizer)[0] > 99).all()  # `z` starts at the weight, and pulls on it.

    at_every_line(prepare, symstep.Optimizer.step, check)


def test_a_step_that_changes_the_format_loses_no_state():
    def prepare():
        run(optimizer := symstep.optim.SGD(parameters([(2, 32)]), momentum=0.9, seed=0))
        optimizer.state[params_of(optimizer)[0]]["momentum_buffer"].fill_(100)
        optimizer.param_groups[0]["state_format"] = "int8"
        return optimizer

    def check(optimizer):
        run(optimizer)
        (entry,) = optimizer.float32_state_dict()["state"].values()
        assert entry.keys() == {"step", "momentum_buffer"}
        assert (entry["momentum_buffer"] > 60).all()

    at_every_line(prepare, lambda optimizer: optimizer.step(), check)


def test_a_backward_pass_that_steps():
    def backward(optimizer):
        optimizer.zero_grad()
        sum(p.sum() for p in params_of(optimizer)).backward()

    def prepare():
        backward(optimizer := symstep.optim.SGD(parameters([(3,), (5,)]), lr=1, in_backward=True))
        optimizer.step()
        return optimizer

    def check(optimizer):
        with contextlib.suppress(RuntimeError):  # It cannot tell a pass that had just ended.
            backward(optimizer)
        optimizer.zero_grad()
        with contextlib.suppress(RuntimeError):
            optimizer.step()
        expected = [p.detach() - 1 for p in params_of(optimizer)]
        backward(optimizer), optimizer.step()
        assert_same(params_of(optimizer), expected)

    at_every_line(prepare, lambda optimizer: (backward(optimizer), optimizer.step()), check)


@pytest.mark.parametrize("view", [None, "ema"])
def test_a_load_happens_whole_or_not_at_all(view):
    rule = rules.ema(rules.sgd)
    run(source := build(parameters([(3,), (5,)]), rule, momentum=0.5), steps=2)
    with source.view(view) if view else contextlib.nullcontext():
        checkpoint = copy.deepcopy(source.state_dict())
    run(start := build(parameters([(3,), (5,)]), rule, momentum=0.9))
    outcomes = [copy.deepcopy(start) for _ in range(2)]
    outcomes[1].load_state_dict(checkpoint)

    def check(optimizer):
        expected = outcomes[optimizer.param_groups[0]["momentum"] == 0.5]
        assert_same(snapshot(optimizer), snapshot(expected))
        assert_next_step_is_right(optimizer, rule=rule)

    at_every_line(lambda: copy.deepcopy(start), lambda o: o.load_state_dict(checkpoint), check)


def enter_and_leave(optimizer):
    with optimizer.view("ema"):
        pass


@pytest.mark.parametrize(
    "action", [enter_and_leave, lambda o: (o.eval(), enter_and_leave(o), o.train())]
)
def test_a_view_never_costs_the_training_weights(action):
    rule = rules.ema(rules.schedule_free_sgd)
    run(optimizer := build(parameters([(3,), (5,)]), rule), steps=3)
    before = snapshot(optimizer)

    def check(optimizer):
        if action is not enter_and_leave:
            optimizer.train()
        assert_same(snapshot(optimizer), before)
        optimizer.zero_grad(), optimizer.step()

    at_every_line(lambda: optimizer, action, check)


def test_training_goes_on_from_edited_weights_however_often_that_is_interrupted():
    run(start := build(parameters([(3,), (5,)])), steps=3)
    start.eval()
    params_of(start)[0].data.fill_(7)
    (expected := copy.deepcopy(start)).train()

    def check(optimizer):
        optimizer.train()
        assert_same(snapshot(optimizer), snapshot(expected))

    at_every_line(lambda: copy.deepcopy(start), symstep.Optimizer.train, check)


def test_an_interrupt_while_compiling_changes_nothing(monkeypatch):
    def interrupted(*args):
        if calls.pop():
            raise KeyboardInterrupt
        return load(*args)

    groups = [
        {"params": parameters(), "momentum": 0.9},
        {"params": parameters(), "rule": rules.adamw},
    ]
    optimizer, calls, load = symstep.Optimizer(groups, rules.sgd), [True, False], cache.load
    give_gradients(params_of(optimizer))
    before = snapshot(optimizer)
    with monkeypatch.context() as patch:
        patch.setattr(cache, "load", interrupted)
        with pytest.raises(KeyboardInterrupt):
            optimizer.step()
    assert_same(snapshot(optimizer), before)
    optimizer.step()
    assert all(entry["step"] == 1 for entry in optimizer.state.values())
