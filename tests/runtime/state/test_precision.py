"""16-bit weights."""

import math

import pytest
import torch
from support import (
    LAYOUTS,
    SHAPE,
    assert_close,
    assert_same,
    clones,
    give_gradients,
    parameters,
    python,
    run,
)

import symstep

HALVES = pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
assign = symstep.rule(lambda w, g, s: g)


def rounded(values, dtype, backend, steps=1, arrange=lambda x: x, **settings):
    p = arrange(torch.zeros(values.shape, dtype=dtype))
    p.grad_dtype = torch.float32
    p.grad = values
    optimizer = symstep.Optimizer([p], assign, backend=backend, **{"seed": 0} | settings)
    for _ in range(steps):
        optimizer.step()
    return p


def all_values_of(dtype):
    return torch.arange(-(2**15), 2**15, 7).to(torch.int16).view(dtype)


@HALVES
def test_nearest_rounds_as_torch_does(dtype, backend):
    bits = torch.randint(-(2**31), 2**31, (3000,)).int()
    ties = (bits & -(2**16) | 2**15, bits & -(2**13) | 2**12, torch.tensor([2**31 - 1, -1]).int())
    values = torch.cat([*(b.view(torch.float32) for b in (bits, *ties)), torch.randn(999) * 1e-5])
    assert_same(rounded(values, dtype, backend, weight_format="nearest"), values.to(dtype))


@HALVES
def test_stochastic_rounding_keeps_exact_and_special_values(dtype, backend):
    special = torch.tensor([math.inf, -math.inf, 0.0])
    odd_nans = torch.tensor([2**31 - 1, -1, 0x7F800001]).int().view(torch.float32)
    values = torch.cat([all_values_of(dtype).float(), special, odd_nans])
    assert_same(rounded(values, dtype, backend), values.to(dtype))


@HALVES
def test_weights_and_gradients_are_read_exactly(dtype, backend):
    def keep(w, g, s):
        s.init(a=0, b=0)
        s.a, s.b = w, g
        return w

    p = all_values_of(dtype)
    p.grad = p.flip(0)
    optimizer = symstep.Optimizer([p], symstep.rule(keep), backend=backend)
    optimizer.step()
    assert_same([optimizer.state[p][key] for key in "ab"], [p.float(), p.grad.float()])


@HALVES
@pytest.mark.parametrize("value", [1.0003, -37.1, 3.1e-6, -1e-8])
def test_stochastic_rounding_is_unbiased_between_the_two_neighbours(value, dtype, backend):
    count = 20_000
    results = rounded(torch.full((count,), value), dtype, backend).double()
    low, high = results.unique().tolist()
    assert low < value < high
    assert torch.tensor(low).to(dtype).cpu().nextafter(torch.tensor(high).to(dtype).cpu()) == high
    # Four standard errors of a fair coin.
    assert abs(results.mean().item() - value) < 4 * (high - low) / 2 / count**0.5


