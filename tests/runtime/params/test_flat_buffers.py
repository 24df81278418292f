import copy
import io
import itertools

import numpy as np
import pytest
import torch
from support import assert_close, assert_same, clones, parameters, run

import symstep


def network():
    layers = torch.nn.Conv2d(3, 5, 3), torch.nn.Linear(70, 33), torch.nn.Linear(33, 33)
    model = torch.nn.Sequential(*layers, torch.nn.Linear(33, 33))
    model[3].weight = model[2].weight
    return model.to(memory_format=torch.channels_last)


def span(tensors):
    return max(t.data_ptr() + t.nbytes for t in tensors) - min(t.data_ptr() for t in tensors)


def test_flatten_packs_the_parameters_and_changes_nothing_else(device):
    model = network()
    original = copy.deepcopy(model)
    optimizer = symstep.optim.AdamW(model.parameters(), flatten=True)
    params = list(model.parameters())
    assert_same(model.state_dict(), original.state_dict())
    assert [p.stride() for p in params] == [p.stride() for p in original.parameters()]
    for a, b in itertools.pairwise(params):
        assert b.data_ptr() % 256 == 0
        assert 0 <= b.data_ptr() - a.data_ptr() - a.nbytes < 256
    run(optimizer, torch.optim.AdamW(original.parameters()), steps=2)
    assert_close(params, list(original.parameters()))


def test_parameters_stay_where_they_are_by_default():
    params = parameters()
    addresses = [p.data_ptr() for p in params]
    run(symstep.optim.Adam(params))
    assert [p.data_ptr() for p in params] == addresses


def test_state_is_flat_and_of_its_nominal_size():
    params = parameters([(32, 32), (32,), (101, 7)] * 20)
    run(optimizer := symstep.optim.Adam(params))
    moments = [optimizer.state[p][key] for p in params for key in ("exp_avg", "exp_avg_sq")]
    assert span(moments) < 1.01 * 2 * sum(p.nbytes for p in params)


def test_each_tensor_saves_alone(tmp_path):
    safetensors = pytest.importorskip("safetensors.torch")
    model = network().to(memory_format=torch.contiguous_format)
    run(optimizer := symstep.optim.Adam(model.parameters(), flatten=True))
    for tensor in (model[0].bias, optimizer.state[model[0].bias]["exp_avg"]):
        assert tensor.untyped_storage().nbytes() == tensor.nbytes
        torch.save(tensor, file := io.BytesIO())
        assert file.tell() < 2000
    safetensors.save_model(model, tmp_path / "model.safetensors")
    fresh = network().to(memory_format=torch.contiguous_format)
    safetensors.load_model(fresh, tmp_path / "model.safetensors")
    assert_same(fresh.state_dict(), model.state_dict())


def test_two_flattening_optimizers_share_their_parameters():
    params = parameters()
    twins = clones(params)
    first = symstep.optim.SGD(params, flatten=True)
    addresses = [p.data_ptr() for p in params]
    run(first, torch.optim.SGD(twins))
    run(symstep.optim.Adam(params, flatten=True), torch.optim.Adam(twins))
    run(first, torch.optim.SGD(twins))
    assert [p.data_ptr() for p in params] == addresses
    assert_close(params, twins)


@pytest.mark.parametrize(
    ("make", "reason"),
    [
        (lambda: torch.zeros(8)[:4], "view of a larger buffer"),
        (lambda: torch.zeros(4).share_memory_(), "shared memory"),
        (lambda: torch.from_numpy(np.zeros(4, np.float32)), "NumPy"),
        (lambda: torch.zeros(4), "another tensor shares"),
        (lambda: torch.zeros(4, device="meta"), "no values yet"),
    ],
)
def test_flatten_refuses_by_name_and_moves_nothing(make, reason):
    alias = make()
    fine, awkward = torch.nn.Parameter(torch.ones(3)), torch.nn.Parameter(alias)
    address = fine.data_ptr()
    groups = [{"params": [("fine", fine)]}, {"params": [("awkward", awkward)]}]
    with pytest.raises(ValueError, match=f"'awkward'.*{reason}"):
        symstep.optim.Adam(groups, flatten=True)
    assert fine.data_ptr() == address


@pytest.mark.parametrize("backend_name", ["numba", "torch"])
def test_no_step_allocates_anything_near_the_models_size(backend_name):
    params = parameters([(2048, 2048)])
    optimizer = symstep.optim.LAMB(params, backend=backend_name)
    run(optimizer)
    with torch.profiler.profile(profile_memory=True) as profile:
        optimizer.step()
    assert max(event.self_cpu_memory_usage for event in profile.events()) <= params[0].nbytes / 8
