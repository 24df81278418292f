"""State in host memory: weights and gradients go there, a bucket at a time, and weights back."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from symstep.runtime import cuda
from symstep.runtime.internals import copy_all
from symstep.runtime.launch.gradients import Finder
from symstep.runtime.params import layout
from symstep.runtime.params.adapters import Adapter, is_dtensor
from symstep.runtime.params.bind import BoundParam

BUCKET_BYTES = 2**26


class HostAdapter(Adapter):
    """For an offloaded parameter: copies of it and of its gradient in host memory."""

    kind = "host"

    def __init__(self, param: Tensor) -> None:
        super().__init__(param, _mirror(param, param.dtype))
        self.gradient: Tensor | None = None

    @staticmethod
    def local_gradients(grads: list[Any], adapters: list[Any]) -> list[Any]:
        return [None if g is None else x.gradient for g, x in zip(grads, adapters, strict=True)]


def _mirror(param: Tensor, dtype: torch.dtype) -> Tensor:
    with torch.inference_mode(False):
        shape, strides, is_pinned = param.shape, param.stride(), param.is_cuda
        return torch.empty_strided(shape, strides, dtype=dtype, device="cpu", pin_memory=is_pinned)


class _BlockingLink:
    """As `cuda.Link`, for a device without streams."""

    def fetch(self, hosts: list[Tensor], sources: list[Tensor]) -> Callable[[], None]:
        return lambda: copy_all(hosts, sources)

    def send(self, targets: list[Tensor], hosts: list[Tensor]) -> None:
        copy_all(targets, hosts)

    def finish(self) -> None: ...


class Offload:
    """Keeps the host copies of an optimizer's parameters, and moves them for each step."""

    def __init__(self) -> None:
        self._adapters: dict[Tensor, HostAdapter] = {}
        self._links: dict[torch.device, Any] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return Offload, ()

    def adapter_for(self, param: Tensor, label: Callable[[], str]) -> HostAdapter:
        if is_dtensor(param) or param.is_complex():
            raise ValueError(f"offload=True cannot step {label()}, a DTensor or a complex tensor.")
        layout.check_parameter(param, label)
        adapter = self._adapters.get(param)
        if not adapter or _form(adapter.local) != _form(param):
            adapter = self._adapters[param] = HostAdapter(param)
        return adapter

    @torch.no_grad()
    def run(
        self,
        bound_params: Sequence[BoundParam],
        find: Finder | None,
        work: Callable[[Finder], None],
        at_once: bool = False,
    ) -> None:
        """Call `work` for each bucket, while the next arrives and the last leaves.

        The weights are fetched on every step, so that edits to them are respected. Work that needs
        no gradients covers every parameter, and so waits for them all.
        """
        cuda.refuse_capture("offloaded state is stepped by the CPU")
        adapters: list[Any] = [bound.adapter for bound in bound_params]
        grads = {adapter: find(adapter.param) if find else None for adapter in adapters}
        due = [adapter for adapter, grad in grads.items() if grad is not None or not find]
        for adapter in due if find else ():
            _prepare(adapter, grads[adapter])
        arrivals = []
        for bucket in _buckets(due):
            hosts = [x.local for x in bucket] + [x.gradient for x in bucket if find]
            sources = [x.param for x in bucket] + [grads[x] for x in bucket if find]
            arrivals.append((bucket, self._link(bucket).fetch(hosts, sources)))
        try:
            for part in [arrivals] if at_once or not find else ([arrival] for arrival in arrivals):
                for _, wait in part:
                    wait()
                work({x.param: grads[x] for bucket, _ in part for x in bucket}.get)
                for bucket, _ in part:
                    self._link(bucket).send([x.param for x in bucket], [x.local for x in bucket])
        finally:
            for link in self._links.values():
                link.finish()

    def _link(self, bucket: list[HostAdapter]) -> Any:
        device = bucket[0].param.device
        if device not in self._links:
            self._links[device] = cuda.Link(device) if device.type == "cuda" else _BlockingLink()
        return self._links[device]


def _form(tensor: Tensor) -> tuple[Any, ...]:
    return tensor.shape, tensor.stride(), tensor.dtype


def _prepare(adapter: HostAdapter, grad: Any) -> None:
    if grad.is_sparse:
        raise ValueError("offload=True needs dense gradients.")
    layout.check_gradient(grad, adapter.param, lambda: "an offloaded parameter")
    if adapter.gradient is None or adapter.gradient.dtype is not grad.dtype:
        adapter.gradient = _mirror(adapter.param, grad.dtype)


def _buckets(adapters: Sequence[HostAdapter]) -> Iterator[list[HostAdapter]]:
    bucket: list[HostAdapter] = []
    size = 0
    for adapter in adapters:
        if bucket and (size >= BUCKET_BYTES or adapter.param.device != bucket[0].param.device):
            yield bucket
            bucket, size = [], 0
        bucket.append(adapter)
        size += adapter.local.nbytes
    if bucket:
        yield bucket
