"""SOAP: Adam in the eigenbasis of Shampoo's preconditioner."""

from sympy import Eq, Expr, Mod, sqrt

from .language import (
    Decay,
    Descent,
    NonNegative,
    State,
    descend,
    diag,
    eigh,
    gather,
    option,
    qr,
    reshape,
    rule,
    topk,
    where,
)
from .orthogonal import matrix_shape
from .pieces import average


def _by_eigenvalue(moment: Expr, basis: Expr, n: int) -> Expr:
    """The order of a basis's vectors, by the eigenvalues that they nearly have, as a row."""
    return topk(diag(basis.T @ (moment @ basis)), n)[1][..., None, :]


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
    has_left, has_right = (bool(shape) and shape[a] <= max_precondition_dim for a in (-2, -1))

    def shaped(x: Expr, to: tuple[int, ...] = shape) -> Expr:
        return reshape(x, to) if has_left or has_right else x

    def rotated(x: Expr) -> Expr:
        x = s.left_basis.T @ x if has_left else x
        return x @ s.right_basis if has_right else x

    def rotated_back(x: Expr) -> Expr:
        x = s.left_basis @ x if has_left else x
        return x @ s.right_basis.T if has_right else x

    matrix = shaped(g)
    if has_left:
        s.left = average(s.left, matrix @ matrix.T, betas[1])
        s.init(left_basis=eigh(s.left)[1][..., ::-1])
    if has_right:
        s.right = average(s.right, matrix.T @ matrix, betas[1])
        s.init(right_basis=eigh(s.right)[1][..., ::-1])
    s.k = s.t - 1
    s.counts = where(s.k > 0, 1, 0)
    s.exp_avg = average(s.exp_avg, s.counts * g, betas[0])
    s.exp_avg_sq = average(s.exp_avg_sq, s.counts * rotated(matrix) ** 2, betas[1])
    s.direction = rotated_back(rotated(shaped(s.exp_avg)) / (sqrt(s.exp_avg_sq) + eps))
    s.refreshes = (s.k > 0) & Eq(Mod(s.k, precondition_frequency), 0)
    if has_left:  # One step of power iteration. The second moment follows the vectors' order.
        s.rows = _by_eigenvalue(s.left, s.left_basis, shape[-2])
        basis, _ = qr(gather(s.left @ s.left_basis, s.rows))
        s.left_basis = where(s.refreshes, basis, s.left_basis)
        s.exp_avg_sq = where(s.refreshes, gather(s.exp_avg_sq, s.rows.T, -2), s.exp_avg_sq)
    if has_right:
        s.columns = _by_eigenvalue(s.right, s.right_basis, shape[-1])
        basis, _ = qr(gather(s.right @ s.right_basis, s.columns))
        s.right_basis = where(s.refreshes, basis, s.right_basis)
        s.exp_avg_sq = where(s.refreshes, gather(s.exp_avg_sq, s.columns), s.exp_avg_sq)
    s.rate = where(s.k > 0, lr * sqrt(1 - betas[1] ** s.k) / (1 - betas[0] ** s.k), 0)
    s.shrink = s.counts * lr * weight_decay
    return descend(s.rate * (1 - s.shrink) * shaped(s.direction, w.shape), s.shrink * w)
