"""Hand Numba's kernels to torch's thread pool."""

from pathlib import Path
from typing import Any

import llvmlite
import numba
import numpy as np
import torch

from symstep.codegen.render import render
from symstep.codegen.tiling import Tiling
from symstep.runtime.backends import cache
from symstep.runtime.launch.batch import Blocks, KernelBatch

from . import libtorch, simd
from .simd.processor import processor

_HELPERS = cache.digest(Path(simd.__file__).parent.glob("*.py"))
_TOOLS = f"numba {numba.__version__}, llvmlite {llvmlite.__version__}, torch {torch.__version__}"

# Threads split the work by shares of equal cost, counted in elements.
_SHARE_COST = 16384
_BLOCK_OVERHEAD = 128
_TENSORS_FOR_A_THREAD = 2048


class Launcher:
    """Runs a batch's kernels as C callbacks, which find the tables in an array of addresses."""

    def __init__(self, batch: KernelBatch) -> None:
        self._batch = batch
        source = render(batch.program, "numba", batch.config)
        key = cache.Key(source.text, _HELPERS, _TOOLS, repr(processor()), repr(batch.config))
        module = cache.load(key, lambda module, folder: module)
        self._kernels = [getattr(module, name) for name in source.kernels]
        self._context = np.array([*(t.data_ptr() for t in batch.tables.values()), 0], np.int64)
        self._context_address = self._context.ctypes.data
        self._shares: dict[Tiling, tuple[Blocks, Any, int]] = {}

    def launch(self, kernel: int) -> None:
        tiling = self._batch.program.kernels[kernel].tiling
        count, grain = len(self._batch.bound_params), _TENSORS_FOR_A_THREAD
        if tiling:
            blocks = self._batch.blocks[tiling]
            if tiling not in self._shares or self._shares[tiling][0] is not blocks:
                shares = _share_out(blocks)
                self._shares[tiling] = blocks, shares, shares.ctypes.data
            _, shares, self._context[-1] = self._shares[tiling]
            count, grain = len(shares) - 1, 1
        address = self._kernels[kernel].address
        if libtorch.parallel_for(0, count, grain, address, self._context_address):
            raise RuntimeError("torch's thread pool failed to run a kernel.")


def _share_out(blocks: Blocks) -> Any:
    """The first block of each share, and the end of the last."""
    costs = np.concatenate([[0], np.cumsum(blocks.sizes + _BLOCK_OVERHEAD)])
    bounds = np.linspace(0, costs[-1], max(1, int(costs[-1]) // _SHARE_COST) + 1)
    return blocks.first + np.searchsorted(costs, bounds).astype(np.int64)
