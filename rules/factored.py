"""Rules that keep statistics for rows and columns."""

from functools import reduce

from sympy import Abs, Expr, Max, Min, sqrt

from .language import (
    Decay,
    Descent,
    Hyper,
    NonNegative,
    State,
    amax,
    descend,
    machine_epsilon,
    mean,
    nonzero,
    norm,
    numel,
    rms,
    rule,
    total,
    where,
)
from .moments import adam_direction
from .pieces import average


@rule
def adafactor(
    w: Expr,
    g: Expr,
    s: State,
    *,
    lr: NonNegative = 1e-2,
    beta2_decay: Hyper = -0.8,
    eps: NonNegative = (None, 1e-3),
    d: NonNegative = 1.0,
    weight_decay: NonNegative = 0,
    maximize: bool = False,
) -> Descent:
    """A second moment of rank one (Shazeer and Stern, 2018). Matches torch.optim.Adafactor."""
    tiny = machine_epsilon() if eps[0] is None else eps[0]
    s.beta = 1 - s.t**beta2_decay
    if w.ndim > 1:
        s.row_var = average(s.row_var, mean(g**2, over=-1), s.beta)
        s.col_var = average(s.col_var, mean(g**2, over=-2), s.beta)
        s.row_share = s.row_var / Max(mean(s.row_var, over=-2), tiny)
        s.variance = s.row_share * s.col_var
    else:
        s.variance = average(s.variance, g**2, s.beta)
    s.direction = (-g if maximize else g) / sqrt(Max(s.variance, tiny**2))
    s.rate = Max(eps[1], rms(w)) * Min(lr, 1 / sqrt(s.t)) / Max(1, rms(s.direction) / d)
    return descend(s.rate * s.direction, lr * weight_decay * w if nonzero(weight_decay) else 0)


@rule
def sm3(
    w: Expr,
    g: Expr,
    s: State,
    *,
    lr: NonNegative = 0.1,
    momentum: Decay = 0,
    eps: NonNegative = 1e-30,
) -> Descent:
    """Adagrad with one sum for each slice (Anil et al., 2019). Matches pytorch_optimizer.SM3."""
    names = [f"accumulator_{axis}" for axis in range(max(1, w.ndim))]
    s.bound = reduce(Min, (getattr(s, name) for name in names)) + g**2
    for axis, name in enumerate(names):
        setattr(s, name, amax(s.bound, over=[other for other in range(w.ndim) if other != axis]))
    s.direction = g / sqrt(s.bound + eps)
    if nonzero(momentum):
        s.momentum_buffer = average(s.momentum_buffer, s.direction, momentum)
        s.direction = s.momentum_buffer
    return descend(lr * s.direction)


@rule
def adamp(
    w: Expr,
    g: Expr,
    s: State,
    *,
    lr: NonNegative = 1e-3,
    betas: Decay = (0.9, 0.999),
    eps: NonNegative = 1e-8,
    weight_decay: NonNegative = 0,
    delta: NonNegative = 0.1,
    wd_ratio: NonNegative = 0.1,
) -> Descent:
    """Adam kept from growing the weights (Heo et al., 2021). Matches timm.optim.AdamP."""
    s.direction = adam_direction(g, s, betas, eps)
    if w.ndim < 2:
        return descend(lr * s.direction, lr * weight_decay * w)
    radial, share = 0, 1
    for over in ("tensor", range(1, w.ndim)):  # The second, by channel, has the last word.
        s.length = norm(w, over)
        s.cosine = Abs(total(g * w, over)) / Max(norm(g, over), eps) / Max(s.length, eps)
        s.is_idle = amax(s.cosine) < delta / sqrt(numel(w) / numel(s.cosine))
        s.along = total(w * s.direction, over) / (s.length + eps) ** 2
        radial, share = where(s.is_idle, s.along, radial), where(s.is_idle, wd_ratio, share)
    return descend(lr * (s.direction - radial * w), lr * weight_decay * share * w)
