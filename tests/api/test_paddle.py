import copy
import pickle

import pytest
import torch
from support import assert_close, assert_same, clones, parameters, params_of, run, through_file

import symstep
from symstep import paddle


def test_minimize_differentiates_afresh_and_a_scheduler_drives_the_rate():
    p = torch.ones(1, requires_grad=True)
    optimizer = paddle.SGD([p], 0.25, paddle.L2DecayRegularizer(2.0))
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5)
    for expected in (0.25, 0.0625):
        optimizer.minimize(p.sum())
        scheduler.step()
        assert p.item() == expected


def test_regularizers_survive_checkpoints_and_pickling():
    first = paddle.Momentum(parameters(), 0.1, 0.9, regularization=paddle.L1Decay(0.3))
    run(first)
    second = paddle.Momentum(clones(params_of(first)), 1.0, 0.0)
    second.load_state_dict(through_file(first.state_dict()))
    third = pickle.loads(pickle.dumps(first))
    run(first, second, third, steps=2)
    assert_same([params_of(second), params_of(third)], [params_of(first)] * 2)


@pytest.mark.parametrize(
    ("make", "error", "message"),
    [
        (lambda p: paddle.Momentum(p, 0.1), TypeError, "momentum"),
        (lambda p: paddle.SGD(p, -1.0), ValueError, "lr"),
        (lambda p: paddle.SGD(p, 1.0, 1e-4), TypeError, "L2Decay"),
        (lambda p: paddle.SGD([{"params": p, "learning_rate": 2}], 1.0), TypeError, "`lr`"),
        (lambda p: paddle.ModelAverage(p, 0.1), TypeError, "follows an optimizer"),
        (lambda p: paddle.ModelAverage(torch.optim.SGD(p), 0.1, 5, 4), ValueError, "above"),
    ],
)
def test_mistakes_are_refused(make, error, message):
    with pytest.raises(error, match=message):
        make(parameters())


def test_the_papers_ftrl_is_paddles_with_another_l2(backend):
    params = parameters(dtype=torch.float64)
    ours = symstep.Optimizer(
        params, symstep.rules.ftrl, lr=0.5, beta=2, l1=1, l2=3, backend=backend
    )
    theirs = paddle.Ftrl(clones(params), 0.5, l1=1, l2=(3 + 2 / 0.5) / 2)
    run(ours, theirs, steps=5)
    assert_close(params, params_of(theirs))
    assert 0.1 < (params[-1] == 0).double().mean() < 0.9


def test_ftrl_stands_still_at_a_rate_of_zero():
    params = parameters()
    before, optimizer = clones(params), paddle.Ftrl(params, 0.0)
    run(optimizer)
    assert_same(params, before)
    optimizer.param_groups[0]["lr"] = 0.1
    run(optimizer)
    assert all(p.isfinite().all() for p in params)


def averaged(dtype=torch.float32):
    optimizer = torch.optim.SGD(parameters(dtype=dtype), lr=0.1)
    return optimizer, paddle.ModelAverage(optimizer, 0.5, 2, 4)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_apply_never_loses_the_weights(dtype):
    optimizer, average = averaged(dtype)
    params = params_of(optimizer)
    before = clones(params)
    with average.apply():
        assert_same(params, before)
    run(optimizer, steps=3)
    before = clones(params)

    def fail_inside_a_nested_apply():
        with average.apply():
            means = clones(params)
            with average.apply():
                assert_same(params, means)
            assert_same(params, means)
            assert not torch.equal(params[-1], before[-1])
            optimizer.step()

    with pytest.raises(RuntimeError, match="inside the view"):
        fail_inside_a_nested_apply()
    assert_same(params, before)
    for _ in range(2):
        with average.apply(need_restore=False):
            pass
    assert not torch.equal(params[-1], before[-1])
    average.restore()
    average.restore()
    assert_same(params, before)


def test_the_average_checkpoints_copies_and_follows_new_groups():
    first, average = averaged()
    run(first, steps=3)
    second, loaded = averaged()
    torch._foreach_copy_([p.data for p in params_of(second)], params_of(first))
    loaded.load_state_dict(through_file(average.state_dict()))
    third, copied = copy.deepcopy((first, average))
    for optimizer in (first, second, third):
        optimizer.add_param_group({"params": torch.ones(3, requires_grad=True)})
    run(first, second, third, steps=2)
    last = params_of(first)[-1].clone()
    with average.apply(), loaded.apply(), copied.apply():
        assert_same([params_of(second), params_of(third)], [params_of(first)] * 2)
        assert_close([params_of(first)[-1]], [last + 0.05 * params_of(first)[-1].grad])


def test_the_average_covers_frozen_parameters_and_resumes_with_added_groups():
    def build():
        p = torch.zeros(1)
        optimizer = torch.optim.SGD([torch.zeros(1)], lr=1)
        average = paddle.ModelAverage(optimizer, 1.0, backend="torch")
        optimizer.add_param_group({"params": [p]})
        return p, optimizer, average

    p, optimizer, average = build()
    for step in range(10):
        p.grad = torch.ones(1) if step >= 3 else None
        optimizer.step()
    p, _, resumed = build()
    resumed.load_state_dict(average.state_dict())
    with resumed.apply():
        assert p.item() == pytest.approx(-2.8)
