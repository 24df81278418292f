"""What only a GPU can show. These run in the GPU check."""

import pickle
from multiprocessing.reduction import ForkingPickler

import pytest
import torch
from support import (
    RAGGED,
    assert_close,
    assert_same,
    clones,
    give_gradients,
    parameters,
    params_of,
    python,
    run,
    snapshot,
)

import symstep
from symstep import rules

RULES = [rules.adamw, rules.clipped(rules.lamb), rules.adafactor, rules.muon]


def parameters_for(rule):
    """Matrices of one shape are stepped as a batch."""
    return parameters([(8, 4), (3, 5), (3, 5), (3, 5), (33, 67)] if rule is rules.muon else RAGGED)


@pytest.fixture(autouse=True)
def on_a_gpu(device):
    if device.type != "cuda":
        pytest.skip("needs --device cuda")


@pytest.mark.parametrize("rule", RULES, ids=lambda rule: rule.name)
def test_a_step_never_waits_for_the_device(rule):
    options = {"lr": torch.tensor(0.1), "skip_nonfinite": True}
    optimizer = symstep.Optimizer(parameters_for(rule), rule, **options)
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


@pytest.mark.streams
@pytest.mark.parametrize("rule", RULES, ids=lambda rule: rule.name)
def test_a_captured_iteration_follows_a_tensor_rate_between_ordinary_steps(rule):
    def iterate(optimizer):
        optimizer.zero_grad()
        for p in params_of(optimizer):
            p.grad = p.detach().sin()
        optimizer.step()

    start, lr = parameters_for(rule), torch.tensor(0.1)
    ours, plain = (symstep.Optimizer(clones(start), rule, lr=lr) for _ in range(2))
    iterate(ours), iterate(plain)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        iterate(ours)
    for is_replayed in (True, True, False, True):
        lr.mul_(0.5)
        graph.replay() if is_replayed else iterate(ours)
        iterate(plain)
    assert_same(snapshot(ours), snapshot(plain))


@pytest.mark.parametrize(
    ("rule", "options", "reason"),
    [
        (rules.soap, {}, "branches of matrix work"),
        (rules.sgd, {"offload": True}, "stepped by the CPU"),
        (rules.sgd, {"debug": True}, "debug=True reads"),
        (rules.sgd, {"in_backward": True}, "in_backward=True chooses"),
    ],
)
def test_steps_that_need_the_host_refuse_capture_and_change_nothing(rule, options, reason):
    def iterate():
        optimizer.zero_grad()
        weight.square().sum().backward()
        optimizer.step()

    (weight,) = parameters([(4, 4)])
    optimizer = symstep.Optimizer([weight], rule, **options)
    with torch.cuda.stream(stream := torch.cuda.Stream()):
        stream.wait_stream(torch.cuda.default_stream())
        iterate()
        before = snapshot(optimizer)
        with (
            pytest.raises(RuntimeError, match=f"cannot be captured.*{reason}"),
            torch.cuda.graph(torch.cuda.CUDAGraph(), stream=stream),
        ):
            iterate()
        assert_same(snapshot(optimizer), before)
        iterate()
        assert optimizer.state[weight]["step"] == 2


def test_a_graph_that_a_checkpoint_has_outdated_spoils_no_other_memory():
    run(optimizer := symstep.optim.AdamW(parameters([(100,)])))
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        optimizer.step()
    optimizer.load_state_dict(optimizer.state_dict())
    optimizer.step()
    others = [torch.zeros(size) for size in (16, 256) for _ in range(50)]
    graph.replay()
    assert not any(x.any() for x in others)


@pytest.mark.parametrize("elsewhere", ["cpu", "cuda:1"])
def test_a_graph_refuses_parameters_that_it_would_not_record(elsewhere):
    if elsewhere != "cpu" and torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    run(optimizer := symstep.optim.SGD([torch.ones(3), torch.ones(3, device=elsewhere)]))
    with (
        pytest.raises(RuntimeError, match="cannot be captured"),
        torch.cuda.graph(torch.cuda.CUDAGraph()),
    ):
        optimizer.step()


@pytest.mark.parametrize("rule", RULES, ids=lambda rule: rule.name)
def test_a_device_that_is_not_the_current_one_gives_the_same_bits(rule):
    if torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    first = parameters_for(rule)
    second = [p.detach().to("cuda:1") for p in first]
    options = {"lr": torch.tensor(0.1), "state_format": "int8", "flatten": True, "seed": 0}
    optimizers = [symstep.Optimizer(params, rule, **options) for params in (first, second)]
    run(*optimizers, steps=2)
    torch.testing.assert_close(*map(snapshot, optimizers), rtol=0, atol=0, check_device=False)
    assert torch.cuda.current_device() == 0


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


def test_a_part_of_a_flat_buffer_refuses_to_be_shared_between_processes():
    run(optimizer := symstep.optim.Adam(params := parameters([(3,), (5,)]), flatten=True))
    for tensor in (params[1], optimizer.state[params[1]]["exp_avg"]):
        with pytest.raises(RuntimeError, match=r"Send its `.clone\(\)`"):
            ForkingPickler.dumps(tensor)
        assert_same(pickle.loads(pickle.dumps(tensor)), tensor)


STEP = """
import torch, symstep
p = torch.zeros(4, device="cuda"); p.grad = torch.ones_like(p); address = p.data_ptr()
try:
    symstep.optim.SGD([p], lr=1, flatten=True).step()
except RuntimeError as error:
    print(error, p.data_ptr() == address)
print(p.sum().item())
"""


def test_a_process_that_loaded_kernels_ends_quietly():
    done = python("-c", STEP)
    assert (done.stdout, "Traceback" in done.stderr) == ("-4.0\n", False)


@pytest.mark.parametrize("broken", [{"PATH": ""}, {"CC": "false"}], ids=["compiler", "headers"])
def test_without_a_c_compiler_the_constructor_says_what_to_install(broken, tmp_path, monkeypatch):
    monkeypatch.delenv("CC", raising=False)
    text = python("-c", STEP, SYMSTEP_CACHE_DIR=str(tmp_path), **broken).stdout
    assert "apt install gcc python3-dev" in text
    assert text.endswith("True\n0.0\n")
