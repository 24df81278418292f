"""Reductions over axes, matrices, noise, inputs and branches."""

import ctypes
import math
import mmap

import pytest
import sympy
import torch
from support import assert_close, assert_same, parameters, run, snapshot

import symstep
from symstep import RuleError, call, matmul, mean, norm, reshape, rule, rules, transpose, where
from symstep.runtime.planning import batching

REFERENCES = {
    "total": lambda x, axes: x.sum(axes, keepdim=True),
    "rms": lambda x, axes: x.square().mean(axes, keepdim=True).sqrt(),
    "amin": lambda x, axes: x.amin(axes, keepdim=True),
}


@rule
def along(w, g, s, *, axes=symstep.option((0,))):
    s.init(**dict.fromkeys(REFERENCES, 0))
    for name in REFERENCES:
        setattr(s, name, getattr(symstep, name)(g, over=axes))
    return s.total * g + s.amin + norm(s.rms)


@pytest.mark.parametrize(
    ("shapes", "axes", "order"),
    [
        ([(70, 2100), (35, 144), (0, 70), (70, 0)], (0,), (0, 1)),
        ([(70, 2100), (35, 144)], (-1,), (0, 1)),
        ([(40, 133)], (1,), (1, 0)),
        ([(5,), (1,)], (0,), (0,)),
        ([(50, 45, 3, 3), (50, 45, 1, 1)], (2,), (0, 1, 2, 3)),
        ([(6, 35, 3, 3)], (0, 3), (0, 2, 3, 1)),
    ],
    ids=str,
)
def test_reductions_over_axes_in_any_layout(shapes, axes, order, backend):
    params = [torch.empty_permuted(s, order, dtype=torch.float64).normal_() for s in shapes]
    optimizer = symstep.Optimizer(params, along, axes=axes, backend=backend)
    run(optimizer)
    params[0].grad[(-1,) * params[0].ndim] = 9
    optimizer.step()
    for p in filter(torch.Tensor.numel, params):
        found = {name: reference(p.grad, axes) for name, reference in REFERENCES.items()}
        assert_close([optimizer.state[p][name] for name in found], list(found.values()))
        assert_close([p], [found["total"] * p.grad + found["amin"] + found["rms"].norm()])


def test_nan_stays_in_its_row(backend):
    p = torch.zeros(3, 200)
    p.grad = torch.ones(3, 200)
    p.grad[1, 150] = math.nan
    symstep.Optimizer([p], rule(lambda w, g, s: symstep.amax(g, over=1)), backend=backend).step()
    assert p.isnan().all(1).tolist() == p.isnan().any(1).tolist() == [False, True, False]


def test_tensors_of_different_shapes_share_their_launches():
    optimizer = symstep.optim.Adafactor(parameters([(40 + n, 300 - 7 * n) for n in range(20)]))
    run(optimizer)
    assert len(optimizer.describe_step().plan.batches) == 1


def test_rounding_noise_is_the_same_in_tiled_and_flat_stages(backend):
    p = torch.randn(5, 40, 3, 3).bfloat16().to(memory_format=torch.channels_last)
    twin = p.clone()
    tiled = symstep.Optimizer(
        [p], rule(lambda w, g, s: w - g * sympy.sign(norm(g, 0))), backend=backend, seed=0
    )
    run(tiled, symstep.Optimizer([twin], rule(lambda w, g, s: w - g), backend=backend, seed=0))
    assert_same(p, twin)


@rule
def whitened(w, g, s, *, beta=0.5):
    rows = w.shape[0]
    flat = reshape(g, (rows, -1))
    s.moment = beta * s.moment + matmul(flat, transpose(flat))
    values, vectors = call(torch.linalg.eigh, s.moment, shape=[(rows,), (rows, rows)])
    s.root = matmul(vectors / sympy.sqrt(values), transpose(vectors))
    return w - reshape(matmul(s.root, flat), w.shape) * norm(s.moment) / mean(
        symstep.amax(s.moment, 0)
    )


