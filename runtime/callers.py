"""Search the call stack for wrappers that change an optimizer's job, but do not tell it."""

import sys
from collections.abc import Iterator
from types import FrameType
from typing import Any

import torch.distributed as dist

from .internals import CHECKPOINTING, FLATTENING_DEEPSPEED, ZERO, all_params_of_zero


def has_other_ranks() -> bool:
    return dist.is_available() and dist.is_initialized() and dist.get_world_size() > 1


def params_of_zero() -> list[Any]:
    """All parameters of the caller, if it is a ZeroRedundancyOptimizer over several ranks."""
    wrapper = next((frame.f_locals.get("self") for frame in _frames_in(ZERO)), None)
    return all_params_of_zero(wrapper) if wrapper is not None and wrapper.world_size > 1 else []


def is_under_deepspeed() -> bool:
    """Whether the caller is one of DeepSpeed's optimizers that join parameters end to end."""
    return any(_frames_in(FLATTENING_DEEPSPEED))


def is_checkpointing() -> bool:
    """Whether the caller is `torch.distributed.checkpoint`, at any remove."""
    return any(_frames_in(CHECKPOINTING))


def is_checkpointing_attribute() -> bool:
    """Whether that package itself is reading `state`, perhaps through a wrapper's alias."""
    frame: Any = sys._getframe(1)
    while frame.f_code.co_name in ("state", "__getattr__") and frame.f_back:
        frame = frame.f_back
    return _module_of(frame).startswith(CHECKPOINTING)


def _frames_in(modules: str | tuple[str, ...]) -> Iterator[FrameType]:
    frame = sys._getframe(1).f_back
    while frame:
        if _module_of(frame).startswith(modules):
            yield frame
        frame = frame.f_back


def _module_of(frame: FrameType) -> str:
    return frame.f_globals.get("__name__") or ""
