"""State in host memory: weights and gradients go there, a bucket at a time, and weights back."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from . import cuda, layout
from .gradients import Finder
from .homes import Home, is_dtensor

BUCKET_BYTES = 2**26


class HostHome(Home):
    """A mirror of a parameter and of its gradient."""

    kind = "host"

    def __init__(self, param: Tensor) -> None:
        super().__init__(param, _mirror(param, param.dtype))
        self.gradient: Tensor | None = None

    @staticmethod
    def local_gradients(grads: list[Any], homes: list[Any]) -> list[Any]:
        return [None if g is None else home.gradient for g, home in zip(grads, homes, strict=True)]


def _mirror(param: Tensor, dtype: torch.dtype) -> Tensor:
    with torch.inference_mode(False):
        shape, strides, is_pinned = param.shape, param.stride(), param.is_cuda
        return torch.empty_strided(shape, strides, dtype=dtype, device="cpu", pin_memory=is_pinned)


class _PlainLink:
    """For a device without streams."""

    def fetch(self, hosts: list[Tensor], sources: list[Tensor]) -> Callable[[], None]:
        return lambda: torch._foreach_copy_(hosts, sources)

    def send(self, targets: list[Tensor], hosts: list[Tensor]) -> None:
        torch._foreach_copy_(targets, hosts)

    def finish(self) -> None: ...


class Offload:
    def __init__(self) -> None:
        self._homes: dict[Tensor, HostHome] = {}
        self._links: dict[torch.device, Any] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return Offload, ()

    def home_of(self, param: Tensor, label: Callable[[], str]) -> HostHome:
        if is_dtensor(param) or param.is_complex():
            raise ValueError(f"offload=True needs plain, real parameters, unlike {label()}.")
        layout.check_parameter(param, label)
        home = self._homes.get(param)
        if not home or _form(home.local) != _form(param):
            home = self._homes[param] = HostHome(param)
        return home

    @torch.no_grad()
    def run(
        self,
        homes: Sequence[Any],
        find: Finder | None,
        work: Callable[[Finder], None],
        at_once: bool = False,
    ) -> None:
        """Call `work` for each bucket, while the next arrives and the last leaves.

        The weights are fetched on every step, so that edits to them are respected. Work that needs
        no gradients covers every parameter, and so waits for them all.
        """
        cuda.refuse_capture("offloaded state is stepped by the CPU")
        grads = {home: find(home.param) if find else None for home in homes}
        due = [home for home, grad in grads.items() if grad is not None or not find]
        for home in due if find else ():
            _prepare(home, grads[home])
        arrivals = []
        for bucket in _buckets(due):
            hosts = [home.local for home in bucket] + [home.gradient for home in bucket if find]
            sources = [home.param for home in bucket] + [grads[home] for home in bucket if find]
            arrivals.append((bucket, self._link(bucket).fetch(hosts, sources)))
        try:
            for batch in [arrivals] if at_once or not find else ([arrival] for arrival in arrivals):
                for _, wait in batch:
                    wait()
                work({home.param: grads[home] for bucket, _ in batch for home in bucket}.get)
                for bucket, _ in batch:
                    self._link(bucket).send([h.param for h in bucket], [h.local for h in bucket])
        finally:
            for link in self._links.values():
                link.finish()

    def _link(self, bucket: list[HostHome]) -> Any:
        device = bucket[0].param.device
        if device not in self._links:
            self._links[device] = cuda.Link(device) if device.type == "cuda" else _PlainLink()
        return self._links[device]


def _form(tensor: Tensor) -> tuple[Any, ...]:
    return tensor.shape, tensor.stride(), tensor.dtype


def _prepare(home: HostHome, grad: Any) -> None:
    if grad.is_sparse:
        raise ValueError("offload=True needs dense gradients.")
    layout.check_gradient(grad, home.param, lambda: "an offloaded parameter")
    if home.gradient is None or home.gradient.dtype is not grad.dtype:
        home.gradient = _mirror(home.param, grad.dtype)


def _buckets(homes: Sequence[HostHome]) -> Iterator[list[HostHome]]:
    bucket: list[HostHome] = []
    size = 0
    for home in homes:
        if bucket and (size >= BUCKET_BYTES or home.param.device != bucket[0].param.device):
            yield bucket
            bucket, size = [], 0
        bucket.append(home)
        size += home.local.nbytes
    if bucket:
        yield bucket
