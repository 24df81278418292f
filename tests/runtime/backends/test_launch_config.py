"""Block sizes and warps, passed as a value."""

from dataclasses import replace

import pytest
from support import assert_close, give_gradients, parameters

import symstep
from symstep.codegen.launch_config import DEFAULT_CONFIGS, LaunchConfig
from symstep.codegen.render import render
from symstep.runtime.backends import cache


def flat(w, g, s):
    return w - g / symstep.norm(g)


def tiled(w, g, s):
    return w - g * symstep.mean(g, 1)


IN_TORCH = {flat: lambda g: g / g.norm(), tiled: lambda g: g * g.mean(1, keepdim=True)}


def plan_of_a_right_step(function, config):
    give_gradients(params := parameters([(70, 67), (65, 130)]))
    expected = [p - IN_TORCH[function](p.grad) for p in params]
    (optimizer := symstep.Optimizer(params, symstep.rule(function), backend=config)).step()
    assert_close(params, expected)
    return optimizer.describe_step().plan


@pytest.mark.parametrize(("function", "blocks"), [(flat, 19 + 34), (tiled, 5 * 3 + 5 * 5)])
def test_other_sizes_give_other_kernels_and_the_right_result(function, blocks, backend):
    small = LaunchConfig(backend, block=256, widest_tile=32, largest_tile=512)
    (batch,) = plan_of_a_right_step(function, small).batches
    assert max(len(stretch.sizes) for stretch in batch.blocks.values()) == blocks
    if backend != "torch":  # Its launcher cuts the tensors, and its functions take any size.
        compiled = {key.source for key, _ in cache._loaded if key.config == repr(small)}
        assert render(batch.program, backend, small).text in compiled
        assert render(batch.program, backend).text not in compiled


def test_other_warps_compile_the_same_source_again(device, monkeypatch):
    pytest.importorskip("triton")
    monkeypatch.setattr(cache, "_loaded", {})
    usual = DEFAULT_CONFIGS["triton"]
    plans = [
        plan_of_a_right_step(flat, config) for config in (usual, replace(usual, per_thread=16))
    ]
    first, second = (key for key, _ in cache._loaded if key.source)
    assert first.source == second.source
    if device.type == "cuda":
        assert [plan._launchers[0]._kernels[-1].metadata.num_warps for plan in plans] == [4, 2]


@pytest.mark.parametrize(
    "wrong", [{"block": 1000}, {"widest_tile": 16}, {"per_thread": 0}], ids=str
)
def test_sizes_that_no_kernel_could_have_are_refused(wrong):
    with pytest.raises(ValueError, match="powers of two"):
        LaunchConfig("triton", **wrong)


def test_an_unknown_back_end_is_refused():
    with pytest.raises(ValueError, match="`backend` must be one of"):
        symstep.optim.SGD(parameters(), backend=LaunchConfig("ir"))
