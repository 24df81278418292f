"""Compact state and split weights, and the defects that they have in other libraries."""

import math

import pytest
import sympy
import torch
from support import (
    assert_same,
    clones,
    give_gradients,
    parameters,
    params_of,
    run,
    snapshot,
    through_file,
)
from torch.utils._python_dispatch import TorchDispatchMode

import symstep
from benchmarks.workloads import WORKLOADS
from symstep import RuleError, rule, rules
from symstep.codegen.compiler import program_of

COMPACT = ["bfloat16", "int8"]
SMALLEST = {"state_format": "int8", "weight_format": "split8"}
SHAPES = [(), (0, 40), (70,), (5, 9), (19, 150), (3, 5, 3, 3)]


def decoded(optimizer, key, index=0):
    return optimizer.float32_state_dict()["state"][index][key]


def channels_last(params):
    for p in params:
        p.data = p.data.to(memory_format=torch.channels_last) if p.ndim == 4 else p.data
    return params


@pytest.mark.parametrize("scale", [1e-12, 1e6])
@pytest.mark.parametrize("state_format", COMPACT)
def test_adamw_stays_near_torch_for_any_size_of_gradient(state_format, scale, backend):
    start = channels_last(parameters(SHAPES))
    ours = symstep.optim.AdamW(clones(start), eps=1e-20, state_format=state_format, backend=backend)
    theirs = torch.optim.AdamW(clones(start), eps=1e-20)
    for _ in range(6):
        give_gradients(params_of(ours), params_of(theirs), scale=scale)
        ours.step(), theirs.step()
    # Codes lie up to 6% apart and bfloat16 values 0.8%, and each step rounds once.
    tolerance = {"int8": 0.03, "bfloat16": 0.004}[state_format]
    for mine, other, before in zip(params_of(ours), params_of(theirs), start, strict=True):
        assert (mine - other).norm() <= tolerance * (other - before).norm() + 1e-6


@pytest.mark.parametrize(
    "chosen", [rules.lamb, rules.centralised(rules.sgd), rules.sm3], ids=lambda r: r.name
)
def test_back_ends_round_alike_across_reductions(chosen, backend):
    start = channels_last(parameters([(19, 150), (3, 5, 3, 3)], torch.bfloat16))
    options = SMALLEST | ({"momentum": 0.9} if "momentum" in chosen.keywords else {})
    ours, plain = (
        symstep.Optimizer(clones(start), chosen, backend=name, seed=0, **options)
        for name in (backend, "torch")
    )
    run(ours, plain, steps=2)
    codes = [key for key in plain.state[params_of(plain)[0]] if key.endswith("_codes")]
    assert codes
    for mine, other in zip(*(o.state.values() for o in (ours, plain)), strict=True):
        for key in other.keys() & codes:  # Sums in another order can tip a rare rounding.
            assert (mine[key] != other[key]).float().mean() < 0.01


@pytest.mark.parametrize("state_format", COMPACT)
def test_a_second_moment_decays(state_format, device):
    (p,) = parameters([(64, 256)])
    optimizer = symstep.optim.AdamW([p], state_format=state_format)
    run(optimizer)
    before = decoded(optimizer, "exp_avg_sq").clone()
    p.grad.zero_()
    for _ in range(1000):
        optimizer.step()
    assert (decoded(optimizer, "exp_avg_sq").sum() / before.sum()).item() == pytest.approx(
        0.368, 0.01
    )


@rule
def centred(w, g, s, *, lr=1.0):
    s.m, s.v = 0.9 * s.m + 0.1 * g, 0.9 * s.v + 0.1 * g**2
    s.variance = sympy.Max(s.v - s.m**2, 0)
    return w - lr * g / (sympy.sqrt(s.variance) + 1e-8)


@rule
def unsure(w, g, s, *, lr=1.0):
    s.v = 0.9 * s.v + 0.1 * g * abs(g)
    return w - lr * g / (sympy.sqrt(abs(s.v)) + 1e-8)


@pytest.mark.parametrize(
    "chosen", [*rules.CATALOGUE.values(), centred, unsure], ids=lambda r: r.name
)
def test_an_outlier_does_not_make_its_neighbours_explode(chosen):
    def largest_move(state_format):
        torch.manual_seed(0)
        p, moves = torch.zeros(16, 32), []
        optimizer = symstep.Optimizer([p], chosen, state_format=state_format, backend="torch")
        for _ in range(5):
            p.grad = (1 + 0.3 * torch.randn_like(p)) * torch.tensor([1e4] + [1e-2] * 31)
            before = p.clone()
            optimizer.step()
            moves.append((p - before).abs().max())
        return max(moves)

    # The coarsest step of a first moment is about twice the least that its denominator can be.
    assert largest_move("int8") <= 3 * largest_move("float32")


