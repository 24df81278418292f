"""Launch Triton kernels: compiled on a GPU, interpreted on the CPU."""

from collections.abc import Sequence

import numpy as np
from torch import Tensor

from symstep.codegen.ir import Scope

from .. import cuda, triton_compiler
from ..bucket import Bucket
from ..triton_library import INTERPRETING


class Launcher:
    def __init__(self, bucket: Bucket) -> None:
        self._bucket = bucket
        self._streams_elements = [stage.scope is Scope.ELEMENT for stage in bucket.program.kernels]
        if INTERPRETING:
            self._kernels = triton_compiler.interpret_program(bucket.program)
        else:
            with cuda.current(bucket.device):
                target = triton_compiler.current_target()
                self._kernels = triton_compiler.compile_program(
                    bucket.program, target, bucket.device
                )

    def launch(self, kernel: int, gradients: Sequence[Tensor | None]) -> None:
        bucket = self._bucket
        programs = bucket.block_count if self._streams_elements[kernel] else len(bucket.members)
        if programs:
            # The interpreter computes with NumPy, which would warn of 0 / 0 in masked lanes.
            with np.errstate(all="ignore") if INTERPRETING else cuda.current(bucket.device):
                self._kernels[kernel][programs, 1, 1](*bucket.tables.values())
