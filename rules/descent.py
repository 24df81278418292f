"""Gradient descent, with momentum or with averaging."""

from sympy import Eq, Expr, Max, sqrt

from .language import (
    Descent,
    Hyper,
    NonNegative,
    State,
    descend,
    first,
    nonzero,
    normal,
    rule,
    where,
)
from .pieces import gradient_and_decay


def with_momentum(g: Expr, s: State, momentum: Hyper, dampening: Hyper, nesterov: bool) -> Expr:
    """The direction that torch's SGD takes. Its buffer starts at the first gradient, undamped."""
    if not nonzero(momentum):
        return g
    damped = (1 - dampening) * g if nonzero(dampening) else g
    s.momentum_buffer = where(first(s.momentum_buffer), g, momentum * s.momentum_buffer + damped)
    return g + momentum * s.momentum_buffer if nesterov else s.momentum_buffer


@rule
def sgd(
    w: Expr,
    g: Expr,
    s: State,
    *,
    lr: NonNegative = 1e-3,
    momentum: NonNegative = 0,
    dampening: Hyper = 0,
    weight_decay: NonNegative = 0,
    nesterov: bool = False,
    maximize: bool = False,
) -> Descent:
    """Gradient descent with optional momentum (Sutskever et al., 2013). Matches torch.optim.SGD."""
    g, _ = gradient_and_decay(w, g, s, lr, weight_decay, maximize)
    return descend(lr * with_momentum(g, s, momentum, dampening, nesterov))


@rule
def asgd(
    w: Expr,
    g: Expr,
    s: State,
    *,
    lr: NonNegative = 1e-2,
    lambd: Hyper = 1e-4,
    alpha: Hyper = 0.75,
    t0: Hyper = 1e6,
    weight_decay: NonNegative = 0,
    maximize: bool = False,
) -> Descent:
    """SGD that averages its iterates (Polyak and Juditsky, 1992). Matches torch.optim.ASGD."""
    s.init(eta=lr, mu=1)
    g, _ = gradient_and_decay(w, g, s, lr, weight_decay, maximize)
    s.move = s.eta * g
    s.shrink = lambd * s.eta * w
    s.iterate = w - (s.shrink + s.move)
    s.ax = where(Eq(s.mu, 1), s.iterate, s.ax + s.mu * (s.iterate - s.ax))
    s.eta = lr / (1 + lambd * lr * s.t) ** alpha
    s.mu = 1 / Max(1, s.t - t0)
    return descend(s.move, s.shrink)


@rule
def sgld(
    w: Expr,
    g: Expr,
    s: State,
    *,
    lr: NonNegative = 1e-2,
    temperature: NonNegative = 1.0,
    weight_decay: NonNegative = 0,
) -> Descent:
    """Langevin dynamics, which samples and does not converge (Welling and Teh, 2011).

    Matches the density `exp(-loss / temperature)` as `lr` shrinks.
    """
    return descend(lr * g - sqrt(2 * lr * temperature) * normal(), lr * weight_decay * w)
