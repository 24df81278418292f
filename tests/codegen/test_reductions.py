import math

import pytest
import sympy
import torch
from support import assert_close, assert_same, clones, give_gradients, parameters, run

import symstep
from symstep import RuleError, nonzero, norm, rule

REFERENCES = {
    "total": torch.sum,
    "mean": torch.mean,
    "norm": torch.linalg.vector_norm,
    "rms": lambda x: x.square().mean().sqrt(),
    "amax": torch.max,
    "amin": torch.min,
}


@rule
def statistics(w, g, s):
    for name in REFERENCES:
        for over in ("tensor", "model"):
            s.init(**{f"{name}_{over}": 0})
            setattr(s, f"{name}_{over}", getattr(symstep, name)(g, over=over))
    return w


@rule
def clipped(w, g, s, *, max_norm=1.0):
    if nonzero(max_norm):
        g = g * sympy.Min(1, max_norm / (norm(g, over="model") + 1e-6))
    return w - g


def test_reductions_cover_exactly_the_tensors_with_gradients(backend):
    params = parameters([(), (7,), (130, 129), (0,), (5,)]) + parameters([(9,)], torch.float64)
    optimizer = symstep.Optimizer([{"params": p} for p in params], statistics, backend=backend)
    run(optimizer)
    give_gradients(params)
    params[4].grad = None
    params[1].grad = -params[1].grad.abs()  # A lane beyond the end must not count as a zero.
    optimizer.step()
    grads = {p: p.grad.double().flatten() for p in params if p.grad is not None and p.numel()}
    for name, reference in REFERENCES.items():
        for p, grad in grads.items():
            found = [optimizer.state[p][f"{name}_{over}"] for over in ("tensor", "model")]
            assert_close(found, [reference(grad), reference(torch.cat([*grads.values()]))])


def test_nan_reaches_every_reduction(backend):
    (p,) = parameters([(1500,)])
    optimizer = symstep.Optimizer([p], statistics, backend=backend)
    p.grad = torch.ones(1500).index_fill(0, torch.tensor(700), math.nan)
    optimizer.step()
    assert all(value.isnan() for key, value in optimizer.state[p].items() if key != "step")


def test_a_tensor_with_many_blocks(backend):
    (p,) = parameters([(3, 180_001)])
    p.grad = torch.randn_like(p)

    def keep_norm(w, g, s):
        s.length = s.length + norm(g)
        return w

    optimizer = symstep.Optimizer([p], rule(keep_norm), backend=backend)
    optimizer.step()
    assert_close([optimizer.state[p]["length"]], [p.grad.double().norm()])


def test_scalars_are_reduced_as_one_value_a_tensor(backend):
    def nested(w, g, s):
        overall = norm(norm(g), over="model") + symstep.mean(symstep.numel(w), over="model")
        return overall + symstep.total(norm(g)) + 100 * symstep.size(w, -1)

    params = [torch.zeros(2, 2), torch.zeros(16)]
    params[0].grad, params[1].grad = torch.full((2, 2), 1.5), torch.ones(16)
    symstep.Optimizer(params, rule(nested), backend=backend).step()
    assert [p.flatten()[0].item() for p in params] == [5 + 10 + 3 + 200, 5 + 10 + 4 + 1600]


def test_a_missing_axis_is_refused():
    p = torch.zeros(3)
    p.grad = torch.ones(3)
    optimizer = symstep.Optimizer([p], rule(lambda w, g, s: w - symstep.size(w, 1)))
    with pytest.raises(RuleError, match=r"axis 1.*parameter 0.*\[3\]"):
        optimizer.step()


def test_clipping_counts_groups_that_do_not_clip_and_groups_with_other_rules(backend):
    params = parameters([(5,), (6,), (7,)])
    before = clones(params)
    groups = [
        {"params": params[0]},
        {"params": params[1], "max_norm": 0},
        {"params": params[2], "rule": symstep.rules.sgd, "lr": 1.0},
    ]
    run(symstep.Optimizer(groups, clipped, backend=backend))
    unclipped = [p.grad.clone() for p in params]
    torch.nn.utils.clip_grad_norm_(params, 1.0)
    grads = [params[0].grad, *unclipped[1:]]
    assert_close(params, [w - g for w, g in zip(before, grads, strict=True)])


def test_variants_of_a_rule_share_a_reduction_over_different_terms():
    @rule
    def normalised(w, g, s, *, decay=0.0):
        g = g + decay * w if nonzero(decay) else g
        return g / norm(g, over="model")

    a, b = torch.ones(1), torch.ones(1)
    a.grad, b.grad = torch.tensor([3.0]), torch.tensor([2.0])
    symstep.Optimizer([{"params": a}, {"params": b, "decay": 2.0}], normalised).step()
    assert_close([a, b], [torch.tensor([0.6]), torch.tensor([0.8])])


def test_a_reduction_that_some_groups_cannot_join_is_refused():
    @rule
    def partial(w, g, s, *, adapt=True):
        s.m = s.m + g
        return w - (s.m / norm(s.m, over="model") if adapt else s.m)

    a, b = parameters([(2,), (2,)])
    optimizer = symstep.Optimizer([{"params": a}, {"params": b, "adapt": False}], partial)
    with pytest.raises(RuleError, match="some groups leave it out"):
        run(optimizer)


@rule
def tracking(w, g, s, *, beta=0.5, squared=False):
    length = norm(g, over="model")
    s.scale = beta * s.scale + (length**2 if squared else length)
    return s.scale


def test_model_wide_state_is_one_value_for_paused_and_late_parameters(backend):
    a, b, c = (torch.zeros(1, requires_grad=True) for _ in range(3))
    optimizer = symstep.Optimizer([a, b], tracking, backend=backend)
    a.grad = torch.tensor([4.0])
    optimizer.step()
    optimizer.add_param_group({"params": [c]})
    a.grad, b.grad, c.grad = None, torch.tensor([3.0]), torch.tensor([4.0])
    optimizer.step()
    assert [a.item(), b.item(), c.item()] == [4, 7, 7]
    assert optimizer.state[a]["scale"].item() == 7


@pytest.mark.parametrize("difference", [{"beta": 0.9}, {"squared": True}])
def test_model_wide_state_with_differing_inputs_is_refused(difference):
    params = parameters([(2,), (2,)])
    before = clones(params)
    groups = [{"params": params[0]}, {"params": params[1], **difference}]
    with pytest.raises(ValueError, match="model-wide state"):
        run(symstep.Optimizer(groups, tracking))
    assert_same(params, before)


def test_bits_do_not_depend_on_the_thread_count():
    models = [parameters([(300, 700), (5,), (40_000,)])]
    models.append(clones(models[0]))
    give_gradients(*models)
    threads = torch.get_num_threads()
    for count, model in zip((1, 3), models, strict=True):
        torch.set_num_threads(count)
        symstep.optim.LAMB(model).step()
        assert torch.get_num_threads() == count
    torch.set_num_threads(threads)
    assert_same(*models)


def test_a_step_of_empty_tensors_alone_leaves_model_wide_state_finite(backend):
    def tracking(w, g, s):
        s.level = s.level + symstep.rms(g, over="model")
        return w - s.level

    empty, full = torch.zeros(0, requires_grad=True), torch.zeros(2, requires_grad=True)
    optimizer = symstep.Optimizer([empty, full], symstep.rule(tracking), backend=backend)
    for empty.grad, full.grad in ((torch.zeros(0), None), (None, torch.full((2,), 3.0))):
        optimizer.step()
    assert full.tolist() == [-3, -3]
