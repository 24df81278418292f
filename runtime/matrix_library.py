"""All that a generated matrix stage calls. Each tensor has one parameter's values at each index."""

from collections.abc import Sequence
from functools import cache
from typing import Any

import torch
from torch import Tensor

_NATIVE = {torch.bfloat16: ("amx_bf16", "avx512_bf16", "bf16"), torch.float16: ("amx_fp16",)}


class CallError(Exception):
    """A user's function failed on one row of a batch."""

    def __init__(self, problem: str, callee: Any, row: int) -> None:
        super().__init__(f"`{callee.name}` {problem}")
        self.callee, self.row = callee, row


def product(
    a: Tensor, b: Tensor, addend: Tensor | None = None, alpha: float = 1.0, beta: float = 1.0
) -> Tensor:
    dtype = a.dtype
    if a.is_cpu and _is_emulated(dtype):  # The same roundings, many times sooner.
        wide = (None if x is None else x.float() for x in (a, b, addend))
        return product(*wide, alpha=alpha, beta=beta).to(dtype)  # type: ignore[arg-type, misc]
    return a @ b if addend is None else torch.baddbmm(addend, a, b, alpha=alpha, beta=beta)


@cache
def _is_emulated(dtype: torch.dtype) -> bool:
    return dtype in _NATIVE and not any(map(torch.cpu.get_capabilities().get, _NATIVE[dtype]))


def transpose(x: Tensor) -> Tensor:
    return x.mT


def reshape(x: Tensor, to: Sequence[int]) -> Tensor:
    return x.reshape(len(x), *to)


def expand(x: Tensor, to: Sequence[int]) -> Tensor:
    return x.expand(len(x), *to)


def fold_sum(x: Tensor, axes: Sequence[int]) -> Tensor:
    return x.sum([axis + 1 for axis in axes], keepdim=True)


def fold_max(x: Tensor, axes: Sequence[int]) -> Tensor:
    return x.amax([axis + 1 for axis in axes], keepdim=True)


def call(*operands: Tensor, callee: Any) -> list[Tensor]:
    """The function gets copies, so that one that works in place spoils nothing."""
    rows = []
    for row, args in enumerate(zip(*operands, strict=True)):
        try:
            results = callee.function(*(arg.clone() for arg in args))
        except Exception as error:
            raise CallError(f"fails: {error}", callee, row) from error
        rows.append([results] if isinstance(results, Tensor) else list(results))
        shapes = [list(result.shape) for result in rows[-1]]
        if shapes != (declared := list(map(list, callee.shapes))):
            raise CallError(f"returns the shapes {shapes}, not {declared}.", callee, row)
    return [torch.stack(column).to(operands[0]) for column in zip(*rows, strict=True)]


def pick(results: list[Tensor], result: int) -> Tensor:
    return results[result]
