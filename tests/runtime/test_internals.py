"""Each private interface of torch and Triton still does what the runtime needs of it."""

import sys
from importlib.util import find_spec
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from support import assert_close, clones, give_gradients, parameters, python, run

import symstep
from symstep.runtime import internals


def test_importing_it_loads_nothing_heavy():
    heavy = "{'triton', 'torch.distributed.tensor', 'torch.distributed.fsdp'}"
    python("-c", f"import sys, symstep.runtime.internals; assert not {heavy} & set(sys.modules)")


@pytest.fixture(params=["as installed", "removed", "changed"])
def torch_guards(request, monkeypatch):
    if request.param == "removed":
        monkeypatch.setitem(sys.modules, "torch._C._dynamo.guards", None)
    if request.param == "changed":
        monkeypatch.setattr(torch._C._dynamo.guards, "TensorGuards", lambda: None)
    return request.param


def test_the_tensor_check_notices_every_change_of_form(torch_guards):
    x = torch.ones(2, 2)
    check = internals.tensor_check([x, x])
    assert (check.__name__ == "check") == (torch_guards == "as installed")
    assert check(x, torch.zeros(2, 2))
    others = [x.T, x[:1], x.double(), x.to("meta"), x.to_sparse(), torch.nn.Parameter(x, False)]
    for other in (*others, torch._neg_view(x), torch._efficientzerotensor(2, 2)):
        assert not check(x, other)


def test_steps_are_right_without_what_only_buys_speed(torch_guards, monkeypatch, device):
    params = parameters([(3, 4), (5,)])
    ours = symstep.optim.Adam(params, lr=0.1, backend="torch", offload=device.type == "cuda")
    theirs = torch.optim.Adam(twins := clones(params), lr=0.1, foreach=False)
    if torch_guards != "as installed":
        monkeypatch.delattr(torch, "_foreach_copy_")
    run(ours, theirs, steps=2)
    give_gradients(params, twins)
    params[0].grad = params[0].grad.T.contiguous().T
    ours.step(), theirs.step()
    assert_close(params, twins)


def test_copies_are_fused():
    with mock.patch.object(torch, "_foreach_copy_", wraps=torch._foreach_copy_) as fused:
        internals.copy_all(targets := [torch.zeros(2)], [torch.ones(2)])
    assert (fused.call_count, targets[0].tolist()) == (1, [1, 1])


def test_the_version_counts_writes():
    before = internals.version_of(x := torch.zeros(2))
    assert internals.version_of(x.add_(1)) == before + 1


def test_a_symbolic_zero_is_told_from_a_real_one_and_has_no_address():
    assert internals.is_symbolic_zero(zero := torch._efficientzerotensor(2))
    assert not internals.is_symbolic_zero(torch.zeros(2))
    assert zero.data_ptr() == 0


def test_the_parts_of_a_sparse_tensor_keep_their_repeats():
    x = torch.sparse_coo_tensor([[1, 1]], [2.0, 3.0], check_invariants=True)
    assert [part.tolist() for part in internals.sparse_parts(x)] == [[[1, 1]], [2, 3]]


def test_a_view_counts_as_a_user_of_the_storage():
    before = internals.storage_users(x := torch.zeros(2))
    assert internals.storage_users(x.detach()) == before + 1


def test_sharing_between_processes_goes_through_the_intercepted_method():
    from torch.multiprocessing.reductions import reduce_tensor

    storage = mock.Mock(spec_set=torch.UntypedStorage)  # It refuses a name that the class lacks.
    internals.intercept_sharing(storage, print)
    (name,) = (name for name, value in vars(storage).items() if value is print)
    assert name in reduce_tensor.__code__.co_names


def test_a_tensor_without_memory_hands_over_every_operation():
    class Refusing(torch.Tensor):
        @classmethod
        def __torch_dispatch__(cls, operation, *args, **keywords):
            raise LookupError(str(operation))

    x = internals.tensor_without_memory(Refusing, torch.zeros(3).double())
    assert (x.shape, x.dtype) == ((3,), torch.float64)
    assert Refusing.__torch_function__ is torch._C._disabled_torch_function_impl
    with pytest.raises(LookupError, match="sum"):
        x.sum()


