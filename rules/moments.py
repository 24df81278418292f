"""Adam and its close relatives."""

from sympy import Abs, Expr, Max, sqrt

from .language import Decay, Descent, Hyper, NonNegative, State, descend, rule, where
from .pieces import average, gradient_and_decay


def moments(g: Expr, s: State, betas: Hyper) -> None:
    s.exp_avg = average(s.exp_avg, g, betas[0])
    s.exp_avg_sq = average(s.exp_avg_sq, g**2, betas[1])


def adam_direction(g: Expr, s: State, betas: Hyper, eps: Hyper, amsgrad: bool = False) -> Expr:
    moments(g, s, betas)
    if amsgrad:
        s.max_exp_avg_sq = Max(s.max_exp_avg_sq, s.exp_avg_sq)
    second = s.max_exp_avg_sq if amsgrad else s.exp_avg_sq
    s.correction1 = 1 - betas[0] ** s.t
    s.correction2 = 1 - betas[1] ** s.t
    return s.exp_avg / s.correction1 / (sqrt(second) / sqrt(s.correction2) + eps)


@rule
def adam(
    w: Expr,
    g: Expr,
    s: State,
    *,
    lr: NonNegative = 1e-3,
    betas: Decay = (0.9, 0.999),
    eps: NonNegative = 1e-8,
    weight_decay: NonNegative = 0,
    amsgrad: bool = False,
    maximize: bool = False,
    decoupled_weight_decay: bool = False,
) -> Descent:
    """Steps scaled by gradient moments (Kingma and Ba, 2015). Matches torch.optim.Adam."""
    g, decay = gradient_and_decay(w, g, s, lr, weight_decay, maximize, decoupled_weight_decay)
    return descend(lr * adam_direction(g, s, betas, eps, amsgrad), decay)


@rule
def adamw(
    w: Expr,
    g: Expr,
    s: State,
    *,
    lr: NonNegative = 1e-3,
    betas: Decay = (0.9, 0.999),
    eps: NonNegative = 1e-8,
    weight_decay: NonNegative = 1e-2,
    amsgrad: bool = False,
    maximize: bool = False,
) -> Descent:
    """Adam with decoupled decay (Loshchilov and Hutter, 2019). Matches torch.optim.AdamW."""
    direction = adam_direction(-g if maximize else g, s, betas, eps, amsgrad)
    return descend(lr * direction, lr * weight_decay * w)


@rule
def adamax(
    w: Expr,
    g: Expr,
    s: State,
    *,
    lr: NonNegative = 2e-3,
    betas: Decay = (0.9, 0.999),
    eps: NonNegative = 1e-8,
    weight_decay: NonNegative = 0,
    maximize: bool = False,
) -> Descent:
    """Adam under the infinity norm (Kingma and Ba, 2015). Matches torch.optim.Adamax."""
    beta1, beta2 = betas
    g, _ = gradient_and_decay(w, g, s, lr, weight_decay, maximize)
    s.exp_avg = average(s.exp_avg, g, beta1)
    s.exp_inf = Max(beta2 * s.exp_inf, Abs(g) + eps)
    return descend(lr / (1 - beta1**s.t) * s.exp_avg / s.exp_inf)


@rule
def nadam(
    w: Expr,
    g: Expr,
    s: State,
    *,
    lr: NonNegative = 2e-3,
    betas: Decay = (0.9, 0.999),
    eps: NonNegative = 1e-8,
    weight_decay: NonNegative = 0,
    momentum_decay: NonNegative = 4e-3,
    decoupled_weight_decay: bool = False,
    maximize: bool = False,
) -> Descent:
    """Adam with Nesterov momentum (Dozat, 2016). Matches torch.optim.NAdam."""
    beta1, beta2 = betas
    g, decay = gradient_and_decay(w, g, s, lr, weight_decay, maximize, decoupled_weight_decay)
    moments(g, s, betas)
    s.init(mu_product=1)
    s.mu = beta1 * (1 - 0.96 ** (s.t * momentum_decay) / 2)
    s.mu_next = beta1 * (1 - 0.96 ** ((s.t + 1) * momentum_decay) / 2)
    s.mu_product = s.mu_product * s.mu
    ahead = s.mu_next / (1 - s.mu_product * s.mu_next) * s.exp_avg
    s.blend = ahead + (1 - s.mu) / (1 - s.mu_product) * g
    return descend(lr * s.blend / (sqrt(s.exp_avg_sq / (1 - beta2**s.t)) + eps), decay)


@rule
def radam(
    w: Expr,
    g: Expr,
    s: State,
    *,
    lr: NonNegative = 1e-3,
    betas: Decay = (0.9, 0.999),
    eps: NonNegative = 1e-8,
    weight_decay: NonNegative = 0,
    decoupled_weight_decay: bool = False,
    maximize: bool = False,
) -> Descent:
    """Adam with its early variance rectified (Liu et al., 2020). Matches torch.optim.RAdam."""
    beta1, beta2 = betas
    g, decay = gradient_and_decay(w, g, s, lr, weight_decay, maximize, decoupled_weight_decay)
    moments(g, s, betas)
    s.limit = 2 / (1 - beta2) - 1
    s.rho = s.limit - 2 * s.t * beta2**s.t / (1 - beta2**s.t)
    s.rect = sqrt((s.rho - 4) * (s.rho - 2) * s.limit / ((s.limit - 4) * (s.limit - 2) * s.rho))
    s.scale = where(s.rho > 5, s.rect * sqrt(1 - beta2**s.t) / (sqrt(s.exp_avg_sq) + eps), 1)
    return descend(lr / (1 - beta1**s.t) * s.exp_avg * s.scale, decay)
