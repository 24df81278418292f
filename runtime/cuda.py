"""All the code that only a GPU can reach."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch


def upload(table: torch.Tensor, host: torch.Tensor) -> None:
    """Copy to the device on the current stream, without waiting for it."""
    if not table.is_cuda:
        table.copy_(host)
    elif torch.cuda.is_current_stream_capturing():
        raise RuntimeError(
            "A step inside a CUDA graph capture must find its gradients at the addresses, and its "
            "hyperparameters at the values, of the step before. Step once before capturing, clear "
            "gradients with zero_grad(set_to_none=False), and schedule a tensor learning rate."
        )
    else:
        # Fresh staging each time: torch's pinned allocator holds it until the copy has run.
        table.copy_(host.pin_memory(), non_blocking=True)


def current(device: torch.device) -> AbstractContextManager[Any]:
    """Make the device current, as Triton launches on the current device's current stream."""
    if device.type == "cuda" and device.index != torch.cuda.current_device():
        return torch.cuda.device(device)
    return nullcontext()


class Link:
    """Copies between a device and pinned host memory, beside the work on both."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._down, self._up = torch.cuda.Stream(device), torch.cuda.Stream(device)

    def fetch(self, hosts: list[torch.Tensor], sources: list[torch.Tensor]) -> Callable[[], None]:
        """Start copying, and return what waits for the end."""
        self._down.wait_stream(torch.cuda.current_stream(self._device))
        with torch.cuda.stream(self._down):
            torch._foreach_copy_(hosts, sources, non_blocking=True)
        return self._down.record_event().synchronize

    def send(self, targets: list[torch.Tensor], hosts: list[torch.Tensor]) -> None:
        with torch.cuda.stream(self._up):
            torch._foreach_copy_(targets, hosts, non_blocking=True)

    def finish(self) -> None:
        """Make later work on the device wait for the copies."""
        for stream in (self._down, self._up):
            torch.cuda.current_stream(self._device).wait_stream(stream)


def refuse_capture(reason: str) -> None:
    if torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing():
        raise RuntimeError(f"This step cannot be captured in a CUDA graph: {reason}.")
