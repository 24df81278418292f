"""Find state in whichever encoding an entry holds it, and convert it to another."""

from collections.abc import Mapping, Sequence
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor

from symstep.codegen.compiler import conversion
from symstep.codegen.formats import recognise
from symstep.codegen.formats.base import Encoding
from symstep.codegen.formats.floats import Floats
from symstep.codegen.ir import DType, Space
from symstep.codegen.state import StateSpec
from symstep.runtime.backends.torch import functions
from symstep.runtime.backends.torch.quant_blocks import QuantBlocks, as_bits

_AT_ONCE = 2**18
"""In elements. No more than this is ever held in float32."""
_DTYPE_NAMES = {getattr(torch, dtype): dtype.value for dtype in DType}


def found_in(entry: Mapping[str, Any], spec: StateSpec) -> StateSpec | None:
    """The spec with the encoding that the entry has it in. An entry's keys and dtypes tell."""
    if not (entry and spec.domain.is_array):
        return None if entry.get(spec.key) is None else spec
    held = (item for item in entry.items() if item[1] is not None and type(item[0]) is str)
    dtypes = tuple((key, getattr(value, "dtype", None)) for key, value in held)
    encoding = _recognised(spec.key, dtypes, spec.encoding)
    return spec._replace(encoding=encoding) if encoding else None


@lru_cache(maxsize=1024)
def _recognised(key: str, dtypes: tuple[tuple[str, Any], ...], like: Encoding) -> Encoding | None:
    return recognise(key, {name: _DTYPE_NAMES.get(dtype, "") for name, dtype in dtypes}, like)


def recode(
    source: Encoding, old: Sequence[Tensor], target: Encoding, new: Sequence[Tensor]
) -> None:
    """Write `new` from `old`, a few rows at a time, rounding to the nearest."""
    is_cast = isinstance(source, Floats) and isinstance(target, Floats)
    if is_cast or source.parts("") == target.parts(""):
        for a, b in zip(old, new, strict=True):
            b.copy_(a.detach().reshape(b.shape))
        return
    if isinstance(source, Floats):  # It may have any dtype that torch would cast.
        old = [old[0].to(getattr(torch, source.dtype)).resolve_neg()]
    if not target.has_sign and old[0].numel() and old[0].amin() < 0:
        raise ValueError(
            "A state has negative values, but its rule keeps it at or above zero, so its format "
            "stores no sign. Give that state the format 'float32' or 'bfloat16' in `state_format`."
        )
    program = conversion(source, target)
    (stage,), (function,) = program.kernels, functions.in_torch(program)
    device, rows = new[0].device, max(1, _AT_ONCE // max(1, new[0].shape[1:].numel()))
    pieces = (torch.atleast_1d(as_bits(tensor)).split(rows) for tensor in (*old, *new))
    refs = [part.ref for part in (*source.parts("old"), *target.parts("new"))]
    for tensors in zip(*pieces, strict=True) if new[0].numel() else ():
        at = dict(zip(refs, tensors, strict=True))
        before, after = (QuantBlocks(tensors[0].shape, e.block_order) for e in (source, target))
        args = [
            before.spread(at[p].to(device)) if p.space is Space.SCALES else at[p].to(device)
            for p in stage.reads.values()
        ]
        results = function(
            device, *args, *[after] * bool(stage.tiling and stage.tiling.has_quant_blocks)
        )
        for ref, result in zip(stage.writes, results, strict=True):
            at[ref].copy_(after.firsts(result) if ref.space is Space.SCALES else result)
