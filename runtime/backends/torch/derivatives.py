"""Operations whose derivatives are zero wherever torch's would be NaN or infinite.

Masking a result is not enough, as autograd multiplies the mask's zero by the infinite slope. So an
operation is done twice: for its value, and for its derivatives on operands made harmless. That uses
nothing but torch's own operations, and so holds at any order, in forward mode and under `vmap`.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from . import library, matrix_library


def _finite(x: Tensor) -> Tensor:
    """In half the operations of `isfinite`."""
    return x.abs() < torch.inf


def _away_from_origin(y: Tensor, a: Tensor, b: Tensor) -> Tensor:
    square = a * a + b * b
    return _finite(square) & _finite(square.reciprocal())


_HAS_SLOPE: dict[Any, Callable[..., Tensor]] = {
    torch.sqrt: lambda y, x: x > 0,
    torch.div: lambda y, a, b: _finite(y / b) & _finite(b.reciprocal()),
    torch.pow: lambda y, x, power: _finite(x ** (power - 1)) & _finite(x),
    torch.atan2: _away_from_origin,
    torch.hypot: lambda y, a, b: y > 0,
    torch.asin: lambda y, x: x.abs() < 1,
    torch.acos: lambda y, x: x.abs() < 1,
    torch.acosh: lambda y, x: x > 1,
}
"""Given a finite result and the operands, whether the derivatives are finite too."""


def apply(function: Callable[..., Tensor], *args: Tensor) -> Tensor:
    """An elementwise function."""
    values = [x.detach() for x in args]
    result = function(*values)
    is_regular = _finite(result)
    if function in _HAS_SLOPE:
        is_regular = is_regular & _HAS_SLOPE[function](result, *values)
    harmless = 2.0 if function is torch.acosh else 0.5
    operands = (torch.where(is_regular, x, harmless) for x in args)
    return torch.where(is_regular, function(*operands), result)


def amax(x: Tensor, axes: library.Axes = None) -> Tensor:
    result = library.amax(x.detach(), axes)
    is_regular = _finite(result)
    return torch.where(is_regular, library.amax(torch.where(is_regular, x, 0), axes), result)


def fold_max(x: Tensor, axes: Sequence[int]) -> Tensor:
    return amax(x, tuple(axis + 1 for axis in axes))


def product(*args: Any, **weights: Any) -> Tensor:
    result = library.matmul(*(x.detach() for x in args), **weights)
    is_regular = _finite(result).all()
    operands: Any = (torch.where(is_regular, x, 0) for x in args)
    return torch.where(is_regular, library.matmul(*operands, **weights), result)


class _FiniteGradient(torch.autograd.Function):
    """The identity. A user's function is opaque, so its gradients are mended afterwards."""

    generate_vmap_rule = True

    @staticmethod
    def forward(x: Tensor) -> Tensor:
        return x.clone()

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Tensor) -> None:
        """It needs nothing, but `torch.func` needs it to say so."""

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Tensor:
        return gradient.nan_to_num(0.0, 0.0, 0.0)

    @staticmethod
    def jvp(ctx: Any, tangent: Tensor) -> Tensor:
        return tangent.clone()


def call(*args: Tensor, **fixed: Any) -> list[Tensor]:
    operands = (_FiniteGradient.apply(x) if x.is_floating_point() else x for x in args)
    return matrix_library.call(*operands, **fixed)
