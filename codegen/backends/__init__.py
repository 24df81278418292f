"""The back ends at compile time. Each is a folder with a `Dialect` and its templates."""

from .ir import IR
from .numba import NUMBA
from .torch import TORCH
from .triton import TRITON

DIALECTS = {dialect.name: dialect for dialect in (TRITON, NUMBA, TORCH, IR)}
