"""Rules that divide by accumulated squared gradients."""

from sympy import Expr, cbrt, sqrt

from .language import Decay, Descent, NonNegative, State, descend, nonzero, rule, where
from .pieces import average, gradient_and_decay


@rule
def adagrad(
    w: Expr,
    g: Expr,
    s: State,
    *,
    lr: NonNegative = 1e-2,
    lr_decay: NonNegative = 0,
    weight_decay: NonNegative = 0,
    initial_accumulator_value: NonNegative = 0,
    eps: NonNegative = 1e-10,
    maximize: bool = False,
) -> Descent:
    """Steps scaled by all past gradients (Duchi et al., 2011). Matches torch.optim.Adagrad."""
    g, _ = gradient_and_decay(w, g, s, lr, weight_decay, maximize)
    s.init(sum=initial_accumulator_value)
    s.sum = s.sum + g**2
    return descend(lr / (1 + (s.t - 1) * lr_decay) * g / (sqrt(s.sum) + eps))


@rule
def adadelta(
    w: Expr,
    g: Expr,
    s: State,
    *,
    lr: NonNegative = 1.0,
    rho: NonNegative = 0.9,
    eps: NonNegative = 1e-6,
    weight_decay: NonNegative = 0,
    maximize: bool = False,
) -> Descent:
    """Steps sized by earlier steps (Zeiler, 2012). Matches torch.optim.Adadelta."""
    g, _ = gradient_and_decay(w, g, s, lr, weight_decay, maximize)
    s.square_avg = average(s.square_avg, g**2, rho)
    s.delta = sqrt(s.acc_delta + eps) / sqrt(s.square_avg + eps) * g
    s.acc_delta = average(s.acc_delta, s.delta**2, rho)
    return descend(lr * s.delta)


def recent_variance(g: Expr, s: State, decay: NonNegative, centered: bool) -> Expr:
    s.square_avg = average(s.square_avg, g**2, decay)
    if not centered:
        return s.square_avg
    s.grad_avg = average(s.grad_avg, g, decay)
    return s.square_avg - s.grad_avg**2


@rule
def rmsprop(
    w: Expr,
    g: Expr,
    s: State,
    *,
    lr: NonNegative = 1e-2,
    alpha: NonNegative = 0.99,
    eps: NonNegative = 1e-8,
    weight_decay: NonNegative = 0,
    momentum: NonNegative = 0,
    centered: bool = False,
    maximize: bool = False,
) -> Descent:
    """Steps scaled by recent gradients (Hinton, 2012). Matches torch.optim.RMSprop."""
    g, _ = gradient_and_decay(w, g, s, lr, weight_decay, maximize)
    direction = g / (sqrt(recent_variance(g, s, alpha, centered)) + eps)
    if nonzero(momentum):
        s.momentum_buffer = momentum * s.momentum_buffer + direction
        direction = s.momentum_buffer
    return descend(lr * direction)


@rule
def madgrad(
    w: Expr,
    g: Expr,
    s: State,
    *,
    lr: NonNegative = 1e-2,
    momentum: Decay = 0.9,
    weight_decay: NonNegative = 0,
    eps: NonNegative = 1e-6,
) -> Descent:
    """Dual averaging with a cube root (Defazio and Jelassi, 2021). Matches timm.optim.MADGRAD.

    At `lr=0` it adds nothing to its sums, where timm's goes on learning at a rate of `eps`.
    """
    g, _ = gradient_and_decay(w, g, s, lr, weight_decay, maximize=False)
    s.init(x0=w)
    s.weight = where(lr > 0, lr + eps, 0) * sqrt(s.t)
    s.grad_sum_sq = s.grad_sum_sq + s.weight * g**2
    s.s = s.s + s.weight * g
    s.travelled = w - s.x0
    return descend((1 - momentum) * (s.travelled + s.s / (cbrt(s.grad_sum_sq) + eps)))
