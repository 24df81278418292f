"""All that a generated matrix stage calls. Each tensor has one parameter's values at each index."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from typing import Any

import torch
from torch import Tensor

from . import library
from . import linalg as linalg

_STRIP = 256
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
    if a.ndim == 3 and len(a) == 1:  # On a CPU, the batched form copies a transposed factor.
        a, b = a[0], b[0]
        if addend is None and a.is_cpu and len(a) >= 2 * _STRIP and b.is_set_to(a.T):
            return _gram(a)[None]
        return library.matmul(a, b, None if addend is None else addend[0], alpha, beta)[None]
    return library.matmul(a, b, addend, alpha, beta)


def _gram(a: Tensor) -> Tensor:
    """`a @ a.T` is symmetric, so what lies below the diagonal strips is copied."""
    result = a.new_empty(len(a), len(a))
    for at in range(0, len(a), _STRIP):
        strip = result[at : at + _STRIP, at:] = a[at : at + _STRIP] @ a[at:].T
        result[at + _STRIP :, at : at + _STRIP] = strip[:, _STRIP:].T
    return result


@cache
def _is_emulated(dtype: torch.dtype) -> bool:
    return dtype in _NATIVE and not any(map(torch.cpu.get_capabilities().get, _NATIVE[dtype]))


def branch(condition: bool | Tensor, if_true: Tensor, if_false: Tensor) -> Tensor:
    """The condition is a tensor only under `vmap`, and then both arms have been computed."""
    if isinstance(condition, Tensor):
        return torch.where(condition, if_true, if_false)
    return if_true if condition else if_false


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


def call(*operands: Tensor, callee: Any, floats: str) -> list[Tensor]:
    """The function gets copies, so that one that works in place spoils nothing."""
    rows, dtype, device = [], getattr(torch, floats), operands[0].device
    for row, args in enumerate(zip(*operands, strict=True)):
        try:
            results = callee.function(*(arg.clone() for arg in args))
        except Exception as error:
            raise CallError(f"fails: {error}", callee, row) from error
        with _misfit(callee, row):
            rows.append(library.as_results(results, callee.shapes, dtype, device))
    return [torch.stack(column) for column in zip(*rows, strict=True)]


def pick(results: list[Tensor], result: int) -> Tensor:
    return results[result]


def as_numbers(x: Tensor, callee: Any, floats: str) -> Tensor:
    if x.is_floating_point():
        return x
    rows = []
    for row, values in enumerate(x):
        with _misfit(callee, row):
            rows.append(library.as_numbers(values, getattr(torch, floats)))
    return torch.stack(rows)


@contextmanager
def _misfit(callee: Any, row: int) -> Iterator[None]:
    try:
        yield
    except ValueError as error:
        raise CallError(f"does not fit. {error}", callee, row) from None
