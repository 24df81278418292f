"""Step parameters during the backward pass, in buckets, and free their gradients."""

import threading
import weakref
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any, NoReturn

import torch
from torch import Tensor

from . import cuda
from .gradients import Finder

BUCKETS = 16
SMALLEST_BUCKET = 2**22
"""In bytes."""
_STEPPERS: "weakref.WeakSet[BackwardStepper]" = weakref.WeakSet()


class Spent(Tensor):
    """Stands in for a freed gradient, so that code which needs it fails and does not skip it."""

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    @classmethod
    def like(cls, grad: Tensor) -> "Spent":
        return Tensor._make_wrapper_subclass(cls, grad.shape, dtype=grad.dtype, device=grad.device)

    @classmethod
    def __torch_dispatch__(cls, *args: Any, **keywords: Any) -> NoReturn:
        raise RuntimeError(
            "in_backward=True has already applied and freed this gradient, so nothing can clip, "
            "unscale, read or add to it: the weights have moved by it as it was. "
            "Call step() after each backward pass, or accumulate "
            "inside `with optimizer.accumulating():`. Checkpoint shared weights with "
            "use_reentrant=False."
        )

    def __repr__(self) -> str:  # type: ignore[override]
        return "<a gradient that was applied in backward>"


class BackwardStepper:
    """`step` is a method of the optimizer, which the hooks do not keep alive."""

    def __init__(self, step: Callable[[Finder], None]) -> None:
        self.is_paused = False
        self._step = weakref.WeakMethod(step)
        self._hooks: dict[Tensor, Any] = {}
        self._arrived: dict[Tensor, tuple[Tensor, Any]] = {}
        """Each gradient, with the CUDA stream that it arrived on."""
        self._applied: set[Tensor] = set()
        self._arrived_bytes = self._bucket_bytes = 0
        self._lock = threading.RLock()  # Each device's backward has a thread of its own.
        _STEPPERS.add(self)
        weakref.finalize(self, _remove, self._hooks)

    def watch(self, params: Iterable[Tensor]) -> None:
        """Those that are frozen now, and thaw later, are left to `step()` for once."""
        wanted = {p: None for p in params if p.requires_grad and not torch.nn.parameter.is_lazy(p)}
        if wanted.keys() == self._hooks.keys():
            return
        for stepper in _STEPPERS:  # A scheduler often keeps a replaced optimizer alive.
            for param in [p for p in stepper._hooks if stepper is self or p in wanted]:
                stepper._hooks.pop(param).remove()
        hook = partial(_arrive, weakref.ref(self))
        self._hooks |= {param: param.register_post_accumulate_grad_hook(hook) for param in wanted}
        self._bucket_bytes = max(SMALLEST_BUCKET, sum(p.nbytes for p in wanted) // BUCKETS)

    def finish(self) -> bool:
        """Clear the spent gradients, and say whether there were any."""
        self._arrived, self._arrived_bytes, self._applied = {}, 0, set()
        spent = [param for param in self._hooks if type(param.grad) is Spent]
        for param in spent:
            param.grad = None
        return bool(spent)

    def arrive(self, param: Tensor) -> None:
        grad = param.grad
        if self.is_paused or grad is None:
            return
        cuda.refuse_capture("in_backward=True chooses its buckets as the gradients arrive")
        if grad.requires_grad:
            raise RuntimeError("in_backward=True cannot be combined with create_graph=True.")
        if param in self._applied:
            raise RuntimeError(
                "in_backward=True has already applied a gradient that no step() followed. Freeze "
                "the parameters during passes that must not move them, as a GAN's generator pass."
            )
        with self._lock:
            param.grad = Spent.like(grad)
            self._arrived[param] = grad, cuda.stream_of(grad)
            self._arrived_bytes += param.nbytes
            if self._arrived_bytes >= self._bucket_bytes:
                self._flush()
            else:  # For the last bucket of the pass.
                torch.autograd.Variable._execution_engine.queue_callback(self._flush)

    def _flush(self) -> None:
        with self._lock:
            arrived, self._arrived, self._arrived_bytes = self._arrived, {}, 0
            # A pass that raised can leave gradients here, which the user has cleared since.
            arrived = {param: x for param, x in arrived.items() if type(param.grad) is Spent}
            if arrived and (step := self._step()):
                cuda.take_over(arrived.values())
                step({param: grad for param, (grad, _) in arrived.items()}.get)
                self._applied.update(arrived)


def _arrive(stepper: Callable[[], BackwardStepper | None], param: Tensor) -> None:
    if alive := stepper():
        alive.arrive(param)


def _remove(hooks: dict[Tensor, Any]) -> None:
    while hooks:
        hooks.popitem()[1].remove()
