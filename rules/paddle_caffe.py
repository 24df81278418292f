"""The rules of Paddle's `fluid.optimizer` and of Caffe's solver that torch has in another form."""

from sympy import Abs, Expr, Max, sqrt

from .accumulators import recent_variance
from .language import Decay, Descent, Hyper, NonNegative, State, descend, nonzero, norm, rule, where
from .moments import moments
from .pieces import average


@rule
def scaled_momentum(
    w: Expr,
    g: Expr,
    s: State,
    *,
    lr: NonNegative = 1e-2,
    momentum: Hyper = 0.9,
    nesterov: bool = False,
) -> Descent:
    """Momentum with the rate inside (Polyak, 1964). Matches Caffe's SGD and Nesterov."""
    if not nonzero(momentum):
        return descend(lr * g)
    s.velocity = momentum * s.velocity + lr * g
    return descend(momentum * s.velocity + lr * g if nesterov else s.velocity)


@rule
def lars_momentum(
    w: Expr,
    g: Expr,
    s: State,
    *,
    lr: NonNegative = 1.0,
    momentum: NonNegative = 0.9,
    lars_coeff: NonNegative = 1e-3,
    lars_weight_decay: NonNegative = 5e-4,
) -> Descent:
    """LARS with the rate inside the velocity (You et al., 2017). Matches Paddle's LarsMomentum."""
    s.w_norm, s.g_norm = norm(w), norm(g)
    ratio = lars_coeff * s.w_norm / (s.g_norm + lars_weight_decay * s.w_norm)
    s.rate = lr * where((s.w_norm > 0) & (s.g_norm > 0), ratio, 1)
    s.velocity = momentum * s.velocity + s.rate * (g + lars_weight_decay * w)
    return descend(s.velocity)


@rule
def adam_early_eps(
    w: Expr,
    g: Expr,
    s: State,
    *,
    lr: NonNegative = 1e-3,
    betas: Decay = (0.9, 0.999),
    eps: NonNegative = 1e-8,
    maximize: bool = False,
    one_count: bool = False,
) -> Descent:
    """Adam with epsilon added before the correction (Kingma and Ba, 2015, end of section 2).

    Matches torch.optim.SparseAdam and Paddle's Adam, and with `one_count` Caffe's.
    """
    t = s.model_t if one_count else s.t
    moments(-g if maximize else g, s, betas)
    s.rate = lr * sqrt(1 - betas[1] ** t) / (1 - betas[0] ** t)
    return descend(s.rate * s.exp_avg / (sqrt(s.exp_avg_sq) + eps))


@rule
def adamax_early_eps(
    w: Expr,
    g: Expr,
    s: State,
    *,
    lr: NonNegative = 1e-3,
    betas: Decay = (0.9, 0.999),
    eps: NonNegative = 1e-8,
) -> Descent:
    """Adamax with epsilon on the old maximum (Kingma and Ba, 2015). Matches Paddle's Adamax."""
    s.exp_avg = average(s.exp_avg, g, betas[0])
    s.exp_inf = Max(betas[1] * s.exp_inf + eps, Abs(g))
    return descend(lr / (1 - betas[0] ** s.t) * s.exp_avg / s.exp_inf)


@rule
def rmsprop_graves(
    w: Expr,
    g: Expr,
    s: State,
    *,
    lr: NonNegative = 1e-2,
    rho: NonNegative = 0.95,
    eps: NonNegative = 1e-6,
    momentum: NonNegative = 0,
    centered: bool = False,
) -> Descent:
    """RMSprop with epsilon under the root (Graves, 2013). Matches Paddle's RMSProp."""
    s.variance = recent_variance(g, s, rho, centered)
    s.move = lr * g / sqrt(s.variance + eps)
    if not nonzero(momentum):
        return descend(s.move)
    s.velocity = momentum * s.velocity + s.move
    return descend(s.velocity)
