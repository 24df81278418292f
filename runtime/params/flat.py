"""Flat buffers: tensors laid end to end, each with a storage object of its own.

Ordinary views of one buffer would share a storage object. accelerate then saves only one of them,
safetensors refuses them, and `torch.save` writes the whole buffer for each.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple, NoReturn

import torch
from torch import Tensor

from symstep.runtime import cuda
from symstep.runtime.groups import Group, label
from symstep.runtime.internals import intercept_sharing, storage_users

from .adapters import is_dtensor

STATE_ALIGNMENT = 64
PARAMETER_ALIGNMENT = 256
"""What the CUDA allocator guarantees, and matrix kernels rely on."""
LARGEST_BUFFER = 2**28
"""In bytes. It bounds the memory needed twice while parameters move."""

_BUFFER = "_symstep_buffer"
"""The attribute of a slice's storage that holds its flat buffer."""


class Request(NamedTuple):
    """A tensor to allocate."""

    shape: Sequence[int]
    strides: Sequence[int]
    dtype: torch.dtype
    device: torch.device
    nbytes: int

    @classmethod
    def like(cls, tensor: Tensor, dtype: torch.dtype) -> "Request":
        nbytes = tensor.numel() * dtype.itemsize
        return cls(tensor.shape, tensor.stride(), dtype, tensor.device, nbytes)


def allocate(requests: Sequence[Request], alignment: int) -> Iterator[tuple[int, Tensor]]:
    """Yield each request's position with a tensor of zeros, one buffer at a time."""
    for placed, size in _buffers(requests, alignment):
        with torch.inference_mode(False):
            device = requests[placed[0][0]].device
            buffer = torch.zeros(size + alignment, dtype=torch.uint8, device=device)
            storage, skip = buffer.untyped_storage(), -buffer.data_ptr() % alignment
            tensors = []
            for position, offset in placed:
                shape, strides, dtype, _, nbytes = requests[position]
                if not nbytes:  # torch.save takes empty slices at one address for one storage.
                    empty = torch.empty_strided(shape, strides, dtype=dtype, device=device)
                    tensors.append((position, empty))
                    continue
                own = storage[skip + offset : skip + offset + nbytes]
                setattr(own, _BUFFER, buffer)
                intercept_sharing(own, _refuse_sharing)
                tensor = torch.empty(0, dtype=dtype, device=device).set_(own, 0, shape, strides)
                tensors.append((position, tensor))
        yield from tensors


def allocation_of(tensor: Tensor) -> Tensor:
    """The tensor that torch's allocator knows: the flat buffer for a slice of one."""
    return getattr(tensor.untyped_storage(), _BUFFER, tensor)


def _refuse_sharing() -> NoReturn:
    raise RuntimeError(
        "CUDA can share only whole allocations between processes, and this tensor is a part of a "
        "symstep optimizer's flat buffer. Send its `.clone()`, or for weights use flatten=False."
    )


def _buffers(
    requests: Sequence[Request], alignment: int
) -> Iterator[tuple[list[tuple[int, int]], int]]:
    """For each buffer: the position and the offset of its requests, and its size."""
    by_device: dict[torch.device, list[int]] = {}
    for position, request in enumerate(requests):
        by_device.setdefault(request.device, []).append(position)
    for positions in by_device.values():
        placed: list[tuple[int, int]] = []
        size = 0
        for position in positions:
            if placed and size + requests[position].nbytes > LARGEST_BUFFER:
                yield placed, size
                placed, size = [], 0
            placed.append((position, size))
            size += requests[position].nbytes + -requests[position].nbytes % alignment
        yield placed, size


def _why_immovable(param: Tensor) -> str | None:
    if torch.nn.parameter.is_lazy(param) or param.is_meta:
        return "it has no values yet. Materialise the model first"
    if is_dtensor(param):
        return "it is a DTensor, whose shards FSDP2 keeps hold of. Leave it"
    storage = param.untyped_storage()
    if hasattr(storage, _BUFFER):
        return None
    if storage.nbytes() != param.nbytes:
        return "it is a view of a larger buffer. Give it a clone"
    if param.is_cpu and param.is_shared():
        return "it is in shared memory, which other processes would stop seeing. Give it a clone"
    if not storage.resizable():
        return "its memory belongs to a NumPy array or a loaded file. Give it a clone"
    if storage_users(param) > storage_users(torch.empty(1, device="cpu")):
        return (
            "another tensor shares its memory, such as a view, an earlier state_dict() or a live "
            "autograd graph. Build the optimizer first"
        )
    return None


def flatten(groups: Sequence[Group], first_group: int, params: Sequence[Tensor]) -> None:
    """Move parameters into flat buffers. Those that another optimizer flattened stay there."""
    trained = set(params)
    for number, group in enumerate(groups[first_group:], first_group):
        for index, param in enumerate(group["params"]):
            if (param.requires_grad or param in trained) and (problem := _why_immovable(param)):
                name = label(groups, number, index)
                raise ValueError(
                    f"flatten=True cannot move {name}: {problem}, or use flatten=False."
                )
    moving = [p for p in params if p.numel() and not hasattr(p.untyped_storage(), _BUFFER)]
    requests = [Request.like(param, param.dtype) for param in moving]
    for position, moved in allocate(requests, PARAMETER_ALIGNMENT):
        moved.copy_(moving[position].detach())
        cuda.wait_for(moved.device)  # The old memory is about to be freed, whichever stream has it.
        moving[position].data = moved
