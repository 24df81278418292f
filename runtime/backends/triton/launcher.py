"""Launch Triton kernels: compiled on a GPU, interpreted on the CPU."""

import numpy as np

from symstep.runtime import cuda
from symstep.runtime.launch.batch import KernelBatch

from . import compiler
from .library import INTERPRETING


class Launcher:
    """Runs a batch's kernels, with one Triton program for each block or for each tensor."""

    def __init__(self, batch: KernelBatch) -> None:
        self._batch = batch
        if INTERPRETING:
            self._kernels = compiler.interpret_kernels(batch.program, batch.config)
        else:
            with cuda.current(batch.device):
                target = compiler.current_target()
                self._kernels = compiler.compile_kernels(
                    batch.program, batch.config, target, batch.device
                )

    def launch(self, kernel: int) -> None:
        batch = self._batch
        tiling = batch.program.kernels[kernel].tiling
        programs = len(batch.blocks[tiling].sizes if tiling else batch.bound_params)
        if programs:
            # The interpreter computes with NumPy, which would warn of 0 / 0 in masked lanes.
            with np.errstate(all="ignore") if INTERPRETING else cuda.current(batch.device):
                self._kernels[kernel][programs, 1, 1](*batch.tables.values())
