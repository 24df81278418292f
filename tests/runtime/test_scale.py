"""Very many steps, elements and tensors."""

import gc
import sys
import tracemalloc

import pytest
import torch
from support import (
    assert_close,
    clones,
    parameters,
    params_of,
    run,
)

import symstep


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
