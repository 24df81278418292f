"""`torch.distributed.checkpoint` in one process. It fills only the keys that it is given."""

import copy

import pytest
import torch
import torch.distributed.checkpoint as dcp
from support import assert_close, assert_same, give_gradients, params_of, run
from torch.distributed.checkpoint.state_dict import get_optimizer_state_dict as get
from torch.distributed.checkpoint.state_dict import set_optimizer_state_dict as put

import symstep
from symstep import rules

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is")
BUILDERS = {
    "SGD": lambda p, **k: symstep.optim.SGD(p, momentum=0.9, dampening=0.5, weight_decay=0.1, **k),
    "plain SGD": symstep.optim.SGD,
    "Rprop": symstep.optim.Rprop,
    "ASGD": symstep.optim.ASGD,
    "Adagrad": lambda p, **k: symstep.optim.Adagrad(p, initial_accumulator_value=1, **k),
    "AdamW": symstep.optim.AdamW,
    "prodigy": lambda p, **k: symstep.Optimizer(p, rules.ema(rules.prodigy), **k),
    "no rate": lambda p, **k: symstep.Optimizer(p, symstep.rule(lambda w, g, s: w / 2 + s.t), **k),
}


def pairs(build, count=2, dtype=torch.bfloat16, bias=True):
    models = [torch.nn.Linear(64, 4, bias, dtype=dtype)]
    models += [copy.deepcopy(models[0]) for _ in range(count - 1)]
    return [(model, build(model.parameters(), backend="torch", seed=0)) for model in models]


def load(model, optimizer, folder, is_copied=False, is_partial=False):
    state = copy.deepcopy(get(model, optimizer)) if is_copied else get(model, optimizer)
    dcp.load(state, checkpoint_id=folder, planner=dcp.DefaultLoadPlanner(True, True, is_partial))
    put(model, optimizer, state)


@pytest.mark.parametrize("name", BUILDERS)
def test_asking_for_the_state_before_training_does_not_change_the_run(name):
    (_, plain), (model, asked), (other, handed_back) = pairs(BUILDERS[name], 3)
    asked.register_step_pre_hook(lambda *_: steps.append(None))
    steps = []
    get(model, asked)
    put(other, handed_back, get(other, handed_back))
    run(plain, asked, handed_back, steps=3)
    assert_same([params_of(asked), params_of(handed_back)], [params_of(plain)] * 2)
    assert len(steps) == 3


def test_asking_leaves_no_state_for_a_parameter_that_is_then_resized_or_frozen():
    ((model, optimizer),) = pairs(BUILDERS["AdamW"], 1)
    model.weight.grad_dtype = torch.float32
    get(model, optimizer)
    model.bias.data = torch.ones(9, dtype=torch.bfloat16)
    give_gradients([model.bias])
    optimizer.step()
    assert list(optimizer.state) == [model.bias]


def test_asking_for_a_torch_optimizers_state_records_no_average():
    model = torch.nn.Linear(2, 2)
    average = symstep.paddle.ModelAverage(followed := torch.optim.SGD(model.parameters()), 0.5)
    get(model, followed)
    assert not average.state


@pytest.mark.parametrize("steps", [0, 3])
@pytest.mark.parametrize("name", BUILDERS)
def test_a_run_resumes_exactly_with_a_parameter_that_had_no_gradient(name, steps, tmp_path):
    (model, first), (twin, second) = pairs(BUILDERS[name])
    for _ in range(steps):
        give_gradients([model.weight])
        first.step()
    twin.load_state_dict(model.state_dict())
    dcp.save(get(model, first), checkpoint_id=tmp_path)
    load(twin, second, tmp_path)
    run(first, second, steps=2)
    assert_same(params_of(second), params_of(first))


