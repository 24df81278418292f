"""The parts of torch's CPU library that kernels use directly."""

import ctypes
from pathlib import Path

import torch

_FILES = ("libtorch_cpu.so", "libtorch_cpu.dylib", "torch_cpu.dll")
_folder = Path(torch.__file__).parent / "lib"
_library = ctypes.CDLL(next(str(_folder / name) for name in _FILES if (_folder / name).exists()))

parallel_for = _library.torch_parallel_for
"""`(begin, end, grain, callback, context)`, from torch's stable C interface.

Using torch's own pool honours `torch.set_num_threads` and loads no second OpenMP runtime.
"""
parallel_for.argtypes = [*[ctypes.c_int64] * 3, ctypes.c_void_p, ctypes.c_void_p]
parallel_for.restype = ctypes.c_int32


def address_of(symbol: str) -> int | None:
    function = getattr(_library, symbol, None)
    return function and ctypes.cast(function, ctypes.c_void_p).value