@pytest.mark.parametrize(
    ("dtype", "weight_format"),
    [(torch.float16, "stochastic")]
    + [(torch.bfloat16, f) for f in ("stochastic", "split8", "split16")],
    ids=str,
)
def test_a_weight_overflows_just_where_it_does_in_torch(dtype, weight_format, backend):
    largest = torch.tensor(torch.finfo(dtype).max)
    spacing = 2**13 if dtype is torch.float16 else 2**16  # In float32's spacings.
    offsets = torch.tensor([0, 1, spacing - 1, *(spacing // 2 + n for n in (-256, -100, -1, 0, 1))])
    values = (largest.view(torch.int32) + offsets.int()).view(torch.float32)
    values = torch.cat([values, -values]).repeat(100, 1)
    found = rounded(values, dtype, backend, weight_format=weight_format)
    assert_same(found, values.to(dtype))


def test_noise_differs_by_seed_step_and_parameter_and_leaves_torchs_generator(backend):
    halfway = torch.full((4096,), 1 + 2.0**-8)
    params = [torch.zeros(4096, dtype=torch.bfloat16) for _ in range(2)]
    for p in params:
        p.grad_dtype, p.grad = torch.float32, None
        p.grad = halfway
    generator = torch.get_rng_state()
    symstep.Optimizer(params, assign, backend=backend, seed=0).step()
    others = [rounded(halfway, torch.bfloat16, backend, **k) for k in ({"seed": 1}, {"steps": 2})]
    assert torch.equal(generator, torch.get_rng_state())
    assert_same(params[0], rounded(halfway, torch.bfloat16, backend))
    for other in (params[1], *others, params[0].roll(1)):
        assert 0.45 < (params[0] == other).float().mean() < 0.55


@HALVES
@pytest.mark.parametrize("layout", LAYOUTS)
def test_noise_is_the_same_in_every_layout_and_back_end(layout, dtype, backend):
    values = torch.randn(SHAPE)
    actual = rounded(values, dtype, backend, arrange=LAYOUTS[layout])
    assert_same(actual, rounded(values, dtype, "torch"))


def test_noise_follows_the_index_across_blocks(backend):
    values = torch.randn(3, 5, 70, 290)
    actual = rounded(values, torch.bfloat16, backend, arrange=LAYOUTS["channels_last"])
    assert_same(actual, rounded(values, torch.bfloat16, "torch"))


@HALVES
def test_state_is_float32_and_follows_the_float32_run(dtype, backend):
    params = parameters(dtype=dtype)
    twins = clones(params, torch.float32)
    ours, theirs = symstep.optim.Adam(params, backend=backend), torch.optim.Adam(twins)
    run(ours, theirs, steps=3)
    assert_close(
        [ours.state[p]["exp_avg"] for p in params], [theirs.state[p]["exp_avg"] for p in twins]
    )
    assert ours.state[params[0]]["exp_avg_sq"].dtype == torch.float32


def test_updates_below_the_spacing_are_not_lost():
    p = torch.ones(10_000, dtype=torch.bfloat16)
    optimizer = symstep.optim.SGD([p], lr=1e-4)
    p.grad = torch.ones_like(p)
    for _ in range(1000):
        optimizer.step()
    assert p.double().mean().item() == pytest.approx(0.9, abs=1e-3)


def test_the_gradients_dtype_may_change_between_steps(backend):
    (p,) = parameters([(20,)])
    p.grad_dtype = None
    expected = p.detach().clone()
    optimizer = symstep.optim.SGD([p], lr=1, backend=backend)
    for dtype in (torch.float32, torch.bfloat16, torch.float64):
        give_gradients([p])
        p.grad = p.grad.to(dtype)
        expected -= p.grad.float()
        optimizer.step()
    assert_same(p, expected)


EVERY_HALF = """
import torch, symstep
def step(rule, w, g):
    w.grad_dtype, w.grad = g.dtype, g
    symstep.Optimizer([w], symstep.rule(rule), weight_format="nearest").step()
    return w
halves = torch.arange(-2**15, 2**15).to(torch.int16).view(torch.float16)
exact = halves.float()
ties = (exact[:-1] + exact[1:]) / 2
values = torch.cat([exact, exact * 1.1, ties, *map(ties.nextafter, (exact[1:], exact[:-1]))])
for given, dtype in ((halves, torch.float32), (values, torch.float16)):
    found = step(lambda w, g, s: g, torch.zeros(len(given), dtype=dtype), given)
    torch.testing.assert_close(found, given.to(dtype), rtol=0, atol=0, equal_nan=True)
    assert (found.signbit() == given.signbit())[given == 0].all()
print("as torch")
"""


def test_float16_needs_no_instructions_of_its_own():
    assert python("-c", EVERY_HALF, NUMBA_CPU_NAME="generic").stdout == "as torch\n"