@pytest.mark.parametrize("name", ["SGD", "AdamW"])
def test_state_that_is_loaded_in_place_and_never_handed_back_counts(name, tmp_path):
    (model, first), (twin, second) = pairs(BUILDERS[name])
    run(first, steps=2)
    twin.load_state_dict(model.state_dict())
    dcp.save(get(model, first), checkpoint_id=tmp_path)
    dcp.load(get(twin, second), checkpoint_id=tmp_path)
    run(first, second)
    assert_same(params_of(second), params_of(first))


@pytest.mark.parametrize("name", ["SGD", "AdamW", "Rprop"])
def test_torchs_checkpoint_loads_by_a_partial_load(name, tmp_path):
    settings = {"momentum": 0.9, "dampening": 0.5} if name == "SGD" else {}
    twin = copy.deepcopy(model := torch.nn.Linear(64, 4))
    run(theirs := getattr(torch.optim, name)(model.parameters(), **settings), steps=3)
    twin.load_state_dict(model.state_dict())
    dcp.save(get(model, theirs), checkpoint_id=tmp_path)
    ours = getattr(symstep.optim, name)(twin.parameters(), backend="torch", **settings)
    load(twin, ours, tmp_path, is_partial=True)
    run(ours, theirs, steps=2)
    assert_close(params_of(ours), params_of(theirs))


@pytest.mark.parametrize("steps", [0, 2], ids=["fresh", "rolled back"])
@pytest.mark.parametrize(
    ("saver", "loader", "is_copied"),
    [
        ((torch.optim.AdamW, {}), {"state_format": "int8"}, False),
        ((torch.optim.SGD, {"momentum": 0.9}), {"state_format": "int8"}, False),
        ((symstep.optim.SGD, {"momentum": 0.9, "state_format": "int8"}), {}, False),
        ((symstep.optim.AdamW, {"state_format": "int8"}), {}, False),
        ((symstep.optim.AdamW, {"state_format": "int8"}), {}, True),
        ((symstep.optim.AdamW, {}), {"state_format": "int8"}, True),
    ],
)
def test_a_load_that_leaves_state_unfilled_is_refused(saver, loader, is_copied, steps, tmp_path):
    (kind, settings), model = saver, torch.nn.Linear(64, 4, bias=False)
    run(first := kind(model.parameters(), **settings), steps=3)
    dcp.save(get(model, first), checkpoint_id=tmp_path)
    settings = settings | {"state_format": "float32"} | loader
    second = getattr(symstep.optim, kind.__name__)(model.parameters(), backend="torch", **settings)
    run(second, steps=steps)
    with pytest.raises(ValueError, match="only the keys that the loading optimizer has"):
        load(model, second, tmp_path, is_copied, is_partial=True)
    assert bool(second.state) == bool(steps)


def test_a_partial_load_gives_a_new_parameter_fresh_state(tmp_path):
    ((model, first),) = pairs(BUILDERS["AdamW"], 1, bias=False)
    run(first, steps=2)
    dcp.save({"state": get(model, first)["state"]}, checkpoint_id=tmp_path)
    ((larger, second),) = pairs(BUILDERS["AdamW"], 1)
    load(larger, second, tmp_path, is_partial=True)
    run(second)
    assert [int(entry["step"]) for entry in second.state.values()] == [3, 1]


def test_a_checkpoint_from_before_a_keyword_was_added_loads(tmp_path):
    (model, first), (twin, second) = pairs(symstep.optim.Muon, dtype=torch.float32, bias=False)
    run(first)
    (saved := get(model, first))["param_groups"][0].pop("three_axes", None)
    dcp.save(saved, checkpoint_id=tmp_path)
    load(twin, second, tmp_path)
    assert_same(*(o.state_dict()["state"] for o in (second, first)))


def test_a_load_into_the_state_dict_of_a_fresh_optimizer_is_refused(tmp_path):
    (_, first), (_, second) = pairs(BUILDERS["AdamW"])
    run(first)
    dcp.save(first.state_dict(), checkpoint_id=tmp_path)
    dcp.load(blank := second.state_dict(), checkpoint_id=tmp_path)
    with pytest.raises(ValueError, match="get_optimizer_state_dict"):
        second.load_state_dict(blank)
