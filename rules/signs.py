"""Rules that step by a sign."""

from sympy import Expr, Max, Min, Piecewise, sign

from .language import Decay, Descent, NonNegative, State, descend, nonzero, rule, where
from .pieces import average


@rule
def rprop(
    w: Expr,
    g: Expr,
    s: State,
    *,
    lr: NonNegative = 1e-2,
    etas: NonNegative = (0.5, 1.2),
    step_sizes: NonNegative = (1e-6, 50),
    maximize: bool = False,
) -> Descent:
    """Steps grow while a sign holds (Riedmiller and Braun, 1993). Matches torch.optim.Rprop."""
    (shrink, grow), (smallest, largest) = etas, step_sizes
    g = -g if maximize else g
    s.init(step_size=lr)
    s.agreement = g * s.prev
    s.factor = Piecewise((grow, s.agreement > 0), (shrink, s.agreement < 0), (1, True))
    s.step_size = Min(Max(s.step_size * s.factor, smallest), largest)
    s.prev = where(s.agreement < 0, 0, g)
    return descend(sign(s.prev) * s.step_size)


@rule
def lion(
    w: Expr,
    g: Expr,
    s: State,
    *,
    lr: NonNegative = 1e-4,
    betas: Decay = (0.9, 0.99),
    weight_decay: NonNegative = 0,
    maximize: bool = False,
) -> Descent:
    """The sign of interpolated momentum (Chen et al., 2023). Matches timm.optim.Lion."""
    g = -g if maximize else g
    s.direction = sign(average(s.exp_avg, g, betas[0]))
    s.exp_avg = average(s.exp_avg, g, betas[1])
    return descend(lr * s.direction, lr * weight_decay * w)


@rule
def sign_sgd(
    w: Expr,
    g: Expr,
    s: State,
    *,
    lr: NonNegative = 1e-3,
    momentum: Decay = 0,
    weight_decay: NonNegative = 0,
) -> Descent:
    """The sign of the gradient or its momentum (Bernstein et al., 2018).

    Matches pytorch_optimizer.SignSGD.
    """
    if nonzero(momentum):
        s.momentum_buffer = average(s.momentum_buffer, g, momentum)
        g = s.momentum_buffer
    return descend(lr * sign(g), lr * weight_decay * w if nonzero(weight_decay) else 0)
