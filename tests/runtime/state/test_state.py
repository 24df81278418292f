"""`optimizer.state` belongs to the user as it does in torch."""

import copy
import gc
import weakref

import pytest
import torch
from support import (
    assert_close,
    assert_same,
    clones,
    give_gradients,
    parameters,
    params_of,
    run,
    snapshot,
    through_file,
)

import symstep
from symstep import RuleError, rules

CLASSES = [name for name in symstep.optim.__all__ if hasattr(torch.optim, name)]
CLASSES.remove("SparseAdam")


def twins(name, shapes=((6, 3),), **settings):
    params = parameters(shapes)
    settings |= {"momentum": 0.9} if name == "SGD" else {}
    ours = getattr(symstep.optim, name)(params, backend="torch", **settings)
    return ours, getattr(torch.optim, name)(clones(params), **settings)


def test_a_parameter_gets_its_state_with_its_first_gradient(backend):
    early, late, never = params = parameters([(3,)] * 3)
    optimizer = symstep.Optimizer(params, rules.ema(rules.adamw), backend=backend)
    with optimizer.view("ema"):
        optimizer.load_state_dict(optimizer.state_dict())
    optimizer.train()
    assert not optimizer.state
    late.data = torch.ones(5)
    for stepped in ([early], [early, late]):
        give_gradients(stepped)
        optimizer.step()
        assert list(optimizer.state) == stepped
    assert list(optimizer.state_dict()["state"]) == [0, 1]
    assert never not in optimizer.state


def test_model_wide_state_counts_the_steps_before_its_rule_has_a_gradient():
    counting = symstep.rule(lambda w, g, s: w + s.model_t)
    a, b = torch.zeros(1, requires_grad=True), torch.zeros(1, requires_grad=True)
    groups = [{"params": [a]}, {"params": [b], "rule": counting}]
    optimizer = symstep.Optimizer(groups, rules.sgd, backend="torch")
    for a.grad, b.grad in [(torch.ones(1), None)] * 2 + [(None, torch.ones(1))]:
        optimizer.step()
    assert b.item() == 3


@pytest.mark.parametrize("name", CLASSES)
def test_the_classes_show_torchs_keys_and_follow_a_pruning_of_rows(name):
    optimizers = twins(name)
    run(*optimizers, steps=2)
    ours, theirs = ({k: x.shape for k, x in o.state[params_of(o)[0]].items()} for o in optimizers)
    assert ours == theirs
    for optimizer in optimizers:
        (old,), kept = params_of(optimizer), torch.tensor([0, 2, 5])
        optimizer.param_groups[0]["params"][0] = new = old.detach()[kept].requires_grad_()
        entry = optimizer.state.pop(old)
        optimizer.state[new] = {k: x[kept] if x.shape[:1] == (6,) else x for k, x in entry.items()}
    run(*optimizers, steps=2)
    if name == "Muon":  # Its products are in bfloat16.
        assert_close(*([o.state[params_of(o)[0]]["momentum_buffer"]] for o in optimizers))
    else:
        assert_close(*map(params_of, optimizers))


@pytest.mark.parametrize("name", ["SGD", "AdamW"])
@pytest.mark.parametrize("source", [0, 1], ids=["symstep", "torch"])
def test_the_users_entries_and_keys_are_carried_through_steps_saves_and_loads(name, source):
    optimizers = twins(name, [(3,), (3,)])
    run(first := optimizers[source])
    own = {"mask": torch.tensor([True, False]), "mask_initialized": 1, "notes": {}}
    first.state["epoch"] = 7
    first.state[params_of(first)[0]].update(own)
    run(first)
    second = twins(name, [(3,), (3,)])[0]
    second.load_state_dict(through_file(first.state_dict()))
    run(second)
    saved = through_file(second.state_dict())["state"]
    assert saved["epoch"] == 7
    assert_same({key: saved[0][key] for key in own}, own)


def test_a_key_of_the_users_on_a_parameter_without_state_is_carried():
    first, second = (twins("AdamW")[0] for _ in range(2))
    first.state[params_of(first)[0]]["name"] = "bias"
    second.load_state_dict(first.state_dict())
    run(second)
    assert second.state[params_of(second)[0]]["name"] == "bias"


