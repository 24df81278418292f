"""Sparse gradients."""

import pytest
import torch
from support import assert_close, assert_same, clones, parameters, params_of, snapshot

import symstep
from symstep import RuleError, rules

SHAPES = [(40, 19), (9, 1), (23,), (6, 3, 50)]


def sparse_like(p, count=7, sparse_dims=1):
    indices = torch.stack([torch.randint(size, (count,)) for size in p.shape[:sparse_dims]])
    # Whole numbers, so that repeated rows add up the same in any order.
    values = torch.randint(-4, 5, (count, *p.shape[sparse_dims:])).to(p.dtype)
    return torch.sparse_coo_tensor(indices, values, p.shape, check_invariants=True)


def run_beside(ours, theirs, densify, counts=(7, 0, 30, 3), **options):
    for count in counts:
        for mine, other in zip(params_of(ours), params_of(theirs), strict=True):
            mine.grad = sparse_like(mine, count, **options)
            other.grad = mine.grad.to_dense() if densify else mine.grad.clone()
        ours.step()
        theirs.step()


def visited(optimizer):
    return {grid.rows for b in optimizer.describe_step().plan.batches for grid in b.blocks}


@pytest.mark.parametrize(
    ("name", "settings", "is_lazy"),
    [
        ("sgd", {"lr": 0.1}, True),
        ("adagrad", {"initial_accumulator_value": 0.5}, True),
        ("sgd", {"weight_decay": 0.1, "momentum": 0.9}, False),
        ("ftrl", {"l1": 0.5}, False),
        ("lamb", {}, False),
    ],
)
def test_the_default_equals_the_dense_rule(name, settings, is_lazy, backend):
    params = parameters(SHAPES[:3])
    ours = symstep.Optimizer(params, rules.CATALOGUE[name], backend=backend, **settings)
    dense = symstep.Optimizer(clones(params), rules.CATALOGUE[name], backend=backend, **settings)
    run_beside(ours, dense, densify=True)
    (assert_same if name != "lamb" else assert_close)(params, params_of(dense))
    assert_same(snapshot(ours)[1], snapshot(dense)[1])
    assert ("listed" in visited(ours)) == is_lazy


@pytest.mark.parametrize("name", ["SGD", "AdamW"])
def test_stochastic_rounding_is_that_of_the_dense_step(name, backend):
    params = parameters(SHAPES[:1], torch.bfloat16)
    pair = [
        getattr(symstep.optim, name)(p, backend=backend, seed=0) for p in (params, clones(params))
    ]
    run_beside(*pair, densify=True)
    assert_same(*map(params_of, pair))


@pytest.mark.parametrize(("shapes", "sparse_dims"), [(SHAPES, 1), (SHAPES[::3], 2)])
def test_sparse_adam_follows_torch(shapes, sparse_dims, backend):
    params = parameters(shapes)
    ours = symstep.optim.SparseAdam(params, lr=0.1, backend=backend)
    theirs = torch.optim.SparseAdam(clones(params), lr=0.1)
    run_beside(ours, theirs, densify=False, sparse_dims=sparse_dims)
    assert_close(params, params_of(theirs))
    assert visited(ours) == {"listed"}


def test_checkpoints_pass_to_torchs_sparse_adam_and_back():
    params = parameters(SHAPES[:1])
    ours, theirs = symstep.optim.SparseAdam(params), torch.optim.SparseAdam(clones(params))
    for package in (torch.optim, symstep.optim):
        run_beside(ours, theirs, densify=False)
        checkpoint, ours = ours.state_dict(), package.SparseAdam(params)
        ours.load_state_dict(checkpoint)
    run_beside(ours, theirs, densify=False)
    assert_close(params, params_of(theirs))


def test_a_lazy_step_starts_state_in_every_row(backend):
    @symstep.rule
    def anchored(w, g, s):
        s.init(anchor=w)
        s.anchor = s.anchor + g
        return s.anchor

    (p,) = parameters(SHAPES[:1])
    expected = p.detach().clone()
    optimizer = symstep.Optimizer([p], anchored, lazy=True, backend=backend)
    for _ in range(3):
        p.grad = sparse_like(p)
        expected += p.grad
        optimizer.step()
    assert_same([p, optimizer.state[p]["anchor"]], [expected] * 2)


def test_sparse_dense_and_missing_gradients_take_turns():
    params = parameters(SHAPES[:1] * 2)
    ours, theirs = symstep.optim.Adam(params), torch.optim.Adam(clones(params))
    plans = []
    for kinds in ("s-", "-s", "s-", "-s", "ds", "sd"):
        for kind, mine, other in zip(kinds, params, params_of(theirs), strict=True):
            grad = sparse_like(mine)
            mine.grad = {"s": grad, "d": grad.to_dense(), "-": None}[kind]
            other.grad = None if kind == "-" else grad.to_dense()
        ours.step()
        theirs.step()
        plans.append(ours.describe_step().plan)
    assert_close(params, params_of(theirs))
    assert plans[1] is plans[3]


def test_a_transposed_table_is_stepped_as_a_dense_one():
    p = torch.randn(19, 40).T.requires_grad_()
    ours, theirs = symstep.optim.SGD([p], lr=1), torch.optim.SGD(clones([p]), lr=1)
    run_beside(ours, theirs, densify=False)
    assert_close([p], params_of(theirs))


def test_what_cannot_be_done_is_refused_before_any_write():
    (p,) = parameters(SHAPES[:1])
    lamb, sgd = symstep.optim.LAMB([p], lazy=True), symstep.optim.SGD([p], momentum=0)
    before = snapshot(lamb)
    p.grad = sparse_like(p)
    with pytest.raises(RuleError, match=r"lazy=True.*norm.*parameter 0"):
        lamb.step()
    p.grad = torch.sparse_coo_tensor([[3, 40]], torch.ones(2, 19), p.shape, check_invariants=False)
    with pytest.raises(ValueError, match="index out of range"):
        sgd.step()
    assert_same(snapshot(lamb), before)


def test_a_condition_on_zero_over_zero_is_not_taken_for_one_on_zero():
    def capped(w, g, s):
        s.v = s.v + g**2
        s.ratio = g / s.v
        return w - symstep.where(s.ratio < 1, s.ratio, 1)

    p = torch.zeros(2, 8)
    p.grad = torch.tensor([[2.0], [0.0]]).expand(2, 8).to_sparse(1)
    symstep.Optimizer([p], symstep.rule(capped), backend="torch").step()
    assert p[:, 0].tolist() == [-0.5, -1]
