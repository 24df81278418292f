"""`encode` decodes each load and encodes each store, as the signature says."""

import numpy as np
import pytest
import torch
from graphs import STEP, M, Sketch, applied, evaluate, live, memory, stored

from symstep import RuleError
from symstep.codegen.formats.floats import BFloat16
from symstep.codegen.formats.int8 import Codes
from symstep.codegen.ir import GRADIENT, WEIGHT, DType, Op
from symstep.codegen.passes.encode import encode
from symstep.codegen.signature import KernelSignature

W, G = torch.randn(2, 32, generator=torch.Generator().manual_seed(0))


def bits(x):
    """An array as kernels see it."""
    return (x.view(torch.int16) if x.dtype is torch.bfloat16 else x).numpy()


def accumulating(key="m"):
    graph = Sketch()
    w, g, m, t = graph.inputs()
    stores = {WEIGHT: graph.apply(Op.ADD, w, g), M: graph.apply(Op.ADD, m, g), STEP: t}
    return graph.flow(stores, key=key)


def test_float32_needs_no_work():
    flow = accumulating()
    new = applied(encode, flow, KernelSignature())
    assert [(x.op, x.attribute) for x in live(new)] == [(x.op, x.attribute) for x in live(flow)]
    assert new.state == flow.state


@pytest.mark.parametrize("gradient", ["float32", "bfloat16", "float16"])
@pytest.mark.parametrize("weight", ["bfloat16", "float16"])
def test_the_nearest_weight_is_torchs(weight, gradient):
    w, g = W.to(getattr(torch, weight)), G.to(getattr(torch, gradient))
    flow = applied(encode, accumulating(), KernelSignature(weight, gradient, "nearest"))
    held = memory(w=bits(w), g=bits(g), m=W)
    np.testing.assert_equal(stored(flow, held)[WEIGHT], bits((w.float() + g).to(w.dtype)))
    np.testing.assert_equal(evaluate(flow.gradient, held), g.float().numpy())
    loads = {x.attribute: x.dtype for x in live(flow) if x.op is Op.LOAD}
    assert (loads[WEIGHT], loads[GRADIENT]) == (bits(w).dtype.name, bits(g).dtype.name)


@pytest.mark.parametrize(("is_view", "rounded_up"), [(False, 0.25), (True, 0)])
def test_a_step_rounds_at_random_and_a_view_to_the_nearest(is_view, rounded_up):
    flow = applied(encode, accumulating(), KernelSignature("bfloat16"), is_view)
    ones = bits(torch.ones(10_000).bfloat16())
    ulps = evaluate(flow.stores[WEIGHT], memory(w=ones, g=2.0**-7 / 4)) - ones
    assert set(ulps) <= {0, 1}
    assert ulps.mean() == pytest.approx(rounded_up, abs=0.02)  # Under five standard errors.


def test_a_split_weight_keeps_every_bit_and_a_view_leaves_the_residual():
    signature = KernelSignature("bfloat16", weight_format="split16")
    flow, exact = applied(encode, accumulating(), signature), W.bfloat16().float()
    held = memory(w=bits(W.bfloat16()), g=G / 99, m=W, weight_residual=0, weight_residual_low=0)
    for _ in range(3):
        held |= stored(flow, held)
        exact += G / 99
    high, low = (held[part.ref].astype(np.int32) for part in flow.state[-1].parts)
    joined = (held[WEIGHT].astype(np.int32) << 16) + (high << 8) + (low & 0xFF)
    np.testing.assert_equal(joined.view(np.float32), exact.numpy())
    assert applied(encode, accumulating(), signature, True).stores.keys() == {WEIGHT, M, STEP}


@pytest.mark.parametrize(
    ("encoding", "keys", "spacing"),
    [(BFloat16(DType.BF16), ["m"], 2**-7), (Codes(DType.I8), ["m_codes", "m_scales"], 2**-5)],
)
def test_compact_state_reads_back_what_was_stored(encoding, keys, spacing):
    graph = Sketch()
    _, g, m, _ = graph.inputs()
    signature = KernelSignature(encodings=(("m", encoding),))
    flow = applied(encode, graph.flow({WEIGHT: m, M: g}), signature)
    refs = [part.ref for part in flow.state[1].parts]
    assert [ref.name for ref in refs] == keys
    assert list(flow.stores) == [WEIGHT, *refs]
    held = memory(w=W, g=G) | dict.fromkeys(refs, 0)
    error = stored(flow, held | stored(flow, held))[WEIGHT] - G.numpy()
    assert 0 < abs(error).max() < spacing * G.abs().max()


def test_state_may_not_take_the_key_of_a_format():
    flow = accumulating(key="weight_residual")
    applied(encode, flow, KernelSignature(weight_format="split8"))  # float32 is never split.
    with pytest.raises(RuleError, match=r"Rename `s\.weight_residual`"):
        encode(flow, KernelSignature("bfloat16", weight_format="split8"))
