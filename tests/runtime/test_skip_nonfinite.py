"""`skip_nonfinite=True`: a step with a NaN or an infinity in a gradient changes nothing."""

import math

import pytest
import torch
from support import (
    assert_same,
    clones,
    give_gradients,
    parameters,
    params_of,
    run,
    snapshot,
)

import symstep
from symstep import rules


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
