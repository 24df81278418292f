"""Which tensors a kernel can walk, and in what order their elements lie in memory."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from symstep.codegen.formats.floats import STORED_AS
from symstep.runtime.internals import is_symbolic_zero, sparse_parts

DTYPE_NAMES = {getattr(torch, name): name for name in STORED_AS}


def memory_order(tensor: Tensor) -> list[tuple[int, int, int]] | None:
    """Size, stride and row-major stride of each dimension, innermost first; None if not dense."""
    dims, logical = [], 1
    for size, stride in zip(reversed(tensor.shape), reversed(tensor.stride()), strict=True):
        if size != 1:
            dims.append((size, stride, logical))
        logical *= size
    merged: list[tuple[int, int, int]] = []
    expected = 1
    for size, stride, logical in sorted(dims, key=lambda dim: dim[1]):
        if stride != expected:
            return None
        expected *= size
        if merged and merged[-1][0] * merged[-1][2] == logical:
            merged[-1] = (merged[-1][0] * size, *merged[-1][1:])
        else:
            merged.append((size, stride, logical))
    return merged


def axis_order(tensor: Tensor) -> tuple[int, ...]:
    """The axes from the outermost in memory."""
    axes = range(tensor.ndim)
    if tensor.is_contiguous():
        return tuple(axes)
    # The stride of an axis of size 1 means nothing, and must not set two tensors apart.
    return tuple(sorted(axes, key=lambda a: -tensor.stride()[a] if tensor.shape[a] != 1 else 0))


def strides_for(shape: Sequence[int], order: Sequence[int]) -> list[int]:
    """Those of a dense tensor whose axes lie in this order."""
    strides, stride = [0] * len(shape), 1
    for axis in reversed(order):
        strides[axis] = stride
        stride *= max(1, shape[axis])
    return strides


def why_not_addressable(tensor: Tensor) -> str | None:
    """What keeps a kernel from reading a tensor's memory, whatever its dtype and strides."""
    if type(tensor).__torch_dispatch__ is not Tensor.__torch_dispatch__:
        return f"is a {type(tensor).__name__}, which is not supported"
    if tensor.layout is not torch.strided or tensor.is_nested:
        return "is sparse or nested; supported are dense tensors, and sparse COO gradients"
    return "is on the meta device, and holds no values" if tensor.is_meta else None


def why_unsupported(tensor: Tensor) -> str | None:
    if tensor.dtype not in DTYPE_NAMES:
        return f"has the dtype {tensor.dtype}; supported are {', '.join(STORED_AS)}"
    return why_not_addressable(tensor)


def check_parameter(param: Tensor, label: Callable[[], str]) -> None:
    problem = why_unsupported(param)
    if not problem and not param.is_contiguous() and memory_order(param) is None:
        problem = "has gaps or overlaps in memory; give it its own with `.clone()`"
    if not problem and not holds_its_values(param):
        problem = "has no values of its own in memory; give it some with `.clone()`"
    if problem:
        raise ValueError(f"{label()} {problem}.")


def check_gradient(grad: Tensor, param: Tensor, label: Callable[[], str]) -> None:
    values = sparse_parts(grad)[1] if grad.is_sparse else grad
    problem = why_unsupported(values)
    has_other_shape = grad.shape != param.shape and (grad.numel() or param.numel())
    if not problem and (has_other_shape or grad.device != param.device):
        problem = (
            f"is {list(grad.shape)} on {grad.device}, but the parameter is {list(param.shape)} "
            f"on {param.device}"
        )
    if not problem and values.numel() and not (values.data_ptr() or is_symbolic_zero(values)):
        problem = "has had its memory freed"
    if problem:
        raise ValueError(f"The gradient of {label()} {problem}.")


def holds_its_values(tensor: Tensor) -> bool:
    """False for lazy negations, symbolic zeros and storage that was resized away."""
    return not tensor.is_neg() and (tensor.data_ptr() != 0 or tensor.numel() == 0)


def lies_like(tensor: Tensor, param: Tensor) -> bool:
    """Whether equal offsets in memory hold equal logical indices."""
    return not param.numel() or has_strides(tensor, param.stride())


def has_strides(tensor: Tensor, strides: Sequence[int]) -> bool:
    return holds_its_values(tensor) and (
        tensor.stride() == strides
        or all(
            n == 1 or a == b for n, a, b in zip(tensor.shape, tensor.stride(), strides, strict=True)
        )
    )


def check_disjoint(params: Sequence[Tensor], label: Callable[[int], str]) -> None:
    """One launch updates all parameters at once, so two that share memory would race."""
    spans = sorted(
        (p.get_device(), p.data_ptr(), p.nbytes, n) for n, p in enumerate(params) if p.numel()
    )
    for (device, start, size, a), (other, following, _, b) in zip(spans, spans[1:], strict=False):  # noqa: RUF007
        if device == other and start + size > following:
            raise ValueError(
                f"{label(a)} and {label(b)} share memory. List each parameter once, and tie "
                "weights by using one Parameter object in both places."
            )
