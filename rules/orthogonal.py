"""Muon: momentum, made orthogonal by matrix products."""

from math import prod
from typing import Any

from sympy import Expr, Max, sqrt

from .language import (
    Decay,
    Descent,
    Hyper,
    NonNegative,
    RuleError,
    State,
    descend,
    matmul,
    mean,
    norm,
    option,
    reshape,
    rms,
    rule,
    transpose,
)
from .pieces import average

_QUINTIC = (3.4445, -4.775, 2.0315)
_RATE_FACTORS = {
    "original": lambda rows, columns: max(1, rows / columns) ** 0.5,
    "match_rms_adamw": lambda rows, columns: 0.2 * max(rows, columns) ** 0.5,
    "spectral_unclamped": lambda rows, columns: (rows / columns) ** 0.5,
}


def matrix_shape(w: Expr, three_axes: str | None) -> tuple[int, ...]:
    """The weight's shape as a matrix, or as a stack of them. A filter has a row for each output."""
    if three_axes not in (None, "stack", "filter"):
        raise RuleError(f'`three_axes` is "stack" or "filter", got {three_axes!r}.')
    if w.ndim < 2:
        raise RuleError("it steps matrices. Put the other parameters in a group with another rule.")
    if w.ndim == 3 and three_axes is None:
        raise RuleError(
            'three axes can mean two things. Set `three_axes="stack"` for a stack of matrices, '
            'such as experts, or `three_axes="filter"` for the filter of a 1-D convolution.'
        )
    return w.shape if w.ndim == 3 and three_axes == "stack" else (w.shape[0], prod(w.shape[1:]))


def _each_matrix(shape: tuple[int, ...]) -> Any:
    """What is reduced over for one matrix."""
    return (-2, -1) if len(shape) > 2 else "tensor"


def _orthogonal_momentum(
    w: Expr,
    g: Expr,
    s: State,
    shape: tuple[int, ...],
    momentum: Hyper,
    nesterov: bool,
    eps: Hyper,
    coefficients: tuple[float, float, float],
    steps: int,
    precision: str | None,
) -> Expr:
    """Newton and Schulz's iteration pushes every singular value towards 1."""
    (rows, columns), (a, b, c) = shape[-2:], coefficients
    s.momentum_buffer = average(s.momentum_buffer, g, momentum)
    s.ahead = average(s.momentum_buffer, g, momentum) if nesterov else s.momentum_buffer
    s.x = reshape(s.ahead / Max(norm(s.ahead, _each_matrix(shape)), eps), shape)
    for _ in range(steps):
        # Whichever of the two Gram matrices is smaller gives the same result.
        factors = (transpose(s.x), s.x) if rows > columns else (s.x, transpose(s.x))
        s.gram = matmul(*factors, precision)
        s.polynomial = b * s.gram + c * matmul(s.gram, s.gram, precision)
        factors = (s.x, s.polynomial) if rows > columns else (s.polynomial, s.x)
        s.x = a * s.x + matmul(*factors, precision)
    s.orthogonal = reshape(s.x, w.shape)
    return s.orthogonal


@rule
def muon(
    w: Expr,
    g: Expr,
    s: State,
    *,
    lr: NonNegative = 1e-3,
    weight_decay: NonNegative = 0.1,
    momentum: NonNegative = 0.95,
    nesterov: bool = True,
    ns_coefficients: Hyper = option(_QUINTIC),
    eps: NonNegative = 1e-7,
    ns_steps: int = option(5),
    adjust_lr_fn: str | None = None,
    precision: str | None = "bfloat16",
    three_axes: str | None = option(None),
) -> Descent:
    """Orthogonal momentum, for matrices (Jordan et al., 2024). Matches torch.optim.Muon."""
    shape = matrix_shape(w, three_axes)
    u = _orthogonal_momentum(
        w, g, s, shape, momentum, nesterov, eps, ns_coefficients, ns_steps, precision
    )
    if (adjust_lr_fn or "original") not in _RATE_FACTORS:
        raise RuleError(f"`adjust_lr_fn` is one of {list(_RATE_FACTORS)}, got {adjust_lr_fn!r}.")
    factor = _RATE_FACTORS[adjust_lr_fn or "original"](*(max(1, n) for n in shape[-2:]))
    return descend(lr * factor * u, lr * weight_decay * w)


@rule
def normuon(
    w: Expr,
    g: Expr,
    s: State,
    *,
    lr: NonNegative = 1e-3,
    weight_decay: NonNegative = 0,
    betas: Decay = (0.95, 0.95),
    nesterov: bool = True,
    eps: NonNegative = 1e-10,
    ns_steps: int = option(5),
    precision: str | None = "bfloat16",
    three_axes: str | None = option(None),
) -> Descent:
    """Muon with each row's step normalised (Li et al., 2025).

    Matches pytorch_optimizer.NorMuon with its update scaled to Adam's RMS.
    """
    shape = matrix_shape(w, three_axes)
    u = _orthogonal_momentum(
        w, g, s, shape, betas[0], nesterov, 1e-7, _QUINTIC, ns_steps, precision
    )
    s.row_square = mean(u**2, over=range(len(shape) - 1, w.ndim))
    s.second_momentum_buffer = average(s.second_momentum_buffer, s.row_square, betas[1])
    s.row_scale = 1 / (sqrt(s.second_momentum_buffer) + eps)
    s.overall = rms(s.row_scale * sqrt(s.row_square), _each_matrix(shape))
    floor = eps / sqrt(max(1, prod(shape[-2:])))  # `eps` is added to the norm, not to the RMS.
    return descend(0.2 * lr / (s.overall + floor) * s.row_scale * u, lr * weight_decay * w)
