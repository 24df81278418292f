"""`offload=True`: state in host memory."""

import copy

import pytest
import torch
from support import (
    assert_same,
    clones,
    parameters,
    params_of,
    run,
    snapshot,
    through_file,
)

import symstep
from symstep import rules


@pytest.fixture(autouse=True)
def small_buckets(monkeypatch):
    monkeypatch.setattr("symstep.runtime.modes.offload.BUCKET_BYTES", 50)


@pytest.mark.streams
@pytest.mark.parametrize(
    "rule", [rules.ema(rules.adamw), rules.ema(rules.clipped(rules.lamb))], ids=lambda r: r.name
)
def test_offloaded_state_gives_the_same_steps_views_and_checkpoints(rule, device):
    params = parameters([(), (0, 3), (7,), (3, 5), (33, 67)], torch.bfloat16)
    options = {"state_format": "int8", "weight_format": "split8", "lr": 0.1, "seed": 0}
    ours = symstep.Optimizer(params, rule, offload=True, **options)
    on_host = symstep.Optimizer(
        [p.detach().cpu().clone().requires_grad_() for p in params], rule, **options
    )
    for step in range(3):
        run(ours, on_host)
        for optimizer in (ours, on_host):
            params_of(optimizer)[2].data[step] = 5
            params_of(optimizer)[3].grad = None
            optimizer.step()
    with ours.view("ema"), on_host.view("ema"):
        assert_same([p.cpu() for p in params], params_of(on_host))
    assert_same(snapshot(ours)[1], snapshot(on_host)[1])
    resumed = symstep.Optimizer(clones(params), rule, offload=True, **options)
    resumed.load_state_dict(through_file(ours.state_dict()))
    twin = copy.deepcopy(ours)
    run(ours, resumed, twin)
    assert_same([snapshot(resumed), snapshot(twin)], [snapshot(ours)] * 2)


def test_offload_refuses_a_bad_gradient_before_any_bucket_is_stepped():
    optimizer = symstep.optim.AdamW(params := parameters([(20,), (20, 2)]), offload=True)
    run(optimizer)
    before, params[1].grad = snapshot(optimizer), params[1].grad.to_sparse()
    with pytest.raises(ValueError, match="dense gradients"):
        optimizer.step()
    assert_same(snapshot(optimizer), before)
