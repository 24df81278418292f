"""Hand Numba's kernels to torch's thread pool."""

from collections.abc import Sequence
from pathlib import Path

import llvmlite.binding
import numba
import numpy as np
import torch
from torch import Tensor

from symstep.codegen.ir import Scope
from symstep.codegen.source import render

from .. import cache, libtorch, simd
from ..bucket import Bucket

_HELPERS = cache.digest(Path(simd.__file__).parent.glob("*.py"))
_TOOLS = f"numba {numba.__version__}, llvmlite {llvmlite.__version__}, torch {torch.__version__}"
_TARGET = (
    f"{llvmlite.binding.get_host_cpu_name()} {llvmlite.binding.get_host_cpu_features().flatten()}"
)

# Threads split the work by shares of equal cost, counted in elements.
_SHARE_COST = 16384
_BLOCK_OVERHEAD = 128
_TENSORS_FOR_A_THREAD = 2048


class Launcher:
    def __init__(self, bucket: Bucket) -> None:
        self._bucket = bucket
        source = render(bucket.program, "numba")
        key = cache.Key(source.text, _HELPERS, _TOOLS, _TARGET)
        module = cache.load(key, lambda module, folder: module)
        self._kernels = [
            (getattr(module, name).address, stage.scope is Scope.ELEMENT)
            for name, stage in zip(source.kernels, bucket.program.kernels, strict=True)
        ]
        self._context = np.array([*(t.data_ptr() for t in bucket.tables.values()), 0], np.int64)
        self._context_address = self._context.ctypes.data
        self._share_out()

    def launch(self, kernel: int, gradients: Sequence[Tensor | None]) -> None:
        if self._shared_sizes is not self._bucket.block_sizes:
            self._share_out()
        address, streams_elements = self._kernels[kernel]
        count = len(self._shares) - 1 if streams_elements else len(self._bucket.members)
        grain = 1 if streams_elements else _TENSORS_FOR_A_THREAD
        if libtorch.parallel_for(0, count, grain, address, self._context_address):
            raise RuntimeError("torch's thread pool failed to run a kernel.")

    def _share_out(self) -> None:
        sizes = self._bucket.block_sizes
        costs = np.concatenate([[0], np.cumsum(sizes + _BLOCK_OVERHEAD)])
        bounds = np.linspace(0, costs[-1], max(1, costs[-1] // _SHARE_COST) + 1)
        self._shares = np.searchsorted(costs, bounds).astype(np.int64)
        self._context[-1] = self._shares.ctypes.data
        self._shared_sizes = sizes
