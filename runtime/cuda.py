"""Streams, uploads and graph capture: all the code that only a GPU can reach."""

from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager, nullcontext
from operator import attrgetter
from typing import Any

import torch

from .internals import copy_all, sparse_parts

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
    """Sends a batch's tables. A captured graph sends its own copy of them on every replay."""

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
            refuse_capture("a graph holds one step, and each capture follows an ordinary step")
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


def wait_for(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.current_stream(device).synchronize()


class Timeline:
    """Keeps an optimizer's work on each device in order, whichever streams it is given.

    A user orders the weights and the gradients between streams, but cannot see the tables.
    """

    def __init__(self) -> None:
        self._last: dict[torch.device, torch.cuda.Stream] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return Timeline, ()

    def join(self, devices: Iterable[torch.device] = ()) -> None:
        """Make the current streams wait for the earlier work, and follow these devices too."""
        for device in devices:
            if device.type == "cuda" and device not in self._last:
                self._last[device] = torch.cuda.current_stream(device)
        if self._last and not is_capturing():  # A capture begins by waiting for the device.
            for device, last in self._last.items():
                if (stream := torch.cuda.current_stream(device)) != last:
                    stream.wait_stream(last)
                    self._last[device] = stream


class Lifetimes:
    """Keeps torch from reusing freed memory while another stream's kernels still need it."""

    def __init__(self, tensors: Iterable[torch.Tensor]) -> None:
        self._tensors: dict[torch.device, set[torch.Tensor]] = {}
        for tensor in filter(attrgetter("is_cuda"), tensors):
            self._tensors.setdefault(tensor.device, set()).add(tensor)
        self._streams: set[torch.cuda.Stream] = set()

    def extend_to_current_streams(self) -> None:
        for device, tensors in self._tensors.items():
            stream = torch.cuda.current_stream(device)
            if stream not in self._streams and not is_capturing():
                for tensor in tensors:
                    tensor.record_stream(stream)
                self._streams.add(stream)


def stream_of(tensor: torch.Tensor) -> torch.cuda.Stream | None:
    """The current stream of a tensor's device, if that has streams."""
    return torch.cuda.current_stream(tensor.device) if tensor.is_cuda else None


def take_over(arrivals: Iterable[tuple[torch.Tensor, torch.cuda.Stream | None]]) -> None:
    """Let the current streams use and then free tensors, each made on the stream beside it."""
    waited = set()
    for tensor, source in arrivals:
        if source is not None:
            stream = torch.cuda.current_stream(tensor.device)
            if source != stream and source not in waited:
                stream.wait_stream(source)
                waited.add(source)
            for part in sparse_parts(tensor) if tensor.is_sparse else (tensor,):
                part.record_stream(stream)


class Link:
    """Copies between a device and pinned host memory, beside the work on both."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._down, self._up = torch.cuda.Stream(device), torch.cuda.Stream(device)

    def fetch(self, hosts: list[torch.Tensor], sources: list[torch.Tensor]) -> Callable[[], None]:
        """Start copying, and return what waits for the end."""
        self._down.wait_stream(torch.cuda.current_stream(self._device))
        with torch.cuda.stream(self._down):
            copy_all(hosts, sources, non_blocking=True)
        return self._down.record_event().synchronize

    def send(self, targets: list[torch.Tensor], hosts: list[torch.Tensor]) -> None:
        with torch.cuda.stream(self._up):
            copy_all(targets, hosts, non_blocking=True)

    def finish(self) -> None:
        """Make later work on the device wait for the copies."""
        for stream in (self._down, self._up):
            torch.cuda.current_stream(self._device).wait_stream(stream)
