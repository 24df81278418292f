"""`in_backward=True`: stepping as the gradients arrive."""

import copy
import gc
import weakref

import pytest
import torch
from support import (
    assert_same,
    give_gradients,
    parameters,
    snapshot,
)
from torch.utils.checkpoint import checkpoint

import symstep
from symstep import RuleError, rules


@pytest.fixture(autouse=True)
def small_buckets(monkeypatch):
    monkeypatch.setattr("symstep.runtime.modes.in_backward.SMALLEST_BUCKET", 1)
    monkeypatch.setattr("symstep.runtime.modes.offload.BUCKET_BYTES", 50)


class Tied(torch.nn.Module):
    def __init__(self, reentrant=None, shares=True):
        super().__init__()
        self.table = torch.nn.Embedding(11, 32)
        self.layers = torch.nn.ModuleList(torch.nn.Linear(32, 32) for _ in range(3))
        self.order, self.reentrant = [0, 1, 0] if shares else [0, 1], reentrant

    def forward(self, tokens):
        x = self.table(tokens)
        for layer in map(self.layers.__getitem__, self.order):
            is_plain = self.reentrant is None
            x = (
                layer(x) if is_plain else checkpoint(layer, x, use_reentrant=self.reentrant)
            ).tanh()
        return (x @ self.table.weight.T).logsumexp(1).mean()


def batch():
    return torch.randint(11, (1,)).expand(5)


@pytest.mark.streams
@pytest.mark.parametrize(
    ("model", "rule", "options"),
    [
        ({}, rules.adamw, {"state_format": "int8"}),
        ({"reentrant": False}, rules.lamb, {}),
        ({"reentrant": True, "shares": False}, rules.adamw, {}),
        ({}, rules.adamw, {"offload": True}),
    ],
)
def test_in_backward_gives_the_ordinary_result_with_accumulation(model, rule, options, device):
    early = Tied(**model)
    late = copy.deepcopy(early)
    optimizers = [
        symstep.Optimizer(net.parameters(), rule, in_backward=net is early, seed=0, **options)
        for net in (early, late)
    ]
    schedules = [torch.optim.lr_scheduler.ExponentialLR(o, 0.5) for o in optimizers]
    for _ in range(3):
        first, second = batch(), batch()
        for net, optimizer, schedule in zip((early, late), optimizers, schedules, strict=True):
            with optimizer.accumulating():
                (net(first) + net.layers[2].bias.sum()).backward()
            net(second).backward()
            optimizer.step()
            optimizer.zero_grad()
            schedule.step()
    assert_same(*map(snapshot, optimizers))


def test_gradients_are_applied_and_freed_before_backward_ends():
    layers = torch.nn.Sequential(*(torch.nn.Linear(8, 8, bias=False) for _ in range(4)))
    last, seen = layers[-1].weight, []
    last.register_post_accumulate_grad_hook(lambda p: seen.append(weakref.ref(p.grad)))
    optimizer, before = symstep.optim.SGD(layers.parameters(), in_backward=True), last.clone()
    layers[0].weight.register_hook(lambda _: seen.append((seen[0](), torch.equal(last, before))))
    layers(torch.ones(8)).sum().backward()
    optimizer.step()
    assert seen[1] == (None, False)
    assert all(p.grad is None for p in layers.parameters())


@pytest.mark.parametrize(
    "misuse",
    [
        lambda net, optimizer: torch.nn.utils.clip_grad_norm_(net.parameters(), 1),
        lambda net, optimizer: net(batch()).backward(),
        lambda net, optimizer: (
            s := torch.amp.GradScaler("cpu"),
            s.scale(torch.ones(1)),
            s.step(optimizer),
        ),
        lambda net, optimizer: (optimizer.param_groups[0].update(lr=1.0), optimizer.step()),
        lambda net, optimizer: (give_gradients([net.table.weight]), optimizer.step()),
        lambda net, optimizer: (net.layers.zero_grad(), optimizer.step()),
    ],
    ids=["clipping", "a second pass", "loss scaling", "a late rate", "assigning", "clearing"],
)
def test_what_needs_the_gradients_after_backward_fails(misuse):
    net = Tied()
    optimizer = symstep.optim.SGD(net.parameters(), in_backward=True)
    net(batch()).backward()
    with pytest.raises(RuntimeError, match="in_backward=True has already"):
        misuse(net, optimizer)


def test_reentrant_checkpoints_of_shared_weights_fail():
    net = Tied(reentrant=True)
    optimizer = symstep.optim.SGD(net.parameters(), in_backward=True)
    with pytest.raises(RuntimeError, match="use_reentrant=False"):
        net(batch()).backward()
    optimizer.zero_grad()


@pytest.mark.parametrize("rule", [rules.clipped(rules.sgd), rules.prodigy], ids=lambda r: r.name)
def test_rules_that_need_the_whole_model_cannot_step_in_backward(rule):
    with pytest.raises(RuleError, match="reduces over the whole model"):
        symstep.Optimizer(parameters(), rule, in_backward=True)


def test_the_hooks_go_with_their_optimizer_and_come_with_its_copy():
    net = Tied()
    optimizer = symstep.optim.SGD(net.parameters(), in_backward=True)
    twin, copied = copy.deepcopy([net, optimizer])
    del optimizer
    gc.collect()
    net(batch()).backward(), twin(batch()).backward()
    assert net.table.weight.grad.any()
    assert copied.state_dict()["state"][0]["step"] == 1


def test_a_pass_that_was_meant_to_be_thrown_away_is_noticed():
    net = Tied()
    optimizer = symstep.optim.SGD(net.parameters(), in_backward=True)
    net(batch()).backward()
    net.zero_grad()
    with pytest.raises(RuntimeError, match=r"no step\(\) followed"):
        net(batch()).backward()
    optimizer.step()


@pytest.mark.parametrize("in_backward", [False, True])
def test_a_new_optimizer_takes_over_from_one_that_is_still_alive(in_backward):
    net = Tied()
    old = symstep.optim.AdamW(net.parameters(), in_backward=True)
    new = symstep.optim.AdamW(net.parameters(), in_backward=in_backward)
    net(batch()).backward()
    new.step()
    assert (old.state, new.state[net.table.weight]["step"]) == ({}, 1)


@pytest.mark.filterwarnings("ignore:Full backward hook")
def test_opacus_is_refused_before_a_weight_moves():
    opacus = pytest.importorskip("opacus")
    model = opacus.GradSampleModule(torch.nn.Linear(4, 2))
    optimizer = symstep.optim.SGD(model.parameters(), in_backward=True)
    before = snapshot(optimizer)
    with pytest.raises(RuntimeError, match="Opacus"):
        model(torch.ones(3, 4)).sum().backward()
    assert_same(snapshot(optimizer), before)
