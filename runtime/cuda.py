"""All the code that only a GPU can reach."""

from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch

_IN_GRAPHS: list[Any] = []
"""What captured graphs read and write. Nothing tells when a graph is gone, so it stays."""


def is_capturing() -> bool:
    return torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()


def refuse_capture(reason: str) -> None:
    if is_capturing():
        raise RuntimeError(f"This step cannot be captured in a CUDA graph: {reason}.")


def upload(table: torch.Tensor, host: torch.Tensor) -> None:
    """Copy to the device on the current stream, without waiting for it."""
    refuse_capture("a tensor hyperparameter is new. Take one step before capturing")
    # Fresh staging each time: torch's pinned allocator holds it until the copy has run.
    table.copy_(host.pin_memory() if table.is_cuda else host, non_blocking=table.is_cuda)


class Uploads:
    """Sends a bucket's tables. A captured graph sends its own copy of them on every replay."""

    def __init__(self, tables: dict[str, torch.Tensor], hosts: dict[str, torch.Tensor]) -> None:
        self._tables, self._hosts = tables, hosts
        self._reserve: dict[str, torch.Tensor] = {}
        self._is_in_a_graph = False

    def send(self, stale: Iterable[str], also_read: Any) -> None:
        if is_capturing() and self._reserve:
            for name, staging in self._reserve.items():
                self._tables[name].copy_(staging.copy_(self._hosts[name]), non_blocking=True)
            _IN_GRAPHS.append((self._reserve, self._tables, also_read))
            self._reserve, self._is_in_a_graph = {}, True
        elif is_capturing():
            refuse_capture("it follows another captured step. Take an ordinary one between them")
        else:
            for name in self._hosts if self._is_in_a_graph else stale:
                upload(self._tables[name], self._hosts[name])
            if not self._reserve and self._tables["tensors"].is_cuda:  # Not allowed in a capture.
                self._reserve = {name: host.pin_memory() for name, host in self._hosts.items()}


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
