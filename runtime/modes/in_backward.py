"""Step parameters during the backward pass, in buckets, and free their gradients."""

import threading
import weakref
from collections.abc import Callable, Collection, Iterable
from functools import partial
from typing import Any, NoReturn

import torch
from torch import Tensor

from symstep.runtime import cuda
from symstep.runtime.internals import after_backward, tensor_without_memory
from symstep.runtime.launch.gradients import Finder

BUCKETS = 16
SMALLEST_BUCKET = 2**22
"""In bytes."""
_STEPPERS: "weakref.WeakSet[BackwardStepper]" = weakref.WeakSet()


class Spent(Tensor):
    """Stands in for a freed gradient, so that code which needs it fails and does not skip it."""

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
    """Gathers gradients in autograd's hooks, and steps each bucket. It holds `step` weakly."""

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
        """Hook the parameters. One that is frozen now, and thaws, is left to `step()` once."""
        wanted = {p: None for p in params if p.requires_grad and not torch.nn.parameter.is_lazy(p)}
        if wanted.keys() == self._hooks.keys():
            return
        _remove(self._hooks)
        release(wanted)
        hook = partial(_arrive, weakref.ref(self))
        self._hooks |= {param: param.register_post_accumulate_grad_hook(hook) for param in wanted}
        self._bucket_bytes = max(SMALLEST_BUCKET, sum(p.nbytes for p in wanted) // BUCKETS)

    def finish(self) -> bool:
        """Clear the spent gradients, and say whether there were any."""
        applied, self._applied = self._applied, set()
        self._arrived, self._arrived_bytes = {}, 0
        is_replaced = any(type(param.grad) is not Spent for param in applied)
        spent = [param for param in self._hooks if type(param.grad) is Spent]
        for param in spent:
            param.grad = None
        if is_replaced:
            raise RuntimeError(
                "A gradient was replaced or cleared between backward() and step(), but "
                "in_backward=True has already moved the weights by the original. Change it in a "
                "tensor hook, or do without in_backward."
            )
        return bool(spent)

    def arrive(self, param: Tensor) -> None:
        grad = param.grad
        if self.is_paused or grad is None:
            return
        cuda.refuse_capture("in_backward=True chooses its buckets as the gradients arrive")
        if grad.requires_grad:
            raise RuntimeError("in_backward=True cannot be combined with create_graph=True.")
        if hasattr(param, "grad_sample"):
            raise RuntimeError("in_backward=True would step before Opacus clips and adds noise.")
        if param in self._applied:
            self._applied = set()
            raise RuntimeError(
                "in_backward=True has already applied a gradient that no step() followed. Freeze "
                "the parameters during passes that must not move them, as a GAN's generator pass."
            )
        with self._lock:
            param.grad = tensor_without_memory(Spent, grad)
            self._arrived[param] = grad, cuda.stream_of(grad)
            self._arrived_bytes += param.nbytes
            if self._arrived_bytes >= self._bucket_bytes:
                self._flush()
            after_backward(partial(self._end, param))

    def _end(self, param: Tensor) -> None:
        """Runs after a whole pass. No step need follow one that raised, as on Ctrl-C."""
        self._flush()
        self._applied.add(param)

    def _flush(self) -> None:
        with self._lock:
            arrived, self._arrived, self._arrived_bytes = self._arrived, {}, 0
            # A pass that raised can leave gradients here, which the user has cleared since.
            arrived = {param: x for param, x in arrived.items() if type(param.grad) is Spent}
            if arrived and (step := self._step()):
                cuda.take_over(arrived.values())
                step({param: grad for param, (grad, _) in arrived.items()}.get)


def release(params: Collection[Tensor]) -> None:
    """Take parameters from earlier optimizers, which a scheduler often keeps alive."""
    for stepper in _STEPPERS:
        for param in stepper._hooks.keys() & params:
            stepper._hooks.pop(param).remove()


def _arrive(stepper: Callable[[], BackwardStepper | None], param: Tensor) -> None:
    if alive := stepper():
        alive.arrive(param)


def _remove(hooks: dict[Tensor, Any]) -> None:
    while hooks:
        hooks.popitem()[1].remove()
