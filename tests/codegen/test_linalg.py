"""The matrix functions against NumPy and SciPy, in each way that a rule can be run."""

import math

import numpy as np
import pytest
import torch
from support import assert_same, clones, parameters, run, through_file
from sympy import Eq, Mod

import symstep
from symstep import (
    RuleError,
    call,
    concat,
    diag,
    eigh,
    eye,
    gather,
    matrix_power,
    normal,
    option,
    permute,
    qr,
    quantile,
    reshape,
    rule,
    scatter,
    solve_triangular,
    svd,
    topk,
    trace,
    triu,
    uniform,
    where,
    zeros,
)  # fmt: skip

scipy_linalg = pytest.importorskip("scipy.linalg")


def turned(x):
    return x.swapaxes(-1, -2)


def gram(x):
    return x @ turned(x)


def each(function, x):
    return np.reshape([function(m) for m in x.reshape(-1, *x.shape[-2:])], (*x.shape[:-1], -1))


def largest(x, k):
    return np.argsort(-x, -1)[..., :k]


def sparsified(x):
    kept = np.zeros_like(x)
    np.put_along_axis(kept, largest(abs(x), 2), np.take_along_axis(x, largest(abs(x), 2), -1), -1)
    return kept


def of_top(g):
    indices = topk(abs(g), 2)[1]
    return scatter(gather(g, indices), indices, 6)


# Each is what a rule makes of a gradient with 4 rows and 6 columns, and what NumPy does.
CASES = {
    "product": (lambda g: g @ g.T, gram),
    "with_vectors": (lambda g: g @ (2 * eye(6))[1], lambda g: 2 * g[..., 1]),
    "from_the_left": (lambda g: eye(4)[2] @ g @ eye(6), lambda g: g[..., 2, :]),
    "normalised": (
        lambda g: g / trace(g @ g.T),
        lambda g: g / (g * g).sum((-2, -1), keepdims=True),
    ),
    "diagonal": (lambda g: diag(g[..., :4]), lambda g: np.diagonal(g, 0, -2, -1)),
    "embedded": (lambda g: diag(reshape(g, (-1,))[:3]), lambda g: np.diag(g.ravel()[:3])),
    "upper": (lambda g: triu(g, 1), lambda g: np.triu(g, 1)),
    "cube": (
        lambda g: matrix_power(g[..., :4], 3),
        lambda g: np.linalg.matrix_power(g[..., :4], 3),
    ),
    "inverse_root": (
        lambda g: matrix_power(g @ g.T + eye(4), -0.25),
        lambda g: each(
            lambda m: scipy_linalg.fractional_matrix_power(m, -0.25), gram(g) + np.eye(4)
        ),
    ),
    "indefinite": (
        lambda g: matrix_power(g @ g.T - 5 * eye(4), -1),
        lambda g: np.linalg.inv(gram(g) - 5 * np.eye(4)),
    ),
    "eigenvalues": (lambda g: eigh(g @ g.T)[0], lambda g: np.linalg.eigvalsh(gram(g))),
    "eigenvectors": (lambda g: eigh(g @ g.T)[1] ** 2, lambda g: np.linalg.eigh(gram(g))[1] ** 2),
    "q": (lambda g: qr(g.T)[0] ** 2, lambda g: np.linalg.qr(turned(g))[0] ** 2),
    "r": (lambda g: qr(g)[1] ** 2, lambda g: np.linalg.qr(g)[1] ** 2),
    "singular": (lambda g: svd(g)[1], lambda g: np.linalg.svd(g)[1]),
    "polar": (
        lambda g: svd(g)[0] @ svd(g)[2],
        lambda g: each(lambda m: scipy_linalg.polar(m)[0], g),
    ),
    "solved": (
        lambda g: solve_triangular(g @ g.T, g, upper=True),
        lambda g: np.linalg.solve(np.triu(gram(g)), g),
    ),
    "solved_right": (
        lambda g: solve_triangular(g.T @ g, g, upper=False, left=False),
        lambda g: g @ np.linalg.inv(np.tril(gram(turned(g)))),
    ),
    "solved_by_one": (lambda g: solve_triangular(2 * eye(4), g, upper=True), lambda g: g / 2),
    "padded": (
        lambda g: concat([zeros((2,)), reshape(g, (-1,))]),
        lambda g: np.pad(g.ravel(), (2, 0)),
    ),
    "numpy_ints": (
        lambda g: matrix_power(g[..., : np.int64(4)], 2.0),
        lambda g: g[..., :4] @ g[..., :4],
    ),
    "sliced": (lambda g: g[..., ::-2, None, 1:-1][1], lambda g: g[..., ::-2, None, 1:-1][1]),
    "permuted": (
        lambda g: permute(reshape(g, (-1, 2, 3)), (2, 0, 1)),
        lambda g: g.reshape(-1, 2, 3).transpose(2, 0, 1),
    ),
    "joined": (
        lambda g: concat([g[..., 4:], 2 * g], -1),
        lambda g: np.concatenate([g[..., 4:], 2 * g], -1),
    ),
    "top": (lambda g: topk(g, 2, -2)[0], lambda g: -np.sort(-g, -2)[..., :2, :]),
    "indices": (lambda g: topk(g, 3)[1], lambda g: largest(g, 3)),
    "sparse": (of_top, sparsified),
    "mask": (lambda g: scatter(1, topk(abs(g), 2)[1], 6), lambda g: sparsified(g) != 0),
    "median": (lambda g: g - quantile(g, 0.5), lambda g: g - np.median(g)),
    "quantiles": (lambda g: quantile(g, 0.3, -2), lambda g: np.quantile(g, 0.3, -2, keepdims=True)),
    "called": (lambda g: call(torch.tril, g, diagonal=-1), lambda g: np.tril(g, -1)),
    "called_twice": (lambda g: call(torch.sort, g.T, dim=-1)[0], lambda g: np.sort(turned(g), -1)),
}


