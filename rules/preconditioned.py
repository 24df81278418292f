"""SOAP: Adam in the eigenbasis of Shampoo's preconditioner."""

from importlib import import_module
from typing import Any

from sympy import Eq, Expr, Mod, sqrt

from .language import (
    Decay,
    Descent,
    NonNegative,
    State,
    call,
    descend,
    matmul,
    option,
    reshape,
    rule,
    transpose,
    where,
)
from .orthogonal import matrix_shape
from .pieces import average


def _eigenbasis(moment: Any) -> Any:
    """torch is imported only when a step calls this, as the catalogue must load without it."""
    return import_module("torch").linalg.eigh(moment.nan_to_num().double()).eigenvectors.flip(-1)


def _power_step(moment: Any, basis: Any, second: Any) -> Any:
    """One step towards the eigenbasis. Adam's moment follows the vectors as they are sorted."""
    product = moment @ basis
    order = (basis * product).sum(-2, keepdim=True).argsort(descending=True)
    vectors = import_module("torch").linalg.qr(product.take_along_dim(order, -1)).Q
    return vectors, second.take_along_dim(order.mT, -2)


@rule
def soap(
    w: Expr,
    g: Expr,
    s: State,
    *,
    lr: NonNegative = 3e-3,
    betas: Decay = (0.95, 0.95),
    eps: NonNegative = 1e-8,
    weight_decay: NonNegative = 0.01,
    precondition_frequency: NonNegative = 10,
    max_precondition_dim: int = option(10000),
    three_axes: str | None = option(None),
) -> Descent:
    """Adam in the eigenbasis of the gradient's covariances (Vyas et al., 2024).

    Matches pytorch_optimizer.SOAP on vectors and matrices. The first step only finds the basis.
    """
    shape = matrix_shape(w, three_axes) if w.ndim > 1 else ()
    stack = shape[:-2]
    sides = {
        name: n
        for name, n in zip(("left", "right"), shape[-2:], strict=False)
        if n <= max_precondition_dim
    }

    def as_matrix(x: Expr) -> Expr:
        return reshape(x, shape) if sides else x

    def turned(x: Expr, side: str) -> Expr:
        return transpose(x) if side == "right" else x

    def rotate(x: Expr, back: bool = False) -> Expr:
        for side in sides:
            basis = getattr(s, f"{side}_basis")
            x = turned(matmul(basis if back else transpose(basis), turned(x, side)), side)
        return x

    for side, n in sides.items():
        facing = turned(as_matrix(g), side)
        setattr(s, side, average(getattr(s, side), matmul(facing, transpose(facing)), betas[1]))
        s.init(**{f"{side}_basis": call(_eigenbasis, getattr(s, side), shape=(*stack, n, n))})
    s.k = s.t - 1
    s.counts = where(s.k > 0, 1, 0)
    s.exp_avg = average(s.exp_avg, s.counts * g, betas[0])
    s.exp_avg_sq = average(s.exp_avg_sq, s.counts * rotate(as_matrix(g)) ** 2, betas[1])
    s.direction = rotate(rotate(as_matrix(s.exp_avg)) / (sqrt(s.exp_avg_sq) + eps), back=True)
    s.refreshes = (s.k > 0) & Eq(Mod(s.k, precondition_frequency), 0)
    for side, n in sides.items():
        old, second = getattr(s, f"{side}_basis"), turned(s.exp_avg_sq, side)
        shapes = [(*stack, n, n), (*stack, n, shape[-1 if side == "left" else -2])]
        basis, second = call(_power_step, getattr(s, side), old, second, shape=shapes)
        setattr(s, f"{side}_basis", where(s.refreshes, basis, old))
        s.exp_avg_sq = where(s.refreshes, turned(second, side), s.exp_avg_sq)
    s.rate = where(s.k > 0, lr * sqrt(1 - betas[1] ** s.k) / (1 - betas[0] ** s.k), 0)
    s.shrink = s.counts * lr * weight_decay
    direction = reshape(s.direction, w.shape) if sides else s.direction
    return descend(s.rate * (1 - s.shrink) * direction, s.shrink * w)
