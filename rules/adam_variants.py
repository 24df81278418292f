"""Adam with one idea changed."""

from sympy import Expr, Max, Min, atan2, exp, log, sqrt

from .language import (
    Decay,
    Descent,
    Hyper,
    NonNegative,
    State,
    descend,
    first,
    mean,
    nonzero,
    norm,
    rule,
    where,
)
from .moments import adam_direction, moments
from .pieces import average


@rule
def adam_atan2(
    w: Expr,
    g: Expr,
    s: State,
    *,
    lr: NonNegative = 1e-3,
    betas: Decay = (0.9, 0.99),
    weight_decay: NonNegative = 0,
    a: Hyper = 1.27,
    b: Hyper = 1.0,
) -> Descent:
    """Adam with no epsilon (Everett et al., 2024). Matches adam_atan2_pytorch.AdamAtan2."""
    moments(g, s, betas)
    s.angle = atan2(
        s.exp_avg / (1 - betas[0] ** s.t), b * sqrt(s.exp_avg_sq / (1 - betas[1] ** s.t))
    )
    return descend(lr * a * s.angle, lr * weight_decay * w)


@rule
def adabelief(
    w: Expr,
    g: Expr,
    s: State,
    *,
    lr: NonNegative = 1e-3,
    betas: Decay = (0.9, 0.999),
    eps: NonNegative = 1e-16,
    weight_decay: NonNegative = 0,
) -> Descent:
    """Adam scaled by the gradient's surprise (Zhuang et al., 2020).

    Matches timm.optim.AdaBelief with `rectify=False`.
    """
    s.exp_avg = average(s.exp_avg, g, betas[0])
    s.exp_avg_var = average(s.exp_avg_var, (g - s.exp_avg) ** 2, betas[1]) + eps
    s.spread = sqrt(s.exp_avg_var / (1 - betas[1] ** s.t)) + eps
    return descend(lr / (1 - betas[0] ** s.t) * s.exp_avg / s.spread, lr * weight_decay * w)


@rule
def adopt(
    w: Expr,
    g: Expr,
    s: State,
    *,
    lr: NonNegative = 1e-3,
    betas: Decay = (0.9, 0.9999),
    eps: NonNegative = 1e-6,
    clip_exp: NonNegative = 0.25,
    weight_decay: NonNegative = 0,
) -> Descent:
    """Adam normalised by the earlier gradients alone (Taniguchi et al., 2024).

    Matches timm.optim.Adopt with `decoupled=True`. The first step only measures the gradient.
    """
    s.is_late = ~first(s.exp_avg_sq)
    s.limit = (s.t - 1) ** clip_exp
    s.normed = Min(Max(g / Max(sqrt(s.exp_avg_sq), eps), -s.limit), s.limit)
    s.exp_avg = average(s.exp_avg, where(s.is_late, s.normed, 0), betas[0])
    s.exp_avg_sq = average(s.exp_avg_sq, g**2, where(s.is_late, betas[1], 0))
    return descend(lr * s.exp_avg, where(s.is_late, lr * weight_decay, 0) * w)


@rule
def ademamix(
    w: Expr,
    g: Expr,
    s: State,
    *,
    lr: NonNegative = 1e-3,
    betas: Decay = (0.9, 0.999, 0.9999),
    alpha: NonNegative = 5.0,
    warmup_steps: NonNegative = 0,
    eps: NonNegative = 1e-8,
    weight_decay: NonNegative = 0,
) -> Descent:
    """Adam with a second, slow momentum (Pagliardini et al., 2024).

    Matches pytorch_optimizer.AdEMAMix with `weight_decouple=True`.
    """
    beta1, beta2, beta3 = betas
    if nonzero(warmup_steps):
        s.ramp = Min(s.t / warmup_steps, 1)
        alpha, beta3 = s.ramp * alpha, exp(1 / ((1 - s.ramp) / log(beta1) + s.ramp / log(beta3)))
    moments(g, s, betas)
    s.exp_avg_slow = average(s.exp_avg_slow, g, beta3)
    s.mix = s.exp_avg / (1 - beta1**s.t) + alpha * s.exp_avg_slow
    return descend(
        lr * s.mix / (sqrt(s.exp_avg_sq / (1 - beta2**s.t)) + eps), lr * weight_decay * w
    )


@rule
def adan(
    w: Expr,
    g: Expr,
    s: State,
    *,
    lr: NonNegative = 1e-3,
    betas: Decay = (0.98, 0.92, 0.99),
    eps: NonNegative = 1e-8,
    weight_decay: NonNegative = 0,
) -> Descent:
    """Adam with a Nesterov look ahead (Xie et al., 2022). Matches timm.optim.Adan."""
    beta1, beta2, beta3 = betas
    s.init(last_grad=g)
    s.change, s.last_grad = g - s.last_grad, g
    s.exp_avg = average(s.exp_avg, g, beta1)
    s.exp_avg_diff = average(s.exp_avg_diff, s.change, beta2)
    s.exp_avg_sq = average(s.exp_avg_sq, (g + beta2 * s.change) ** 2, beta3)
    s.ahead = s.exp_avg / (1 - beta1**s.t) + beta2 * s.exp_avg_diff / (1 - beta2**s.t)
    s.rate = lr / (1 + lr * weight_decay)
    s.spread = sqrt(s.exp_avg_sq / (1 - beta3**s.t)) + eps
    return descend(s.rate * s.ahead / s.spread, s.rate * weight_decay * w)


@rule
def stable_adamw(
    w: Expr,
    g: Expr,
    s: State,
    *,
    lr: NonNegative = 1e-3,
    betas: Decay = (0.9, 0.99),
    eps: NonNegative = 1e-8,
    weight_decay: NonNegative = 1e-2,
) -> Descent:
    """AdamW that slows down when its second moment is stale (Wortsman et al., 2023).

    Matches pytorch_optimizer.StableAdamW.
    """
    moments(g, s, [beta * (1 - beta ** (s.t - 1)) / (1 - beta**s.t) for beta in betas])
    s.rate = lr / Max(1, sqrt(mean(g**2 / Max(s.exp_avg_sq, eps**2))))
    return descend(s.rate * s.exp_avg / (sqrt(s.exp_avg_sq) + eps), s.rate * weight_decay * w)


@rule
def mars(
    w: Expr,
    g: Expr,
    s: State,
    *,
    lr: NonNegative = 3e-3,
    betas: Decay = (0.9, 0.99),
    eps: NonNegative = 1e-8,
    weight_decay: NonNegative = 0,
    gamma: NonNegative = 0.025,
) -> Descent:
    """AdamW on a variance-reduced gradient (Yuan et al., 2024). Matches timm.optim.Mars."""
    if w.ndim >= 2:
        s.init(last_grad=g)
        s.corrected = g + gamma * betas[0] / (1 - betas[0]) * (g - s.last_grad)
        s.last_grad = g
        g = s.corrected / Max(1, norm(s.corrected))
    return descend(lr * adam_direction(g, s, betas, eps), lr * weight_decay * w)
