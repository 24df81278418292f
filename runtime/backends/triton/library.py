"""All that a generated Triton kernel imports."""

from typing import Any

import triton
import triton.language as tl

INTERPRETING: bool = triton.knobs.runtime.interpret
_CHUNK = tl.constexpr(256)
_PARTS_IN_FLIGHT = tl.constexpr(8)


class _InterpretedLibdevice:
    """The interpreter has no libdevice, and torch has the same functions by the same names."""

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)

        def apply(*args: tl.tensor) -> tl.tensor:
            import torch

            values = getattr(torch, name)(
                *(torch.tensor(x.handle.data, device="cpu") for x in args)
            )
            like = max(args, key=lambda x: len(x.shape))
            return tl.tensor(type(like.handle)(values.numpy(), like.dtype), like.type)

        return apply


if INTERPRETING:
    libdevice: Any = _InterpretedLibdevice()
else:
    from triton.language.extra import libdevice as libdevice  # type: ignore[no-redef]


@triton.jit
def block_at(address: tl.tensor, dtype: tl.constexpr, start: tl.tensor, mask: tl.tensor):  # type: ignore[no-untyped-def]
    """A pointer to a block. The caller passes no mask only if the address is 16-byte aligned."""
    pointer = address.to(tl.pointer_type(dtype)) + start
    if mask is None:
        pointer = tl.multiple_of(pointer, 16)
    return pointer


@triton.jit
def array_at(address: tl.tensor, dtype: tl.constexpr, aligned: tl.constexpr):  # type: ignore[no-untyped-def]
    pointer = address.to(tl.pointer_type(dtype))
    if aligned:
        pointer = tl.multiple_of(pointer, 16)
    return pointer


@triton.jit
def only_if(predicate: tl.tensor, mask: tl.tensor) -> tl.tensor:
    needed = predicate != 0
    if mask is not None:
        needed = tl.where(needed, mask, False)
    return needed


@triton.jit
def partial_sum(values: tl.tensor, mask: tl.tensor) -> tl.tensor:
    if mask is not None:
        values = tl.where(mask, values, 0.0)
    return tl.sum(values)


@triton.jit
def partial_max(values: tl.tensor, mask: tl.tensor) -> tl.tensor:
    """`tl.max` drops NaN, so NaN is looked for apart."""
    if mask is not None:
        values = tl.where(mask, values, float("-inf"))
    has_nan = tl.max((values != values).to(tl.int32)) > 0
    return tl.where(has_nan, float("nan"), tl.max(values)).to(tl.float64)


@triton.jit
def along_sum(values: tl.tensor, mask: tl.tensor, axis: tl.constexpr) -> tl.tensor:
    return tl.sum(tl.where(mask, values, 0.0), axis, keep_dims=True)


@triton.jit
def along_max(values: tl.tensor, mask: tl.tensor, axis: tl.constexpr) -> tl.tensor:
    values = tl.where(mask, values, float("-inf"))
    has_nan = tl.max((values != values).to(tl.int32), axis, keep_dims=True) > 0
    return tl.where(has_nan, float("nan"), tl.max(values, axis, keep_dims=True))


@triton.jit
def quant_max(values: tl.tensor, mask: tl.tensor) -> tl.tensor:
    return tl.max(tl.where(mask, values, 0), 2, keep_dims=True)


@triton.jit
def parts_sum(pointer: tl.tensor, step: tl.tensor, parts: tl.tensor, mask: tl.tensor) -> tl.tensor:
    """Add the arrays that the tiles along a reduced axis left, in a fixed order."""
    running, part = tl.load(pointer, mask), parts * 0 + 1
    while part < parts:
        for _ in tl.static_range(_PARTS_IN_FLIGHT):
            running += tl.load(pointer + part * step, only_if(part < parts, mask), 0.0)
            part += 1
    return running


@triton.jit
def parts_max(pointer: tl.tensor, step: tl.tensor, parts: tl.tensor, mask: tl.tensor) -> tl.tensor:
    running, part = tl.load(pointer, mask), parts * 0 + 1
    while part < parts:
        for _ in tl.static_range(_PARTS_IN_FLIGHT):
            values = tl.load(pointer + part * step, only_if(part < parts, mask), float("-inf"))
            running = tl.maximum(running, values, tl.PropagateNan.ALL)
            part += 1
    return running


@triton.jit
def finish_sum(
    partials: tl.tensor, width: tl.constexpr, at: tl.tensor, end: tl.tensor
) -> tl.tensor:
    """Add one tensor's partial sums, in a fixed order."""
    running = tl.full((_CHUNK,), 0.0, tl.float64)
    while at < end:
        blocks = at + tl.arange(0, _CHUNK)
        running += tl.load(partials + blocks * width, blocks < end, 0.0)
        at += _CHUNK
    return partial_sum(running, None)


@triton.jit
def finish_max(
    partials: tl.tensor, width: tl.constexpr, at: tl.tensor, end: tl.tensor
) -> tl.tensor:
    running = tl.full((_CHUNK,), float("-inf"), tl.float64)
    while at < end:
        blocks = at + tl.arange(0, _CHUNK)
        values = tl.load(partials + blocks * width, blocks < end, float("-inf"))
        running = tl.maximum(running, values, tl.PropagateNan.ALL)
        at += _CHUNK
    return partial_max(running, None)
