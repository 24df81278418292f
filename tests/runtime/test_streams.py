"""A step on any CUDA stream. Each test orders only what it would have to order for torch."""

import copy

import pytest
import torch
from support import assert_same, clones, give_gradients, parameters, params_of, run, snapshot

import symstep
from symstep import rules

pytestmark = pytest.mark.streams
DELAY = 10**7
"""In clock cycles. It holds a stream back, so that a missing wait shows."""


@pytest.fixture(autouse=True)
def on_a_gpu(device):
    if device.type != "cuda":
        pytest.skip("needs --device cuda")
    yield
    torch.cuda.synchronize()


def test_a_step_runs_on_the_current_stream():
    p = torch.zeros(1000)
    p.grad = torch.zeros(1000)
    (optimizer := symstep.optim.SGD([p], lr=1)).step()
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(DELAY)
        p.grad.fill_(1)
        optimizer.step()
        assert p.eq(-1).all()


@pytest.mark.parametrize("options", [{}, {"offload": True}], ids=str)
def test_steps_of_different_parameters_on_different_streams_keep_their_own_rates(options):
    params = [torch.zeros(3000) for _ in range(2)]
    optimizer = symstep.optim.SGD(params, lr=1, momentum=0.5, **options)
    ones, streams = torch.ones(3000), [torch.cuda.Stream() for _ in params]
    torch.cuda.synchronize()
    for n in range(6):
        optimizer.zero_grad()
        params[n % 2].grad, optimizer.param_groups[0]["lr"] = ones, 2.0**n
        with torch.cuda.stream(streams[n % 2]):
            torch.cuda._sleep(DELAY * (1 - n % 2))
            optimizer.step()
    torch.cuda.synchronize()
    travelled = 1 + 4 * 1.5 + 16 * 1.75
    assert [p.unique().tolist() for p in params] == [[-travelled], [-2 * travelled]]


@pytest.mark.parametrize("rule", [rules.lamb, rules.adafactor], ids=lambda rule: rule.name)
def test_the_memory_of_a_dropped_optimizer_outlasts_its_kernels(rule):
    params = parameters([(33, 67), (7,)])
    twins = clones(params)
    ours, plain = (symstep.Optimizer(x, rule) for x in (params, twins))
    run(ours, plain)
    give_gradients(params, twins)
    plain.step()
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(DELAY)
        ours.step()
    del ours
    litter = [torch.zeros(size) for size in (128, 512, 4096, 8192) for _ in range(20)]
    torch.cuda.synchronize()
    assert_same(params, twins)
    assert not any(x.any() for x in litter)


def test_a_view_a_copy_and_a_checkpoint_wait_for_a_step_on_another_stream():
    params = parameters([(33, 67)])
    ours, plain = (symstep.Optimizer(x, rules.ema(rules.adamw)) for x in (params, clones(params)))
    run(ours, plain)

    def step_aside():
        plain.step()
        torch.cuda.synchronize()
        with torch.cuda.stream(torch.cuda.Stream()):
            torch.cuda._sleep(DELAY)
            ours.step()

    step_aside()
    assert_same(ours.state_dict()["state"], plain.state_dict()["state"])
    step_aside()
    assert_same(snapshot(copy.deepcopy(ours)), snapshot(plain))
    step_aside()
    with ours.view("ema"), plain.view("ema"):
        assert_same(params, params_of(plain))


@pytest.mark.parametrize("bucket", [1, 3 * 4096 * 4, 2**30], ids=["each", "mixed", "last"])
@pytest.mark.parametrize(
    ("rule", "options"),
    [(rules.lamb, {}), (rules.adamw, {"offload": True})],
    ids=["lamb", "offload"],
)
def test_gradients_may_arrive_on_several_streams_and_devices(rule, options, bucket, monkeypatch):
    monkeypatch.setattr("symstep.runtime.modes.in_backward.SMALLEST_BUCKET", bucket)
    last = torch.cuda.device_count() - 1
    streams = [torch.cuda.current_stream(), torch.cuda.Stream(), torch.cuda.Stream(last)] * 2
    start = [torch.randn(4096).to(stream.device).requires_grad_() for stream in streams]

    def train(in_backward):
        params = clones(start)
        optimizer = symstep.Optimizer(params, rule, in_backward=in_backward, **options)
        for lr in (0.5, 0.25, 0.125):
            optimizer.param_groups[0]["lr"] = lr
            optimizer.zero_grad()
            losses = []
            for p, stream in zip(params, streams, strict=True):
                main = torch.cuda.current_stream(p.device)
                stream.wait_stream(main)
                with torch.cuda.stream(stream):
                    loss = p.sin().sum()
                loss.register_hook(lambda _: torch.cuda._sleep(DELAY))
                main.wait_stream(stream)
                loss.record_stream(main)
                losses.append(loss.to("cuda:0"))
            sum(losses).backward()
            optimizer.step()
        return snapshot(optimizer)

    assert_same(train(in_backward=True), train(in_backward=False))