def test_a_parameter_that_has_left_the_groups_is_left_out_of_a_checkpoint():
    optimizer, _ = twins("AdamW", [(3,), (4,)])
    run(optimizer)
    del optimizer.param_groups[0]["params"][0]
    assert [e["exp_avg"].shape for e in optimizer.state_dict()["state"].values()] == [(4,)]


@pytest.mark.parametrize(
    "edit",
    [
        torch.Tensor.t_,
        lambda x: setattr(x, "data", x.data.t()),
        lambda x: x.as_strided_((4, 4), (1, 4)),
    ],
    ids=["t_", "data", "as_strided_"],
)
def test_state_that_changes_its_strides_in_place_is_followed(edit, backend):
    params = parameters([(4, 4)])
    ours = symstep.optim.SGD(params, momentum=0.9, lr=1, backend=backend)
    theirs = torch.optim.SGD(clones(params), momentum=0.9, lr=1, foreach=False)
    run(ours, theirs, steps=2)
    for optimizer in (ours, theirs):
        edit(optimizer.state[params_of(optimizer)[0]]["momentum_buffer"])
    run(ours, theirs)
    assert_close(params, params_of(theirs))


def quantised(x):
    return pytest.importorskip("torchao.optim.subclass_8bit").OptimState8bit.zeros(x.shape).copy_(x)


@pytest.mark.parametrize("state_format", ["float32", "int8"])
@pytest.mark.parametrize(
    "form",
    [
        torch.Tensor.to_sparse,
        torch.Tensor.to_sparse_csr,
        torch.Tensor.half,
        torch.Tensor.long,
        torch.nn.Parameter,
        lambda x: torch._neg_view(-x),
        lambda x: x.requires_grad_() * 1,
        quantised,
    ],
)
@pytest.mark.filterwarnings("ignore:Sparse CSR")
def test_any_tensor_that_torch_takes_for_state_loads(form, state_format):
    value = form(torch.randint(-9, 9, (4, 64)).float())
    loaded = []
    for given in (value, torch.zeros(4, 64).add_(value) if value.layout != torch.strided else None):
        given = torch.empty(4, 64).copy_(value.detach()) if given is None else given
        optimizer = symstep.optim.SGD(
            parameters([(4, 64)]), momentum=0.9, state_format=state_format
        )
        optimizer.load_state_dict(
            optimizer.state_dict() | {"state": {0: {"momentum_buffer": given}}}
        )
        loaded.append(optimizer.state_dict()["state"])
    assert_same(*loaded)
    assert any(x.any() for x in loaded[0][0].values())


def test_empty_parameters_with_state_of_several_dtypes_can_be_saved():
    params = parameters([(0, 64), (4, 64), (0,)], torch.bfloat16)
    run(optimizer := symstep.optim.AdamW(params, weight_format="split8", flatten=True))
    assert len(through_file([params, optimizer.state_dict()])[1]["state"]) == 3


def test_a_copy_keeps_what_the_class_does_not_show():
    params = parameters([(300,)], torch.bfloat16)
    run(first := symstep.optim.SGD(params, momentum=0.9, dampening=0.5, backend="torch"))
    run(first, second := copy.deepcopy(first))
    assert_same(snapshot(second), snapshot(first))


def test_state_cannot_have_the_key_that_checkpoints_use_for_the_weights():
    def clashing(w, g, s):
        s.training_weight = s.training_weight + g
        return w - s.training_weight

    with pytest.raises(RuleError, match=r"Rename `s\.training_weight`"):
        symstep.Optimizer(parameters(), symstep.rule(clashing))


def test_building_an_optimizer_keeps_no_variable_of_its_caller_alive():
    def build():
        unrelated = torch.ones(3)
        symstep.Optimizer(parameters(), rules.ema(rules.sgd))
        return weakref.ref(unrelated)

    gc.disable()
    try:
        assert build()() is None
    finally:
        gc.enable()