@pytest.mark.parametrize("weight_format", ["stochastic", "split16", "split8"])
def test_small_decay_is_not_lost(weight_format, device):
    p = torch.ones(64, 256, dtype=torch.bfloat16)
    p.grad = torch.zeros_like(p)
    optimizer = symstep.optim.AdamW([p], lr=1e-3, weight_decay=0.01, weight_format=weight_format)
    for _ in range(2000):
        optimizer.step()
    assert 1 - p.float().mean().item() == pytest.approx(1 - (1 - 1e-5) ** 2000, rel=0.02)


def test_split16_follows_float32_to_the_bit(backend):
    params = parameters(dtype=torch.bfloat16)
    masters = clones(params, torch.float32)
    ours = symstep.optim.AdamW(params, weight_format="split16", backend=backend)
    wide = symstep.optim.AdamW(masters, backend=backend)
    run(ours, wide, steps=6)
    for p, master in zip(params, masters, strict=True):
        high, low = (ours.state[p][f"weight_residual{suffix}"].int() for suffix in ("", "_low"))
        bits = p.detach().float().view(torch.int32) + high * 256 + low % 256
        assert_same(bits.view(torch.float32), master)
        torch.testing.assert_close(p, master.bfloat16())


@pytest.mark.parametrize("weight_format", ["split16", "split8"])
def test_edited_weights_are_respected(weight_format, backend):
    (p,) = parameters([(500,)], torch.bfloat16)
    optimizer = symstep.optim.SGD([p], lr=0.01, weight_format=weight_format, backend=backend)
    run(optimizer)
    edited = torch.tensor([0.0, -0.0, 3.0, math.inf, math.nan]).repeat(100).bfloat16()
    p.data.copy_(edited)
    p.grad.zero_()
    optimizer.step()
    torch.testing.assert_close(p, edited, rtol=2**-7, atol=1e-38, equal_nan=True)


@pytest.mark.parametrize("state_format", COMPACT)
def test_state_overflows_only_where_the_nearest_value_does(state_format, backend):
    @rule
    def last(w, g, s):
        s.a, s.b = s.a / 2 + g, s.b / 2 + abs(g)
        return w - s.a / s.b

    largest = {"bfloat16": 0x7F7F7FFF, "int8": 0x7F7FFFFF}[state_format]
    values = (largest - torch.arange(40)).int().view(torch.float32)
    values = torch.cat([values, -values, torch.tensor([math.inf])])[:, None].repeat(1, 32)
    p = torch.zeros_like(values)
    p.grad = values
    optimizer = symstep.Optimizer([p], last, state_format=state_format, backend=backend)
    optimizer.step()
    for key, exact in (("a", values), ("b", values.abs())):
        found = decoded(optimizer, key)
        torch.testing.assert_close(found[:-1], exact[:-1], rtol=2**-8, atol=0)
        assert not found[-1].isfinite().any()


def test_buffers_and_tensors_get_noise_of_their_own(backend):
    @rule
    def twins(w, g, s):
        s.a, s.b = s.a / 2 + g, s.b / 2 + g
        return w - s.a * s.b

    params = [torch.zeros(20_000) for _ in range(2)]
    optimizer = symstep.Optimizer(params, twins, state_format="bfloat16", backend=backend)
    for p in params:
        p.grad = torch.full_like(p, 1 + 2**-8)
    optimizer.step()
    draws = torch.stack([optimizer.state[p][k].float() for p in params for k in "ab"])
    draws = torch.cat([draws, draws.roll(1, 1)])
    assert (draws.corrcoef() - torch.eye(8)).abs().max() < 4 / 20_000**0.5


@pytest.mark.parametrize(
    ("chosen", "options", "expected"),
    [
        (
            rules.adam,
            {"weight_decay": 1, "amsgrad": True},
            {"exp_avg": "int8", "exp_avg_sq": "uint8"},
        ),
        (rules.ema(rules.lookahead(rules.lion)), {}, {"exp_avg": "int8"}),
        (rules.schedule_free_adamw, {}, {"exp_avg_sq": "uint8"}),
        (rules.adopt, {}, {"exp_avg": "int8", "exp_avg_sq": "uint8"}),
        (rules.rmsprop, {"centered": True, "momentum": 0.9}, {"momentum_buffer": "int8"}),
        (rules.rprop, {}, {"prev": "int8"}),
        (rules.muon, {}, {"momentum_buffer": "int8"}),
        *[(r, {}, {}) for r in (rules.adagrad, rules.ftrl, rules.asgd, rules.model_average)],
        (rules.adafactor, {}, {}),
        (rules.adagrad, {"state_format": {"sum": "int8"}}, {"sum": "uint8"}),
        (
            rules.adamw,
            {"state_format": {"*": "int8", "exp_avg": "bfloat16"}},
            {"exp_avg": "bfloat16", "exp_avg_sq": "uint8"},
        ),
        (rules.adamw, {"shape": (4096,)}, {}),
        (rules.adamw, {"shape": (4096, 8)}, {}),
    ],
)
def test_the_equations_decide_what_is_compact(chosen, options, expected):
    state = program_of(chosen, **{"state_format": "int8"} | options).state
    assert {s.key: s.encoding.dtype for s in state if s.encoding.dtype.size < 4} == expected


