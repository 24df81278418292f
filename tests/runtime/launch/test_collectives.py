"""DTensors on a GPU. One rank takes the same collectives as many, and needs only one device."""

from unittest import mock

import pytest
import torch
import torch.distributed as dist
from support import assert_close, give_gradients, parameters

import symstep
from symstep import rules


@pytest.fixture
def mesh(device, monkeypatch):
    if device.type != "cuda":
        pytest.skip("needs --device cuda")
    for variable in ("NCCL_SOCKET_IFNAME", "GLOO_SOCKET_IFNAME"):
        monkeypatch.setenv(variable, "lo")
    torch.cuda.set_device(0)
    backend = "gloo" if "Emulated" in torch.cuda.get_device_name() else "nccl"  # It needs hardware.
    dist.init_process_group(backend, store=dist.HashStore(), rank=0, world_size=1)
    yield dist.init_device_mesh("cuda", (1,))
    dist.destroy_process_group()


@pytest.mark.parametrize(
    ("rule", "settings", "collective"),
    [
        pytest.param(rules.clipped(rules.lamb), {}, "all_reduce", id="clipped(lamb)"),
        pytest.param(rules.adafactor, {}, "all_reduce", id="adafactor"),
        pytest.param(rules.sm3, {}, "all_gather", id="sm3"),
        # bfloat16 products would magnify a difference in the last bit of a norm.
        pytest.param(rules.muon, {"precision": None}, "all_reduce", id="muon"),
    ],
)
def test_dtensors_step_as_plain_tensors_do(rule, settings, collective, mesh):
    from torch.distributed.tensor import DTensor, Shard

    def sharded(x):
        return DTensor.from_local(x.detach().clone(), mesh, [Shard(0)])

    plain = parameters([(33, 67), (9, 40)])
    params = [torch.nn.Parameter(sharded(p)) for p in plain]
    ours, alone = (symstep.Optimizer(p, rule, lr=0.01, **settings) for p in (params, plain))
    for _ in range(3):
        give_gradients(plain)
        for p, twin in zip(params, plain, strict=True):
            p.grad = sharded(twin.grad)
        with mock.patch.object(dist, collective, wraps=getattr(dist, collective)) as spy:
            ours.step()
        assert spy.called
        alone.step()
    assert_close([p.full_tensor() for p in params], plain)
