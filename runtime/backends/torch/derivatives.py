"""Operations whose derivatives are zero wherever torch's would be NaN or infinite.

Masking a result is not enough, as autograd multiplies the mask's zero by the infinite slope. So an
operation is done twice: for its value, and for its derivatives on operands made harmless. That uses
nothing but torch's own operations, and so holds at any order, in forward mode and under `vmap`.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from . import library, linalg, matrix_library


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
    """The identity. It mends the gradients of a user's function or a decomposition afterwards."""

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


def guarded(function: Callable[..., Any], *args: Tensor, **fixed: Any) -> Any:
    return function(
        *(_FiniteGradient.apply(x) if x.is_floating_point() else x for x in args), **fixed
    )


call = partial(guarded, matrix_library.call)


class _MatrixPower(torch.autograd.Function):
    """By Daleckii and Krein's formula. Through `eigh`, equal eigenvalues would give NaN."""

    generate_vmap_rule = True

    @staticmethod
    def forward(x: Tensor, power: Tensor) -> Tensor:
        return linalg.matrix_power(x, power)

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Tensor) -> None:
        ctx.save_for_backward(*inputs)
        ctx.save_for_forward(*inputs)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, Tensor]:
        (x, power), (vectors, slopes, logs) = ctx.saved_tensors, _slopes(*ctx.saved_tensors)
        turned = vectors.mT @ (gradient + gradient.mT).to(vectors) @ vectors / 2
        found = (
            vectors @ (slopes * turned) @ vectors.mT,
            (logs * turned.diagonal(0, -2, -1)).sum(-1),
        )
        return found[0].to(x).nan_to_num(0.0, 0.0, 0.0), found[1].nansum().to(power)

    @staticmethod
    def jvp(ctx: Any, tangent: Tensor, power_tangent: Tensor) -> Tensor:
        vectors, slopes, logs = _slopes(*ctx.saved_tensors)
        turned = slopes * (vectors.mT @ (tangent + tangent.mT).to(vectors) @ vectors / 2)
        turned = turned + torch.diag_embed(logs * power_tangent.to(logs))
        return (vectors @ turned @ vectors.mT).to(tangent).nan_to_num(0.0, 0.0, 0.0)


def _slopes(x: Tensor, power: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The eigenvectors, the slope between each two eigenvalues, and that by the exponent."""
    values, bases, vectors = linalg.spectrum(x, power)
    raised, safe = linalg.raised(bases, power), torch.where(bases == 0, 1, bases)
    own = torch.where(bases == values, power.to(bases) * raised / safe, 0)
    gaps = values[..., None] - values[..., None, :]
    is_close = gaps.abs() <= 1e-7 * values[..., None].abs()
    between = (raised[..., None] - raised[..., None, :]) / torch.where(is_close, 1, gaps)
    return vectors, torch.where(is_close, own[..., None], between), raised * safe.abs().log()


def matrix_power(x: Tensor, power: Tensor) -> Tensor:
    """For a stack of one parameter."""
    return _MatrixPower.apply(x, power.reshape(()))
