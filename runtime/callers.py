"""Recognise the wrappers that change what an optimizer must do, and tell it nothing."""

import sys
from collections.abc import Iterator
from types import FrameType
from typing import Any

import torch.distributed as dist

_CHECKPOINTING = "torch.distributed.checkpoint."
_ZERO = "torch.distributed.optim.zero_redundancy_optimizer"
_FLATTENING_DEEPSPEED = tuple(
    f"deepspeed.runtime.{module}" for module in ("zero.", "bf16_optimizer", "fp16.fused_optimizer")
)


def has_other_ranks() -> bool:
    return dist.is_available() and dist.is_initialized() and dist.get_world_size() > 1


def zero_redundancy_optimizer() -> Any:
    """The ZeroRedundancyOptimizer that is building this optimizer, if there is one."""
    return next((frame.f_locals.get("self") for frame in _frames_in(_ZERO)), None)


def is_under_deepspeed() -> bool:
    """Whether the caller is one of DeepSpeed's optimizers that join parameters end to end."""
    return any(_frames_in(_FLATTENING_DEEPSPEED))


def is_checkpointing() -> bool:
    """Whether the caller is `torch.distributed.checkpoint`, at any remove."""
    return any(_frames_in(_CHECKPOINTING))


def is_checkpointing_attribute() -> bool:
    """Whether that package itself is reading `state`, perhaps through a wrapper's alias."""
    frame: Any = sys._getframe(1)
    while frame.f_code.co_name in ("state", "__getattr__") and frame.f_back:
        frame = frame.f_back
    return _module_of(frame).startswith(_CHECKPOINTING)


def _frames_in(modules: str | tuple[str, ...]) -> Iterator[FrameType]:
    frame = sys._getframe(1).f_back
    while frame:
        if _module_of(frame).startswith(modules):
            yield frame
        frame = frame.f_back


def _module_of(frame: FrameType) -> str:
    return frame.f_globals.get("__name__") or ""
