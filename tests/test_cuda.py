"""What only a GPU can show. These run in the GPU check."""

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
)

import symstep
from symstep import rules

RULES = [rules.adamw, rules.clipped(rules.lamb), rules.adafactor]


@pytest.fixture(autouse=True)
def on_a_gpu(device):
    if device.type != "cuda":
        pytest.skip("needs --device cuda")


@pytest.mark.parametrize("rule", RULES, ids=lambda rule: rule.name)
def test_a_step_never_waits_for_the_device(rule):
    optimizer = symstep.Optimizer(parameters(), rule, lr=torch.tensor(0.1), skip_nonfinite=True)
    run(optimizer)
    give_gradients(params_of(optimizer))
    params_of(optimizer)[2].grad = None
    optimizer.param_groups[0]["weight_decay"] *= 2
    torch.cuda.set_sync_debug_mode("error")
    try:
        optimizer.step()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert [int(entry["step"]) for entry in optimizer.state.values()] == [2, 2, 1, 2, 2]


@pytest.mark.parametrize("rule", RULES, ids=lambda rule: rule.name)
def test_a_captured_iteration_follows_a_tensor_rate_between_ordinary_steps(rule):
    def iterate(optimizer):
        optimizer.zero_grad()
        for p in params_of(optimizer):
            p.grad = p.detach().sin()
        optimizer.step()

    start, lr = parameters(), torch.tensor(0.1)
    ours, plain = (symstep.Optimizer(clones(start), rule, lr=lr) for _ in range(2))
    iterate(ours), iterate(plain)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        iterate(ours)
    for is_replayed in (True, True, False, True):
        lr.mul_(0.5)
        graph.replay() if is_replayed else iterate(ours)
        iterate(plain)
    assert_same(snapshot(ours), snapshot(plain))


@pytest.mark.parametrize(("rule", "options"), [(rules.muon, {}), (rules.sgd, {"offload": True})])
def test_steps_that_need_the_host_refuse_capture(rule, options):
    run(optimizer := symstep.Optimizer(parameters([(4, 4)]), rule, **options))
    with (
        pytest.raises(RuntimeError, match="cannot be captured"),
        torch.cuda.graph(torch.cuda.CUDAGraph()),
    ):
        optimizer.step()


def test_a_step_runs_on_the_current_stream():
    p = torch.zeros(1000)
    p.grad = torch.zeros(1000)
    (optimizer := symstep.optim.SGD([p], lr=1)).step()
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(10**8)
        p.grad.fill_(1)
        optimizer.step()
        assert p.eq(-1).all()


def test_parameters_on_several_devices_share_a_norm():
    places = ["cpu", *(f"cuda:{n}" for n in range(torch.cuda.device_count()))]
    plain = parameters([(33, 67)] * len(places))
    spread = [p.detach().to(place, copy=True) for p, place in zip(plain, places, strict=True)]
    run(*(symstep.Optimizer(p, rules.clipped(rules.sgd), lr=1) for p in (spread, plain)), steps=3)
    assert_close([p.to(plain[0].device) for p in spread], plain)


def test_offloaded_state_takes_no_device_memory():
    params = parameters([(1024, 1024)] * 40)
    give_gradients(params)
    before = torch.cuda.memory_allocated()
    symstep.optim.AdamW(params, offload=True).step()
    assert torch.cuda.memory_allocated() <= before