def keeping(**cases):
    """A rule whose state holds each function of the gradient."""

    def kept(w, g, s):
        for name, case in cases.items():
            s.init(**{name: 0})
            setattr(s, name, where(s.t > 0, case(g), getattr(s, name)))
        return w

    return rule(kept)


EVERYTHING = keeping(**{name: ours for name, (ours, _) in CASES.items()})


def state_after(chosen, *gradients, **settings):
    params = [torch.zeros_like(g) for g in gradients]
    for p, g in zip(params, gradients, strict=True):
        p.grad = g
    optimizer = symstep.Optimizer(params, chosen, **{"backend": "torch"} | settings)
    optimizer.step()
    return [optimizer.state[p] for p in params]


def assert_as_numpy(state, gradient, tolerance):
    for name, (_, theirs) in CASES.items():
        expected = np.asarray(theirs(gradient.double().cpu().numpy()), dtype=float)
        assert state[name].shape == expected.shape, name
        assert abs(state[name].cpu().numpy() - expected).max() <= tolerance * abs(expected).max(), (
            name
        )


def test_each_function_agrees_with_numpy(backend):
    gradients = [torch.randn(4, 6), torch.randn(4, 6)]
    for state, g in zip(
        state_after(EVERYTHING, *gradients, backend=backend), gradients, strict=True
    ):
        assert_as_numpy(state, g, 1e-4)


@pytest.mark.parametrize("shape", [(4, 6), (4, 4, 6)])
def test_leading_axes_are_a_batch_in_steps_in_the_pure_function_and_in_a_file(shape):
    w, g = torch.randn(2, *shape, dtype=torch.float64)
    assert_as_numpy(state_after(EVERYTHING, g, -g)[0], g, 1e-10)
    step = symstep.functional(EVERYTHING)
    assert_as_numpy(step([w], [g], step.init([w]))[1][0], g, 1e-10)
    scope = {}
    exec(symstep.export(EVERYTHING, shapes=[shape]), scope)
    w.grad, exported = g, scope["Kept"]([w])
    exported.step()
    assert_as_numpy(exported.state[w], g, 1e-10)