def test_matrix_state_and_torch_calls_with_paused_tensors_in_small_batches(backend, monkeypatch):
    monkeypatch.setattr(batching, "LARGEST_MATRIX_BATCH", {"cpu": 50, "other": 50})
    params = parameters([(3, 8), (3, 8), (3, 8), (4, 4), (3, 2, 2, 2)], torch.float64)
    params[-1].data = params[-1].data.to(memory_format=torch.channels_last)
    expected, moments = [p.detach().clone() for p in params], [0] * len(params)
    optimizer = symstep.Optimizer(params, whitened, backend=backend)
    for paused in (None, 0, 2):
        for n, p in enumerate(params):
            p.grad = None if n == paused else torch.randn_like(p)
            if n != paused:
                flat = p.grad.flatten(1)
                moments[n] = moment = 0.5 * moments[n] + flat @ flat.T
                values, vectors = torch.linalg.eigh(moment)
                step = vectors / values.sqrt() @ vectors.T @ flat
                expected[n] -= step.view(p.shape) * moment.norm() / moment.amax(0).mean()
        optimizer.step()
    torch.testing.assert_close(params, expected)
    assert_close([optimizer.state[p]["moment"] for p in params], moments)


@pytest.mark.parametrize(
    ("value", "message"),
    [
        (lambda w, g: matmul(g, g), r"cannot multiply \[3, 5\] by \[3, 5\]"),
        (lambda w, g: g + transpose(g), "do not broadcast"),
        (lambda w, g: reshape(g, (2, -1)), "cannot make"),
        (lambda w, g: mean(g, over=2), "no axis 2"),
        (lambda w, g: call(torch.t, g, shape=w.shape), r"returns the shapes \[\[5, 3\]\]"),
        (lambda w, g: call(torch.linalg.inv, g, shape=w.shape), "square"),
    ],
)
def test_shapes_that_do_not_fit_are_refused_naming_the_equation_and_the_parameter(value, message):
    def misfit(w, g, s):
        s.m = s.m + g
        s.odd = value(w, s.m)
        return w - s.odd

    p = torch.ones(3, 5, requires_grad=True)
    p.grad = torch.ones(3, 5)
    with pytest.raises(RuleError, match=rf"test_axes.py:\d+.*`odd`.*{message}.*'layer'.*\[3, 5\]"):
        symstep.Optimizer([("layer", p)], rule(misfit)).step()
    assert p.eq(1).all()


def test_muon_names_the_vector_that_it_cannot_step():
    with pytest.raises(RuleError, match=r"another rule.*'bias'"):
        symstep.optim.Muon(torch.nn.Linear(2, 2).named_parameters())


def test_a_torch_call_runs_only_on_its_steps(backend):
    calls = []

    def noted(x):
        calls.append(not x.is_meta and bool(x.eq(1).all()))
        return -x

    def sometimes(w, g, s):
        return w + where(sympy.Eq(sympy.Mod(s.t, 3), 0), 2 * call(noted, g, shape=w.shape), g)

    a, b = torch.zeros(2, 2), torch.zeros(2, 2)
    optimizer = symstep.Optimizer([a, b], rule(sometimes), backend=backend)
    for step in range(4):
        a.grad, b.grad = torch.ones(2, 2), torch.ones(2, 2) if step > 1 else None
        optimizer.step()
    assert (calls.count(True), a[0, 0], b[0, 0]) == (1, 1, 2)


@pytest.mark.parametrize("chosen", ["numba", "triton"])
def test_lookahead_does_not_touch_its_slow_weights_between_syncs(chosen):
    """Their memory is made unreadable, so a touch would crash."""
    pytest.importorskip(chosen)
    (p,) = parameters([(3000,)])
    optimizer = symstep.Optimizer([p], rules.lookahead(rules.sgd), backend=chosen)
    run(optimizer)
    memory = mmap.mmap(-1, p.nbytes)
    slow = torch.frombuffer(memory, dtype=p.dtype).copy_(optimizer.state[p]["slow"])
    optimizer.state[p]["slow"], before = slow, slow.clone()
    run(optimizer)
    for protection, steps in ((0, 2), (mmap.PROT_READ | mmap.PROT_WRITE, 1)):
        assert not ctypes.CDLL(None).mprotect(
            ctypes.c_void_p(slow.data_ptr()), p.nbytes, protection
        )
        run(optimizer, steps=steps)
    assert_same(p, slow)
    assert not torch.equal(slow, before)


