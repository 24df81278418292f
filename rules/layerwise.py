"""Rules that scale each tensor's step to the size of its weights."""

from sympy import Expr, sqrt

from .descent import with_momentum
from .language import Decay, Descent, Hyper, NonNegative, State, descend, norm, rule, where
from .moments import adam_direction
from .pieces import average


@rule
def lamb(
    w: Expr,
    g: Expr,
    s: State,
    *,
    lr: NonNegative = 1e-3,
    betas: Decay = (0.9, 0.999),
    eps: NonNegative = 1e-6,
    weight_decay: NonNegative = 0.01,
    maximize: bool = False,
) -> Descent:
    """Adam, rescaled per tensor to the size of the weights (You et al., 2020).

    Matches timm.optim.Lamb with `always_adapt=True` and `max_grad_norm=None`.
    """
    s.direction = adam_direction(-g if maximize else g, s, betas, eps)
    s.w_norm, s.step_norm = norm(w), norm(s.direction + weight_decay * w)
    s.trust = where((s.w_norm > 0) & (s.step_norm > 0), s.w_norm / s.step_norm, 1)
    return descend(lr * s.trust * s.direction, lr * s.trust * weight_decay * w)


@rule
def lars(
    w: Expr,
    g: Expr,
    s: State,
    *,
    lr: NonNegative = 1.0,
    momentum: NonNegative = 0.9,
    dampening: Hyper = 0,
    weight_decay: NonNegative = 0,
    trust_coefficient: NonNegative = 1e-3,
    eps: NonNegative = 1e-8,
    nesterov: bool = False,
    maximize: bool = False,
) -> Descent:
    """Momentum, rescaled per tensor to the size of the weights (You et al., 2017).

    Matches timm.optim.Lars with `always_adapt=True`.
    """
    s.w_norm, s.g_norm = norm(w), norm(g)
    ratio = trust_coefficient * s.w_norm / (s.g_norm + weight_decay * s.w_norm + eps)
    s.trust = where((s.w_norm > 0) & (s.g_norm > 0), ratio, 1)
    s.grad = s.trust * ((-g if maximize else g) + weight_decay * w)
    return descend(lr * with_momentum(s.grad, s, momentum, dampening, nesterov))


@rule
def novograd(
    w: Expr,
    g: Expr,
    s: State,
    *,
    lr: NonNegative = 1e-3,
    betas: Decay = (0.95, 0.98),
    eps: NonNegative = 1e-8,
    weight_decay: NonNegative = 0,
) -> Descent:
    """One second moment for each tensor (Ginsburg et al., 2019). Matches timm.optim.NvNovoGrad."""
    s.exp_avg_sq = average(s.exp_avg_sq, norm(g) ** 2, where(s.exp_avg_sq > 0, betas[1], 0))
    s.exp_avg = betas[0] * s.exp_avg + g / (sqrt(s.exp_avg_sq) + eps) + weight_decay * w
    return descend(lr * s.exp_avg)
