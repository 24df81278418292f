"""Every private interface of torch and Triton that the runtime uses. Any release may move one.

Importing this needs none of them, so a loss stops only the feature that depends on it. Those that
only buy speed have a fallback.
"""

import atexit
from collections.abc import Callable, Iterable, Sequence
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor

# The modules that `callers.py` looks for on the stack, by the start of their names.
CHECKPOINTING = "torch.distributed.checkpoint."
ZERO = "torch.distributed.optim.zero_redundancy_optimizer"
FLATTENING_DEEPSPEED = tuple(
    f"deepspeed.runtime.{module}" for module in ("zero.", "bf16_optimizer", "fp16.fused_optimizer")
)

version_of = attrgetter("_version")
"""How often torch has written a tensor in place."""
shard_of = attrgetter("_local_tensor")
"""A DTensor's own tensor on this rank. `to_local()` may make a new object on each call."""
all_params_of_zero = attrgetter("_all_params")


def tensor_check(tensors: Sequence[Tensor]) -> Callable[..., bool]:
    """A function of as many tensors: have they the same types, dtypes, devices, shapes, strides?"""
    try:
        from torch._C._dynamo.guards import TensorGuards

        return TensorGuards(*tensors, dynamic_dims_sizes=None, dynamic_dims_strides=None).check
    except (ImportError, AttributeError, TypeError):
        before = list(map(_form_of, tensors))
        return lambda *now: list(map(_form_of, now)) == before


def _form_of(x: Tensor) -> tuple[Any, ...] | None:
    if x.layout is not torch.strided or x.is_nested:
        return None
    return type(x), x.dtype, x.device, x.shape, x.stride(), x.is_neg(), not x.data_ptr()


def copy_all(targets: Any, sources: Any, non_blocking: bool = False) -> None:
    """Copy each source into its target, in few launches."""
    if fused := getattr(torch, "_foreach_copy_", None):
        fused(targets, sources, non_blocking)
    else:
        for target, source in zip(targets, sources, strict=True):
            target.copy_(source, non_blocking)


def is_symbolic_zero(tensor: Tensor) -> bool:
    """Whether it is one of autograd's tensors of zeros that have no memory."""
    return tensor._is_zerotensor()


def sparse_parts(tensor: Tensor) -> tuple[Tensor, Tensor]:
    """The indices and the values of a sparse COO tensor, also if it is not coalesced."""
    return tensor._indices(), tensor._values()


def storage_users(tensor: Tensor) -> int:
    """A count that grows by one for each other tensor that shares this one's storage."""
    storage = tensor.untyped_storage()
    return torch._C._storage_Use_Count(storage._cdata)


def intercept_sharing(storage: Any, instead: Callable[[], Any]) -> None:
    """Have this called when `torch.multiprocessing` would share a GPU storage."""
    storage._share_cuda_ = instead


def tensor_without_memory(kind: type[Tensor], like: Tensor) -> Any:
    """An instance of a subclass whose `__torch_dispatch__` gets every operation."""
    return Tensor._make_wrapper_subclass(kind, like.shape, dtype=like.dtype, device=like.device)


def after_backward(callback: Callable[[], None]) -> None:
    """From inside a backward pass: have this called when that pass has ended."""
    torch.autograd.Variable._execution_engine.queue_callback(callback)


def hooks(optimizer: torch.optim.Optimizer, event: str) -> Iterable[Callable[..., Any]]:
    """What was given to the optimizer's `register_<event>_hook`, in order."""
    return getattr(optimizer, f"_optimizer_{event}_hooks").values()


def pytree() -> Any:
    """The module that flattens nested containers as `torch.func` does."""
    from torch.utils import _pytree

    return _pytree


def is_of_fsdp1(param: Tensor) -> bool:
    """Whether it is one of FSDP1's flat parameters, or a part of one."""
    return hasattr(param, "_fsdp_flattened") or hasattr(param, "_is_flat_param")


def fsdp2_modules() -> list[Any]:
    """All modules of this process that `fully_shard` was applied to."""
    from torch.distributed._composable_state import _module_state_mapping
    from torch.distributed.fsdp import FSDPModule

    return [module for module in _module_state_mapping if isinstance(module, FSDPModule)]


def shard_shape_and_offsets(x: Any) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """Where a DTensor's placements put this rank's shard."""
    from torch.distributed.tensor._utils import compute_local_shape_and_global_offset

    return compute_local_shape_and_global_offset(x.shape, x.device_mesh, x.placements)


def dtensor_around(shard: Tensor, mesh: Any, placements: Any, shape: Any, strides: Any) -> Tensor:
    """Unlike `DTensor.from_local`, this leaves the shard on its device."""
    from torch.distributed.tensor import DTensor
    from torch.distributed.tensor._dtensor_spec import DTensorSpec, TensorMeta

    meta = TensorMeta(torch.Size(shape), tuple(strides), shard.dtype)
    return DTensor(shard, DTensorSpec(mesh, placements, tensor_meta=meta), requires_grad=False)


def load_triton_kernel(kernel: Any) -> None:
    """Build a compiled kernel's launcher and load its binary now, and not at its first launch."""
    kernel[1, 1, 1]
    # Triton would unload it while the interpreter is being torn down, and print a traceback.
    atexit.register(setattr, kernel, "module", None)
