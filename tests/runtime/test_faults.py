"""Bad gradients, interruptions, contention and sheer size."""

import errno
import gc
import math
import sys
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
from support import (
    ROOT,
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
from symstep.runtime.backends import cache


@pytest.mark.parametrize("bad", [math.nan, -math.inf])
def test_a_step_with_a_gradient_that_is_not_finite_is_skipped_whole(bad, backend):
    def build(**options):
        vector, wide, square = clones(start)
        groups = [
            {"params": [vector, wide]},
            {"params": [square], "rule": rules.sgd, "momentum": 0.9},
        ]
        formats = {"state_format": "int8", "weight_format": "split8", "backend": backend}
        return symstep.Optimizer(groups, rules.nadam, seed=0, **formats, **options)

    start = parameters([(7,), (3, 40), (3, 3)], torch.bfloat16)
    ours, plain = build(skip_nonfinite=True), build()
    for spoiled in params_of(ours):
        give_gradients(params_of(ours))
        spoiled.grad.view(-1)[-1] = bad
        ours.step()
        assert_same(params_of(ours), params_of(plain))
        run(ours, plain)
        assert_same(snapshot(ours), snapshot(plain))


@pytest.mark.parametrize("rule", [rules.soap, rules.prodigy, rules.adafactor], ids=lambda r: r.name)
def test_skipping_covers_matrix_model_wide_and_axis_state(rule):
    start, options = parameters([(4, 4)]), {"skip_nonfinite": True, "backend": "torch"}
    ours, plain = (symstep.Optimizer(clones(start), rule, **options) for _ in range(2))
    for _ in range(2):
        params_of(ours)[0].grad = torch.full((4, 4), math.nan)
        ours.step()
        run(ours, plain, steps=2)
        assert_same(snapshot(ours), snapshot(plain))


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


CROWD = """
import torch, symstep
from symstep.runtime.backends.numba import launcher
def train(rank):
    p = torch.zeros(100)
    p.grad = torch.ones(100)
    symstep.optim.SGD([p], lr=2).step()
    assert p.eq(-2).all()
torch.multiprocessing.start_processes(train, nprocs=8, start_method="fork")
train(0)
"""


def test_eight_processes_fill_one_empty_cache(tmp_path):
    python("-c", CROWD, SYMSTEP_CACHE_DIR=str(tmp_path), OMP_NUM_THREADS="1")
    assert len(list(tmp_path.glob("kernels/*.json"))) == 1


def test_a_full_cache_folder_is_done_without(tmp_path, monkeypatch):
    def full(*args, **keywords):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setenv("SYMSTEP_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(Path, "write_text", full)
    p = torch.zeros(3)
    p.grad = torch.ones(3)
    symstep.Optimizer([p], symstep.rule(lambda w, g, s: w - 17 * g)).step()
    assert p.eq(-17).all()
    assert not list(tmp_path.glob("kernels/*"))


def test_two_optimizers_in_two_threads():
    def train(package):
        def plain(w, g, s, *, lr=1e-3):
            return w - lr * g

        params = clones(start)
        optimizer = (
            package.SGD(params, lr=1e-3)
            if package
            else symstep.Optimizer(params, symstep.rule(plain))
        )
        for _ in range(100):
            for p in params:
                p.grad = p.detach().sin()
            optimizer.step()
        return params

    start = parameters([(300, 300), (7,)], torch.float64)
    with ThreadPoolExecutor(2) as pool:
        for params in pool.map(train, [None, symstep.optim]):
            assert_close(params, train(torch.optim))


def test_forked_loader_workers():
    (p,) = parameters([(100_000,)])
    optimizer, before = symstep.optim.SGD([p], lr=1), p.detach().clone()
    loader = torch.utils.data.DataLoader(
        torch.ones(2, len(p)), num_workers=2, multiprocessing_context="fork"
    )
    for _ in range(2):
        for batch in loader:
            p.grad = batch[0]
            optimizer.step()
    assert_close([p], [before - 4])


@pytest.mark.parametrize("steps", [2000, pytest.param(100_000, marks=pytest.mark.slow)])
def test_steps_do_not_grow_memory(steps):
    def held_after(count):
        for step in range(count):
            optimizer.param_groups[0]["lr"] = 1e-3 / (1 + step)
            params[0].grad = torch.ones(3) if step % 2 else None
            optimizer.step()
        gc.collect()
        sys._clear_type_cache()  # It keeps up to 4096 names alive.
        return tracemalloc.get_traced_memory()[0]

    run(optimizer := symstep.optim.AdamW(params := parameters([(3,), (3,)])))
    tracemalloc.start()
    try:
        before = held_after(100)
        assert held_after(steps) - before < 8000  # A pointer a step would be 16,000 bytes.
    finally:
        tracemalloc.stop()


@pytest.mark.slow
def test_a_tensor_of_more_than_2_to_the_31_elements(device):
    p = torch.zeros(2**31 + 4097, dtype=torch.bfloat16)
    p.grad = torch.ones_like(p)
    p.grad[-1] = 3
    symstep.Optimizer([p], symstep.rule(lambda w, g, s: w - g * symstep.amax(g))).step()
    assert (p[-1], p[:-1].min(), p[:-1].max()) == (-9, -3, -3)


@pytest.mark.slow
def test_100_000_tensors(device):
    start = [x.clone().requires_grad_() for x in torch.randn(100_000, 3)]
    ours, theirs = symstep.optim.AdamW(clones(start)), torch.optim.AdamW(clones(start), fused=True)
    run(ours, theirs, steps=2)
    assert_close(*([torch.stack(params_of(optimizer))] for optimizer in (ours, theirs)))


@pytest.mark.parametrize(
    "file", sorted((ROOT / "tests/checkpoints").glob("*.pt")), ids=lambda f: f.stem
)
def test_released_checkpoints_load_whole(file):
    """These files never change. `decoded` is what the release that wrote them read from them."""
    saved = torch.load(file, weights_only=True)
    formats = {
        k: v for k, v in saved["optimizer"]["param_groups"][0].items() if k.endswith("_format")
    }
    params = [p.requires_grad_() for p in saved["weights"]]
    optimizer = symstep.Optimizer(params, rules.ema(rules.adamw), backend="torch", **formats)
    optimizer.load_state_dict(saved["optimizer"])
    assert_same(optimizer.state_dict()["state"], saved["optimizer"]["state"])
    assert_same(optimizer.float32_state_dict()["state"], saved["decoded"])
