"""Rules that need no schedule, or no learning rate."""

from typing import Annotated, TypeAlias

from sympy import Abs, Expr, Max, Min, sqrt

from .language import (
    Decay,
    Descent,
    Hyper,
    NonNegative,
    Range,
    State,
    descend,
    nonzero,
    rule,
    total,
    where,
)
from .pieces import average

_Blend: TypeAlias = Annotated[Hyper, Range(1e-6, 1)]


def _schedule_free(
    w: Expr, u: Expr, s: State, lr: Hyper, beta: Hyper, weight_decay: Hyper, warmup_steps: Hyper
) -> Descent:
    """`w` lies between the fast iterate `z` and the average, which is the view for evaluation."""
    s.rate = lr * Min(1, s.t / warmup_steps) if nonzero(warmup_steps) else lr
    s.lr_max = Max(s.lr_max, s.rate)
    s.weight_sum = s.weight_sum + s.lr_max**2
    s.share = where(s.weight_sum > 0, s.lr_max**2 / s.weight_sum, 0)
    s.init(z=w)
    s.pull, s.gain = s.share * (w - s.z), s.rate * (1 - beta * (1 - s.share))
    s.z = s.z - s.rate * (u + weight_decay * w)
    s.view(eval=w + (1 - 1 / beta) * (s.z - w))
    return descend(s.pull + s.gain * u, s.gain * weight_decay * w)


@rule
def schedule_free_sgd(
    w: Expr,
    g: Expr,
    s: State,
    *,
    lr: NonNegative = 1.0,
    momentum: _Blend = 0.9,
    weight_decay: NonNegative = 0,
    warmup_steps: NonNegative = 0,
) -> Descent:
    """SGD that averages in place of a schedule (Defazio et al., 2024).

    Matches schedulefree.SGDScheduleFree. Evaluate between `optimizer.eval()` and `.train()`.
    """
    return _schedule_free(w, g, s, lr, momentum, weight_decay, warmup_steps)


@rule
def schedule_free_adamw(
    w: Expr,
    g: Expr,
    s: State,
    *,
    lr: NonNegative = 2.5e-3,
    betas: _Blend = (0.9, 0.999),
    eps: NonNegative = 1e-8,
    weight_decay: NonNegative = 0,
    warmup_steps: NonNegative = 0,
) -> Descent:
    """AdamW that averages in place of a schedule (Defazio et al., 2024).

    Matches schedulefree.AdamWScheduleFree. Evaluate between `optimizer.eval()` and `.train()`.
    """
    s.exp_avg_sq = average(s.exp_avg_sq, g**2, betas[1])
    s.direction = g / (sqrt(s.exp_avg_sq / (1 - betas[1] ** s.t)) + eps)
    return _schedule_free(w, s.direction, s, lr, betas[0], weight_decay, warmup_steps)


@rule
def prodigy(
    w: Expr,
    g: Expr,
    s: State,
    *,
    lr: NonNegative = 1.0,
    betas: Decay = (0.9, 0.999),
    eps: NonNegative = 1e-8,
    weight_decay: NonNegative = 0,
    d0: NonNegative = 1e-6,
    d_coef: NonNegative = 1.0,
) -> Descent:
    """Adam that finds its own rate (Mishchenko and Defazio, 2023). Matches prodigyopt.Prodigy.

    Its second moment holds `(d * g)**2`, which underflows for gradients near 1e-15 while `d` is
    small. `eps` is then far larger than its root, so the step does not suffer.
    """
    s.init(d=d0, p0=w)
    d, beta3 = s.d, sqrt(betas[1])
    s.gain = d / d0 * d * lr
    s.learns = lr > 0  # At a rate of 0, as when a warm-up starts, the averages stand still too.
    s.exp_avg = where(s.learns, average(s.exp_avg, d * g, betas[0]), s.exp_avg)
    s.exp_avg_sq = where(s.learns, average(s.exp_avg_sq, (d * g) ** 2, betas[1]), s.exp_avg_sq)
    s.s = where(s.learns, beta3 * s.s + s.gain * g, s.s)
    s.progress = total(s.gain * total(g * (s.p0 - w)), over="model")
    s.d_denom = total(where(s.learns, total(Abs(s.s)), 0), over="model")
    s.d_numerator = where(s.d_denom > 0, beta3 * s.d_numerator + s.progress, s.d_numerator)
    s.d = where(s.d_denom > 0, Max(d, d_coef * s.d_numerator / s.d_denom), d)
    s.rate = where(s.d_denom > 0, d * lr, 0)
    return descend(s.rate * s.exp_avg / (sqrt(s.exp_avg_sq) + s.d * eps), s.rate * weight_decay * w)
