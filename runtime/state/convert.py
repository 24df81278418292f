"""Find state in whichever encoding an entry holds it, and convert it to another."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from symstep.codegen.compiler import conversion
from symstep.codegen.formats.encodings import (
    BFLOAT16,
    CODES,
    LOW,
    SCALES,
    Codes,
    Encoding,
    Residual,
)
from symstep.codegen.ir import DType, Space
from symstep.codegen.program import StateSpec
from symstep.runtime.backends.torch import functions
from symstep.runtime.backends.torch.quant_blocks import QuantBlocks, as_bits

_AT_ONCE = 2**18
"""In elements. No more than this is ever held in float32."""
_BYTES = {torch.int8: DType.I8, torch.uint8: DType.U8}


def found_in(entry: Mapping[str, Any], spec: StateSpec) -> StateSpec | None:
    """The spec with the encoding that the entry has it in. An entry's keys and dtypes tell."""
    value, codes = entry.get(spec.key), entry.get(spec.key + CODES)
    dtype: Any = getattr(value if value is not None else codes, "dtype", None)
    if value is None and dtype in _BYTES:
        pattern = re.compile(rf"{re.escape(spec.key + SCALES)}((?:_\d+)*)")
        for match in filter(None, map(pattern.fullmatch, map(str, entry))):
            order = tuple(map(int, match[1].split("_")[1:]))
            return spec._replace(encoding=Codes(_BYTES[dtype], order))
    if value is None:
        return None
    if isinstance(spec.encoding, Residual):
        return spec._replace(encoding=Residual(DType.I8, spec.key + LOW in entry))
    plain = Encoding(DType.F64 if dtype is torch.float64 else DType.F32)
    return spec._replace(encoding=BFLOAT16 if dtype is torch.bfloat16 else plain)


def recode(
    source: Encoding, old: Sequence[Tensor], target: Encoding, new: Sequence[Tensor]
) -> None:
    """Write `new` from `old`, a few rows at a time, rounding to the nearest."""
    if source.parts("") == target.parts("") or type(source) is type(target) is Encoding:
        for a, b in zip(old, new, strict=True):
            b.copy_(a.detach().reshape(b.shape))
        return
    if type(source) is Encoding:  # It may have any dtype that torch would cast.
        old = [old[0].to(getattr(torch, source.dtype)).resolve_neg()]
    if target.dtype is DType.U8 and old[0].numel() and old[0].amin() < 0:
        raise ValueError(
            "A state has negative values, but its rule keeps it at or above zero, so int8 would "
            "store no sign. Give that state the format 'float32' or 'bfloat16' in `state_format`."
        )
    program = conversion(source, target)
    (stage,), (function,) = program.kernels, functions.in_torch(program)
    device, rows = new[0].device, max(1, _AT_ONCE // max(1, new[0].shape[1:].numel()))
    pieces = (torch.atleast_1d(as_bits(tensor)).split(rows) for tensor in (*old, *new))
    refs = [part.ref for part in (*source.parts("old"), *target.parts("new"))]
    for tensors in zip(*pieces, strict=True) if new[0].numel() else ():
        at = dict(zip(refs, tensors, strict=True))
        before, after = (
            QuantBlocks(tensors[0].shape, getattr(e, "order", ())) for e in (source, target)
        )
        args = [
            before.spread(at[p].to(device)) if p.space is Space.SCALES else at[p].to(device)
            for p in stage.reads.values()
        ]
        results = function(
            device, *args, *[after] * bool(stage.tiling and stage.tiling.has_quant_blocks)
        )
        for ref, result in zip(stage.writes, results, strict=True):
            at[ref].copy_(after.firsts(result) if ref.space is Space.SCALES else result)