DECOMPOSED = keeping(
    by_eigh=lambda g: eigh(g)[1] * eigh(g)[0] @ eigh(g)[1].T,
    by_qr=lambda g: qr(g)[0] @ qr(g)[1],
    by_svd=lambda g: svd(g)[0] @ diag(svd(g)[1]) @ svd(g)[2],
    by_roots=lambda g: matrix_power(g, 0.5) @ matrix_power(g, 0.5),
    by_inverse=lambda g: matrix_power(g, 0.75) @ matrix_power(g, -0.5) @ matrix_power(g, 0.75),
)
WAYS = "by_eigh", "by_qr", "by_svd", "by_roots", "by_inverse"


@pytest.mark.parametrize("scale", [0, 1e-36, 1, 1e36])
@pytest.mark.parametrize("rank", [1, 3, 8])
def test_decompositions_survive_zero_low_rank_and_bad_scales(rank, scale, device):
    x = gram(torch.randn(8, rank)) * scale
    (state,) = state_after(DECOMPOSED, x)
    for name in WAYS:
        assert (state[name] - x).abs().max() <= 1e-4 * x.abs().max(), name


@pytest.mark.parametrize("bad", [math.nan, math.inf])
def test_a_matrix_that_is_not_finite_spoils_itself_alone(bad, device):
    good, spoilt = gram(torch.randn(2, 5, 5))
    spoilt[0, 4] = bad
    first, second = state_after(DECOMPOSED, spoilt, good)
    for name in WAYS:
        assert first[name].isnan().all()
        torch.testing.assert_close(second[name], good, rtol=1e-4, atol=1e-4)


def test_the_root_of_a_matrix_that_is_not_symmetric_is_nan():
    (state,) = state_after(keeping(root=lambda g: matrix_power(g, 0.5)), torch.ones(3, 3).triu())
    assert state["root"].isnan().all()


def test_odd_indices_and_ties_have_one_meaning(device):
    values = torch.tensor([[5.0, 6, 7], [2, 0, 2], [0, 3, 1], [0, -1, 0.5], [math.nan, 1, 1]])
    chosen = keeping(
        taken=lambda g: gather(g[:1], g[1:], -1),
        put=lambda g: scatter(g[:1], g[1:], 3),
        order=lambda g: topk(g, 3)[1],
    )
    (state,), nan = state_after(chosen, values), math.nan
    np.testing.assert_equal(
        state["taken"].tolist(), [[7, 5, 7], [5, nan, 6], [5, nan, nan], [nan, 6, 6]]
    )
    np.testing.assert_equal(state["put"].tolist(), [[6, 0, 7], *[[nan] * 3] * 3])
    assert state["order"].tolist() == [[2, 1, 0], [0, 2, 1], [1, 2, 0], [2, 0, 1], [0, 1, 2]]


def test_random_subscripts_select_as_numpys_do():
    generator, g = np.random.default_rng(0), torch.randn(3, 4, 5)

    def entry():
        start, stop = (generator.choice([None, *range(-6, 7)]) for _ in range(2))
        cut = slice(start, stop, generator.choice([None, 2, -1, -3]))
        return [int(generator.integers(-3, 3)), None, cut, cut][generator.integers(4)]

    indices = [[entry() for _ in range(generator.integers(1, 4))] for _ in range(40)]
    for index in indices[::2]:
        index.insert(generator.integers(len(index) + 1), ...)
    cases = {f"x{n}": lambda g, index=tuple(index): g[index] for n, index in enumerate(indices)}
    (state,) = state_after(keeping(**cases), g)
    for name, case in cases.items():
        np.testing.assert_array_equal(state[name], case(g.numpy()), strict=True)


