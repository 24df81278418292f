"""The seeds that an optimizer chooses for itself. Several ranks are in programs/on_ranks.py."""

import copy

import pytest
import torch
from support import assert_same, clones, parameters, params_of, python, run, through_file

import symstep
from symstep import rules

ROUNDS = 100


def descend(optimizer):
    (p,) = params_of(optimizer)
    p.grad = torch.ones_like(p)
    optimizer.step()
    return p


def build(p):
    return symstep.Optimizer([p], rules.sgd, lr=1e-3, backend="torch")


def cleared(optimizer):
    optimizer.state.clear()
    return optimizer


def reloaded(optimizer):
    optimizer.load_state_dict(build(*params_of(optimizer)).state_dict())
    return optimizer


@pytest.mark.parametrize(
    "restart",
    [
        lambda optimizer: build(*params_of(optimizer)),
        lambda optimizer: build(*clones(params_of(optimizer))),
        lambda optimizer: copy.deepcopy(build(*params_of(optimizer))),
        lambda optimizer: symstep.Optimizer(optimizer.param_groups, rules.sgd, backend="torch"),
        cleared,
        reloaded,
    ],
    ids=["rebuilt", "over a copy", "copied", "from its groups", "cleared", "reloaded"],
)
def test_rounding_stays_unbiased_however_often_an_optimizer_starts_afresh(restart):
    optimizer = build(torch.full((1024,), 1.5, dtype=torch.bfloat16))
    for _ in range(ROUNDS):
        weights = descend(optimizer := restart(optimizer)).float()
    # Each round moves a weight by one spacing, 2**-7, with the probability 0.128.
    deviation = 2**-7 * (ROUNDS * 0.128 * 0.872) ** 0.5
    assert (weights - 1.4).square().mean().sqrt() < 1.2 * deviation


SCRIPT = """
import itertools, sys, torch, symstep.runtime.params.seeds
for seed in map(int, sys.argv[1:]):
    symstep.runtime.params.seeds._optimizers = itertools.count()  # As in a new process.
    torch.manual_seed(seed)
    for rule, dtype in [(symstep.rules.sgld, torch.float32), (symstep.rules.sgd, torch.bfloat16)]:
        p = torch.ones(64, dtype=dtype); p.grad = torch.ones_like(p)
        symstep.Optimizer([p], rule, backend="torch").step()
        print(hash(tuple(p.tolist())))
"""


def test_a_script_gives_the_same_bits_twice_and_its_noise_follows_torchs_seed():
    noisy, rounded, other_noisy, _ = python("-c", SCRIPT, 1, 2).stdout.split()
    assert python("-c", SCRIPT, 1).stdout.split() == [noisy, rounded]
    assert other_noisy != noisy


def test_the_chosen_seed_is_saved_and_torchs_generator_is_left_alone():
    first = symstep.Optimizer(parameters(), rules.sgld, backend="torch")
    run(first)
    second = symstep.Optimizer(clones(params_of(first)), rules.sgld, backend="torch")
    second.load_state_dict(through_file(first.state_dict()))
    run(first, second)
    assert_same(params_of(second), params_of(first))
    third, generator = build(torch.ones(3, dtype=torch.bfloat16)), torch.get_rng_state()
    descend(third)
    assert_same(torch.get_rng_state(), generator)
