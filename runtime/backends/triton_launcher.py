"""Launch Triton kernels: compiled on a GPU, interpreted on the CPU."""

import numpy as np

from .. import cuda, triton_compiler
from ..bucket import Bucket
from ..triton_library import INTERPRETING


class Launcher:
    def __init__(self, bucket: Bucket) -> None:
        self._bucket = bucket
        if INTERPRETING:
            self._kernels = triton_compiler.interpret_program(bucket.program)
        else:
            with cuda.current(bucket.device):
                target = triton_compiler.current_target()
                self._kernels = triton_compiler.compile_program(
                    bucket.program, target, bucket.device
                )

    def launch(self, kernel: int) -> None:
        bucket = self._bucket
        grid = bucket.program.kernels[kernel].grid
        programs = len(bucket.blocks[grid].sizes if grid else bucket.members)
        if programs:
            # The interpreter computes with NumPy, which would warn of 0 / 0 in masked lanes.
            with np.errstate(all="ignore") if INTERPRETING else cuda.current(bucket.device):
                self._kernels[kernel][programs, 1, 1](*bucket.tables.values())