def test_noise_of_any_shape_is_fresh_and_is_the_weights_noise_reshaped(backend):
    shaped = keeping(x=lambda g: normal((50, 40)), u=lambda g: uniform((2000,)))
    first, second = state_after(shaped, torch.zeros(3), torch.zeros(3), backend=backend, seed=1)
    (flat,) = state_after(keeping(x=lambda g: normal()), torch.zeros(2000), seed=1)
    torch.testing.assert_close(first["x"], flat["x"].view(50, 40))
    assert abs(first["u"].mean() - 0.5) < 0.03
    assert abs((first["x"] * second["x"]).mean()) < 0.1


@rule
def shampoo(w, g, s, *, lr=0.1, power=-0.25, eps=1e-2, every=option(2)):
    rows, columns = w.shape
    s.init(left=eps * eye(rows), right=eps * eye(columns))
    s.left, s.right = s.left + g @ g.T, s.right + g.T @ g
    s.is_due = Eq(Mod(s.t - 1, every), 0)
    s.left_root = where(s.is_due, matrix_power(s.left, power), s.left_root)
    s.right_root = where(s.is_due, matrix_power(s.right, power), s.right_root)
    return w - lr * s.left_root @ g @ s.right_root


def test_a_rule_resumes_to_the_bit(backend):
    first = symstep.Optimizer(ours := parameters([(3, 5), (4, 4)]), shampoo, backend=backend)
    run(first, steps=3)
    second = symstep.Optimizer(theirs := clones(ours), shampoo, backend=backend)
    second.load_state_dict(through_file(first.state_dict()))
    run(first, second, steps=3)
    assert_same(theirs, ours)


def test_a_power_has_its_derivatives_where_eigenvalues_repeat():
    step, w = symstep.functional(shampoo), torch.randn(2, 5, dtype=torch.float64)

    def stepped(g, eps, power):  # The right moment has the eigenvalue `eps` three times.
        return step([w], [g], step.init([w]), eps=eps, power=power)[0][0] @ w.T

    inputs = [x.double().requires_grad_() for x in (torch.randn(2, 5), *torch.tensor([0.1, -0.3]))]
    assert torch.autograd.gradcheck(stepped, inputs, check_forward_ad=True, check_batched_grad=True)


def test_state_that_is_decomposed_is_not_made_compact():
    @rule
    def whitened(w, g, s):
        s.moment = 0.9 * s.moment + g @ g.T
        return w - matrix_power(s.moment, -0.5) @ g

    (state,) = state_after(whitened, torch.randn(32, 32), state_format="int8")
    assert state["moment"].dtype is torch.float32


@pytest.mark.parametrize(
    ("case", "message"),
    [
        (lambda g: g @ g, r"cannot multiply \[4, 6\] by \[4, 6\]"),
        (lambda g: eigh(g)[0], r"`eigh` needs a square matrix, got \[4, 6\]"),
        (lambda g: concat([g, g.T]), r"equal sizes except on axis 0, got \[4, 6\] and \[6, 4\]"),
        (lambda g: solve_triangular(eye(6), g, upper=True), r"rows, got \[6, 6\] and \[4, 6\]"),
        (lambda g: gather(g, g.T), r"got \[4, 6\] and \[6, 4\]"),
        (lambda g: topk(g, 7)[0], r"at least 7 values along axis -1, got \[4, 6\]"),
        (lambda g: permute(g, (0, 0)), "each axis once"),
        (lambda g: g[4], r"long enough for the index 4, got \[4, 6\]"),
        (lambda g: g[0, 0, 0], "needs 3 axes"),
        (lambda g: matrix_power(g @ g.T, g), "one number as the power"),
        (lambda g: g[:2] + g, r"\[4, 6\] and \[2, 6\] do not broadcast"),
    ],
)
def test_a_mistake_in_shapes_names_the_equation_and_the_shapes(case, message):
    with pytest.raises(RuleError, match=f"equation for `x`, .*{message}"):
        state_after(keeping(x=case), torch.ones(4, 6))