@rule
def noisy(w, g, s):
    s.init(a=0, b=0)
    s.a, s.b = symstep.uniform(), symstep.uniform()
    return symstep.normal()


def test_noise_has_its_distribution_and_comes_from_the_seed(backend):
    def draw(steps=1, layout=torch.contiguous_format, seed=0):
        p = torch.zeros(10, 20, 10, 10).to(memory_format=layout)
        p.grad = p.clone()
        optimizer = symstep.Optimizer([p], noisy, backend=backend, seed=seed)
        for _ in range(steps):
            optimizer.step()
        return torch.stack([optimizer.state[p]["a"], optimizer.state[p]["b"], p]).flatten(1)

    draws = draw()
    levels = torch.stack([draws[0], torch.special.ndtr(draws[2])]).sort().values
    # Kolmogorov's limit at the 0.1% level, and four standard errors of a correlation.
    assert (levels - torch.linspace(0, 1, 20_000)).abs().max() < 1.95 / 20_000**0.5
    others = torch.cat([draws, draw(seed=1), draw(steps=2), draws.roll(1, 1)])
    assert (others.corrcoef() - torch.eye(12)).abs().max() < 4 / 20_000**0.5
    assert_same(draw(layout=torch.channels_last), draws)


@rule
def polyak(w, g, s, *, loss=symstep.step_input(), least=0.0):
    return w - (loss - least) / norm(g, over="model") ** 2 * g


def test_the_loss_comes_by_name_or_from_the_closure(backend):
    p = torch.tensor([3.0, 4.0], requires_grad=True)
    optimizer = symstep.Optimizer([p], polyak, backend=backend)

    def closure():
        optimizer.zero_grad()
        (loss := p.square().sum()).backward()
        return loss

    optimizer.step(closure)
    optimizer.step(loss=closure())
    optimizer.step(loss=closure().item())
    assert p.tolist() == [0.375, 0.5]
    before = snapshot(optimizer)
    for inputs in ({}, {"loss": 1.0, "los": 1.0}):
        with pytest.raises(TypeError, match=r"takes the inputs \['loss'\]"):
            optimizer.step(**inputs)
    assert_same(snapshot(optimizer), before)
    assert "loss" not in optimizer.state_dict()["param_groups"][0]


def test_a_call_that_needs_values_is_tried_before_any_write_and_blamed_when_it_fails():
    def stepped(function, gradient):
        def calling(w, g, s):
            s.m = s.m + g
            s.root = call(function, s.m, shape=w.shape)
            return w - s.root

        p.grad = gradient
        optimizers.append(symstep.Optimizer([("layer", p)], rule(calling), backend="torch"))
        optimizers[-1].step()

    p, optimizers = torch.ones(2, 2, requires_grad=True), []
    with pytest.raises(RuleError, match=r"`root`.*returns the shapes.*'layer'"):
        stepped(lambda x: x[0] * x.sum().item(), torch.eye(2))
    assert not optimizers[0].state
    with pytest.raises(RuleError, match=r"(?s)`root`.*positive-definite.*partly done.*'layer'"):
        stepped(torch.linalg.cholesky, -torch.eye(2))


def test_a_large_gram_matrix_is_whole_and_right():
    @rule
    def gram(w, g, s):
        s.moment = s.moment + matmul(g, transpose(g))
        return w - g

    (p,) = parameters([(600, 5)], torch.float64)
    run(optimizer := symstep.Optimizer([p], gram, backend="torch"))
    assert_close([optimizer.state[p]["moment"]], [p.grad @ p.grad.T])
