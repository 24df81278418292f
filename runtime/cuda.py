"""All the code that only a GPU can reach."""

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