@pytest.mark.parametrize(
    ("case", "message"),
    [
        (lambda g: g[g > 0], "plain ints and slices"),
        (lambda g: diag(symstep.mean(g, over=1)), r"for a column write `x \* eye"),
        (lambda g: diag(1 / svd(reshape(g, (2, 2, 6)))[1]), "got a batch of vectors"),
        (lambda g: quantile(g, 90), "a share from 0 to 1"),
        (lambda g: symstep.total(0 * g[:2] + 1), "SymPy cancels"),
        (lambda g: symstep.total(0 * g + g[:1]), "SymPy cancels"),
        (lambda g: symstep.norm(g[0] * g / g), "SymPy cancels"),
        (lambda g: g[::0], "no step of 0"),
        (lambda g: sum(g), "not iterable"),
        (lambda g: 2 @ g, "scales one with"),
        (lambda g: topk(g, 0.5)[0], "plain int"),
        (lambda g: concat(g), "takes a list"),
        (lambda g: call(torch.clamp, g, min=g), "must be a plain value"),
        (lambda g: call(torch.unique, g), "give `shape=`"),
        (lambda g: gather(normal((2**24 + 1,)), g[0]), "cannot hold every index"),
    ],
)
def test_other_mistakes_name_the_way_out(case, message):
    with pytest.raises(RuleError, match=message):
        state_after(keeping(x=case), torch.ones(4, 6))


def test_check_takes_eigenvectors_for_a_free_choice():
    @rule
    def rotated(w, g, s, *, lr=0.1):
        s.basis = eigh(g @ g.T)[1]
        s.sketch = 0.5 * s.sketch + s.basis.T @ g @ normal((w.shape[1], 2))
        return w - lr * s.basis @ (s.basis.T @ g) / (1 + trace(eye(2) + s.sketch.T @ s.sketch))

    assert not symstep.check(rotated, shapes=[(6, 3)], backends=["torch"]).findings


@pytest.mark.parametrize(
    ("power", "is_ambiguous"),
    [
        (lambda g, moment: (g @ g.T + eye(4)) ** -0.25, True),
        (lambda g, moment: (moment + 1) ** 0.5, True),
        (lambda g, moment: 1 / (1 + moment), True),
        (lambda g, moment: moment**2, False),
        (lambda g, moment: matrix_power(moment, -0.25) / (1 + trace(moment)), False),
        (lambda g, moment: ((moment @ g) ** 2 @ g.T) ** 3 / (1 + moment**2) ** 0.5, False),
    ],
)
def test_explain_points_out_a_power_that_may_be_meant_for_the_matrix(power, is_ambiguous):
    @rule
    def powered(w, g, s):
        s.moment = 0.9 * s.moment + 0.1 * g @ g.T
        s.root = power(g, s.moment)
        return w - s.root @ g

    text = symstep.explain(powered, shape=(4, 3))
    assert ("`root = " in text and "use `matrix_power" in text) == is_ambiguous


def test_check_points_it_out_too():
    careless = rule(lambda w, g, s: w - (g @ g.T + 1) ** -0.25 @ g)
    assert "use `matrix_power" in str(symstep.check(careless, shapes=[(2, 2)], backends=["torch"]))


def test_state_that_its_own_equation_slices_is_started_with_zeros():
    def history(w, g, s, *, starts=True):
        if starts:
            s.init(last=zeros((2, *w.shape)))
        s.last = concat([g[None], s.last[:1]])
        return w

    assert state_after(rule(history), torch.ones(2))[0]["last"].tolist() == [[1, 1], [0, 0]]
    with pytest.raises(RuleError, match=r"s.init\(x=zeros"):
        state_after(rule(history), torch.ones(2), starts=False)


def test_a_call_that_needs_a_square_matrix_finds_its_shape():
    (state,) = state_after(keeping(x=lambda g: call(torch.linalg.inv, g)), 4 * torch.eye(3))
    assert torch.equal(state["x"], torch.eye(3) / 4)
