import numpy as np
import pytest
import torch
from support import (
    ROOT,
    assert_same,
    clones,
    parameters,
    params_of,
    run,
    snapshot,
    through_file,
)

import symstep
from symstep import rules


@pytest.mark.parametrize(
    ("name", "dtype"),
    [("nadam", torch.bfloat16), ("lars", torch.float16), ("asgd", torch.float64)],
    ids=str,
)
@pytest.mark.parametrize("steps_before", [0, 3])
def test_resume_is_exact_to_the_bit(name, dtype, steps_before, backend):
    rule = rules.CATALOGUE[name]
    first = symstep.Optimizer(parameters(dtype=dtype), rule, backend=backend, seed=5, lr=0.03)
    run(first, steps=steps_before)
    second = symstep.Optimizer(clones(params_of(first)), rule, backend=backend)
    second.load_state_dict(through_file(first.state_dict()))
    run(first, second, steps=3)
    assert_same(snapshot(second), snapshot(first))


def test_a_checkpoint_has_a_version_and_only_plain_types():
    optimizer = symstep.Optimizer(parameters(), rules.adam, betas=(np.float32(0.5), 0.9))
    optimizer.param_groups[0]["lr"] = np.float64(0.1)
    (group,) = through_file(optimizer.state_dict())["param_groups"]
    assert (group["format_version"], group["rule"], group["lr"]) == (1, "adam", 0.1)


def test_loading_copies_and_leaves_earlier_checkpoints_alone():
    source, target = (symstep.optim.Adam(parameters()) for _ in range(2))
    run(source, target)
    earlier = target.state_dict()
    frozen = through_file([source.state_dict()["state"], earlier["state"]])
    target.load_state_dict(source.state_dict())
    run(target)
    assert_same([source.state_dict()["state"], earlier["state"]], frozen)


def test_state_that_is_not_in_use_is_kept():
    first = torch.optim.RMSprop(parameters(), momentum=0.5)
    run(first)
    first.param_groups[0]["momentum"] = 0
    second = symstep.optim.RMSprop(parameters())
    second.load_state_dict(first.state_dict())
    run(second)
    assert_same(*(o.state_dict()["state"][4]["momentum_buffer"] for o in (first, second)))


def test_a_setting_changed_since_the_last_step_is_saved_with_its_state():
    first = symstep.Optimizer(parameters(), rules.rmsprop)
    run(first)
    first.param_groups[0]["momentum"] = 0.5
    second = symstep.Optimizer(clones(params_of(first)), rules.rmsprop)
    second.load_state_dict(first.state_dict())
    run(first, second)
    assert_same(snapshot(second), snapshot(first))


def test_hooks_see_the_real_state():
    optimizer = symstep.optim.Adam(parameters([(2,)]))
    run(optimizer)
    seen = []

    def edit(_, checkpoint):
        checkpoint["state"][0]["exp_avg"] = torch.ones(2)

    optimizer.register_load_state_dict_pre_hook(edit)
    optimizer.register_load_state_dict_post_hook(
        lambda o: seen.append(snapshot(o)[1][0]["exp_avg"])
    )
    optimizer.load_state_dict(optimizer.state_dict())
    assert_same(seen, [torch.ones(2)])


def stepped(optimizer):
    run(optimizer)
    return optimizer.state_dict()


def edited(edit):
    checkpoint = stepped(symstep.optim.Adam(parameters([(3,), (4,)]), lr=0.5))
    edit(checkpoint)
    return checkpoint


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: stepped(symstep.optim.Adam(parameters([(3,), (2, 2)]))), r"1 of.*\[2, 2\].*\[4\]"),
        (lambda: stepped(symstep.optim.Adam(parameters([(3,)]))), r"sizes \[1\]"),
        (lambda: stepped(symstep.optim.RAdam(parameters([(3,), (4,)]))), "'radam', not of 'adam'"),
        (lambda: stepped(torch.optim.SGD(parameters([(3,), (4,)]))), "lacks.*betas"),
        (lambda: stepped(torch.optim.Adamax(parameters([(3,), (4,)]))), "lacks.*exp_avg_sq"),
        (lambda: stepped(torch.optim.NAdam(parameters([(3,), (4,)]))), "also has.*mu_product"),
        (lambda: edited(lambda c: c["param_groups"][0].update(format_version=99)), "version 99"),
        (lambda: edited(lambda c: c["param_groups"][0].update(lr="high")), "`lr`"),
        (lambda: edited(lambda c: c["state"][1].pop("step")), "lacks.*step"),
        (lambda: edited(lambda c: c["state"][1].update(exp_avg="x")), "not a tensor"),
        (lambda: torch.nn.Linear(1, 1).state_dict(), "param_groups"),
    ],
)
def test_a_checkpoint_that_does_not_fit_is_refused_and_changes_nothing(make, message):
    optimizer = symstep.optim.Adam(parameters([(3,), (4,)]))
    run(optimizer)
    before, groups = snapshot(optimizer), optimizer.state_dict()["param_groups"]
    with pytest.raises(ValueError, match=message):
        optimizer.load_state_dict(make())
    assert_same(snapshot(optimizer), before)
    assert optimizer.state_dict()["param_groups"] == groups


@pytest.mark.parametrize(
    "file", sorted((ROOT / "tests/checkpoints").glob("*.pt")), ids=lambda f: f.stem
)
def test_released_checkpoints_load_whole(file):
    """These files never change. `decoded` is what the release that wrote them read from them."""
    saved = torch.load(file, weights_only=True)
    formats = {
        k: v for k, v in saved["optimizer"]["param_groups"][0].items() if k.endswith("_format")
    }
    params = [p.requires_grad_() for p in saved["weights"]]
    optimizer = symstep.Optimizer(params, rules.ema(rules.adamw), backend="torch", **formats)
    optimizer.load_state_dict(saved["optimizer"])
    assert_same(optimizer.state_dict()["state"], saved["optimizer"]["state"])
    assert_same(optimizer.float32_state_dict()["state"], saved["decoded"])