@pytest.mark.parametrize("chosen", rules.CATALOGUE.values(), ids=lambda r: r.name)
def test_every_rule_steps_and_resumes_to_the_bit_in_the_smallest_formats(chosen):
    start = parameters([(9, 40)], torch.bfloat16)
    first = symstep.Optimizer(start, chosen, backend="torch", seed=3, **SMALLEST)
    run(first, steps=4)
    second = symstep.Optimizer(clones(start), chosen, backend="torch", **SMALLEST)
    second.load_state_dict(through_file(first.state_dict()))
    run(first, second, steps=8)
    assert_same(snapshot(second), snapshot(first))
    assert start[0].isfinite().all()


FORMATS = [("float32", "stochastic"), ("bfloat16", "split16"), ("int8", "split8")]


@pytest.mark.parametrize("source", FORMATS, ids=str)
@pytest.mark.parametrize("target", FORMATS, ids=str)
def test_a_checkpoint_loads_into_any_format_and_layout(source, target):
    def build(params, formats):
        return symstep.optim.AdamW(
            params, state_format=formats[0], weight_format=formats[1], backend="torch"
        )

    first = build(channels_last(parameters(SHAPES, torch.bfloat16)), source)
    run(first, steps=3)
    second = build(
        [p.detach().contiguous().clone().requires_grad_() for p in params_of(first)], target
    )
    run(second)
    keys = [set(entry) for entry in second.state.values()]
    second.load_state_dict(through_file(first.state_dict()))
    assert [set(entry) for entry in second.state.values()] == keys
    for index in range(len(SHAPES)):
        for key in ("exp_avg", "exp_avg_sq"):
            ours, theirs = (decoded(o, key, index) for o in (second, first))
            assert (ours - theirs).norm() <= theirs.norm() / 32
    if source != target and "stochastic" not in source + target:
        assert_same(*(o.state[params_of(o)[4]]["weight_residual"] for o in (first, second)))


def test_torch_goes_on_from_a_float32_checkpoint_and_formats_change_mid_run():
    ours = symstep.optim.AdamW(parameters([(8, 64)]), state_format="int8", backend="torch")
    run(ours, steps=3)
    theirs = torch.optim.AdamW(clones(params_of(ours)))
    theirs.load_state_dict(through_file(ours.float32_state_dict()))
    ours.param_groups[0]["state_format"] = "float32"
    run(ours, theirs, steps=3)
    torch.testing.assert_close(params_of(ours), params_of(theirs))
    assert set(ours.state[params_of(ours)[0]]) == {"step", "exp_avg", "exp_avg_sq"}


@pytest.mark.parametrize("lazy", [False, True])
def test_sparse_rows_get_the_dense_result(lazy, backend):
    start = parameters([(20, 40)])
    sparse, dense = (
        symstep.Optimizer(
            clones(start), rules.adam, state_format="int8", backend=backend, lazy=lazy, seed=0
        )
        for _ in range(2)
    )
    for _ in range(3):
        grad = torch.randn(20, 40) * (torch.arange(20) % 3 == 0)[:, None]
        params_of(sparse)[0].grad, params_of(dense)[0].grad = grad.to_sparse(1), grad
        sparse.step(), dense.step()
    assert_same(params_of(sparse), params_of(dense))


def test_gpt2_takes_3_3_bytes_a_parameter_and_never_has_float32_state():
    class Largest(TorchDispatchMode):
        elements = 0

        def __torch_dispatch__(self, function, types, args=(), keywords=None):
            result = function(*args, **keywords or {})
            if getattr(result, "dtype", None) is torch.float32:
                self.elements = max(self.elements, result.numel())
            return result

    workload = WORKLOADS["gpt2"]
    params = [torch.empty(s, dtype=torch.bfloat16, requires_grad=True) for s in workload.shapes]
    for p in params:
        p.grad = p.detach().zero_()
    with Largest() as watch:
        (optimizer := symstep.optim.AdamW(params, **SMALLEST)).step()
        optimizer.load_state_dict(optimizer.state_dict())
    held = sum(x.nbytes for entry in optimizer.state.values() for x in entry.values())
    assert held <= 3.3 * workload.numel
    assert watch.elements == params[0].numel() // 32  # Its scales.


@pytest.mark.parametrize(
    ("chosen", "dtype", "options", "error", "message"),
    [
        (rules.adamw, torch.float16, {"weight_format": "split8"}, RuleError, "splits bfloat16"),
        (
            rules.adamw,
            torch.float32,
            {"state_format": {"exp_avgs": "int8"}},
            ValueError,
            "mean `exp_avg`",
        ),
        (rules.adamw, torch.float32, {"state_format": {"exp_avg": "int4"}}, ValueError, "one of"),
        (
            rules.adafactor,
            torch.float32,
            {"state_format": {"row_var": "int8"}},
            RuleError,
            "each element",
        ),
    ],
)
def test_formats_that_cannot_be_had_are_refused(chosen, dtype, options, error, message):
    with pytest.raises(error, match=message):
        symstep.Optimizer(parameters([(4, 64)], dtype), chosen, **options)