def test_a_callback_runs_once_the_backward_pass_has_ended():
    x, seen = torch.ones(1, requires_grad=True), []
    y = 2 * x
    y.register_hook(lambda _: internals.after_backward(lambda: seen.append(x.grad.item())))
    y.backward()
    assert seen == [2]


@pytest.mark.parametrize("when", ["pre", "post"])
@pytest.mark.parametrize("action", ["state_dict", "load_state_dict"])
def test_registered_hooks_are_found_in_order(action, when):
    optimizer = torch.optim.SGD(parameters())
    register = getattr(optimizer, f"register_{action}_{when}_hook")
    register(min), register(max, prepend=True)
    assert list(internals.hooks(optimizer, f"{action}_{when}")) == [max, min]


def test_nested_containers_are_flattened_and_rebuilt():
    leaves, tree = internals.pytree().tree_flatten({"a": [1, 2]})
    assert (leaves, tree.unflatten([3, 4])) == ([1, 2], {"a": [3, 4]})


def test_fsdp1s_marks_are_recognised():
    from torch.distributed.fsdp._common_utils import _set_fsdp_flattened
    from torch.distributed.fsdp._flat_param import FlatParameter

    _set_fsdp_flattened(part := torch.zeros(2))
    tensors = FlatParameter(torch.zeros(2)), part, torch.zeros(2)
    assert list(map(internals.is_of_fsdp1, tensors)) == [True, True, False]


def test_distributed_checkpoints_come_from_the_module_that_is_looked_for():
    from torch.distributed.checkpoint.state_dict import get_optimizer_state_dict

    assert get_optimizer_state_dict.__module__.startswith(internals.CHECKPOINTING)


@pytest.mark.skipif(not find_spec("deepspeed"), reason="needs DeepSpeed")
@pytest.mark.parametrize("name", internals.FLATTENING_DEEPSPEED)
def test_deepspeeds_optimizers_lie_in_the_modules_that_are_looked_for(name):
    path = Path(find_spec("deepspeed").origin).parent.parent / name.replace(".", "/")
    files = path.glob("*.py") if name.endswith(".") else [path.with_suffix(".py")]
    assert any("optimizer.step(" in file.read_text(encoding="utf-8") for file in files)


@pytest.fixture
def mesh():
    """This process as the second of two ranks, with collectives that do nothing."""
    from torch.distributed.device_mesh import init_device_mesh
    from torch.testing._internal.distributed.fake_pg import FakeStore

    dist.init_process_group("fake", rank=1, world_size=2, store=FakeStore())
    yield init_device_mesh("cpu", (2,))
    dist.destroy_process_group()


def test_zero_builds_its_optimizer_in_the_module_that_is_looked_for(mesh):
    from torch.distributed.optim import ZeroRedundancyOptimizer

    zero = ZeroRedundancyOptimizer(parameters([(3,), (3,)]), symstep.optim.SGD)
    assert [bound.position for bound in zero.optim.describe_step().bound_params] == [1]


def test_a_dtensor_is_built_around_a_shard_and_gives_it_back(mesh):
    from torch.distributed.tensor import Shard

    x = internals.dtensor_around(shard := torch.ones(2, 4), mesh, (Shard(0),), (5, 4), (4, 1))
    assert (x.shape, x.to_local().data_ptr()) == ((5, 4), shard.data_ptr())
    assert internals.shard_of(x) is shard
    assert internals.shard_shape_and_offsets(x) == ((2, 4), (3, 0))


def test_fsdp2s_modules_are_found(mesh):
    from torch.distributed.fsdp import fully_shard

    assert fully_shard(torch.nn.Linear(4, 4), mesh=mesh) in internals.fsdp2_modules()


def test_a_triton_kernel_is_loaded_early_and_not_unloaded_at_exit():
    compiler = pytest.importorskip("triton.compiler")
    kernel = compiler.CompiledKernel.__new__(compiler.CompiledKernel)

    def load():
        kernel.module = "binary"

    with mock.patch.object(kernel, "_init_handles", load), mock.patch("atexit.register") as at_exit:
        internals.load_triton_kernel(kernel)
    assert kernel.module == "binary"
    function, *args = at_exit.call_args.args
    function(*args)
    assert kernel.module is None
    assert "module" in compiler.CompiledKernel._init_handles.__code__.co_names
