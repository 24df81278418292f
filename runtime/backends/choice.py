"""Choose a back end for a device, and find its launcher."""

from functools import cache
from importlib import import_module
from importlib.util import find_spec
from typing import Protocol

import torch

from symstep.codegen.launch_config import DEFAULT_CONFIGS, LaunchConfig
from symstep.runtime import cuda
from symstep.runtime.launch.batch import KernelBatch


class Launcher(Protocol):
    """What each back end's `launcher.py` defines."""

    def __init__(self, batch: KernelBatch) -> None:
        """Compile, so that nothing is left to fail in the middle of a step."""

    def launch(self, kernel: int) -> None:
        """Run one of `program.kernels`, other than a matrix stage."""


@cache
def choose(backend: str | LaunchConfig, device: torch.device) -> LaunchConfig:
    """The back end for tensors on a device, with its launch settings."""
    if backend == "auto":
        has_triton = device.type == "cuda" and find_spec("triton")
        backend = "numba" if device.type == "cpu" else "triton" if has_triton else "torch"
    config = DEFAULT_CONFIGS[backend] if isinstance(backend, str) else backend
    if config.backend == "numba" and device.type != "cpu":
        raise ValueError(f"The numba back end steps CPU tensors, not tensors on {device}.")
    if config.backend == "triton":
        from .triton.library import INTERPRETING

        if device.type != ("cpu" if INTERPRETING else "cuda"):
            raise ValueError(
                f"The triton back end cannot step tensors on {device} here. It steps GPU tensors, "
                "or CPU tensors if TRITON_INTERPRET=1 is set before Triton is imported."
            )
        if not INTERPRETING:
            from .triton.compiler import current_target

            with cuda.current(device):
                current_target()  # Fails here, before any write, if Triton cannot run at all.
    return config


def launcher_for(backend: str) -> type[Launcher]:
    return import_module(f"{__package__}.{backend}.launcher").Launcher
