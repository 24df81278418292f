"""Rules that divide by accumulated squared gradients."""

from sympy import Expr, sqrt

from .language import Descent, NonNegative, State, descend, nonzero, rule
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
    s.square_avg = average(s.square_avg, g**2, alpha)
    variance = s.square_avg
    if centered:
        s.grad_avg = average(s.grad_avg, g, alpha)
        variance -= s.grad_avg**2
    direction = g / (sqrt(variance) + eps)
    if nonzero(momentum):
        s.momentum_buffer = momentum * s.momentum_buffer + direction
        direction = s.momentum_buffer
    return descend(lr * direction)
