"""All that a generated Numba kernel calls."""

import os
from collections.abc import Callable
from math import inf, nan
from typing import Any

import numba
from numba import types
from numba.core.types import boolean as bool
from numba.core.types import float16, float32, float64, int8, int16, int32, int64

from .functions import ELEMENTARY, bitcast, cast, where
from .memory import item, load, positions, scalar, scalar_at, store, tables
from .reductions import REDUCTIONS, quant_max
from .vector import LANES

globals().update(ELEMENTARY | REDUCTIONS)


def kernel(function: Callable[..., None]) -> Any:
    """Compile a C callback for torch's thread pool. Its binary is kept beside its source file."""
    signature = types.void(int64, int64, types.CPointer(int64))
    on_disk = os.path.isfile(function.__code__.co_filename)
    return numba.cfunc(signature, cache=on_disk, error_model="numpy")(function)
