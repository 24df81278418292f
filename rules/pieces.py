"""Pieces that many rules share."""

from typing import Any

from sympy import Expr

from .language import Hyper, State, nonzero


def average(old: Expr, new: Expr, decay: Hyper) -> Expr:
    """One step of an exponential moving average."""
    return decay * old + (1 - decay) * new


def gradient_and_decay(
    w: Expr,
    g: Expr,
    s: State,
    lr: Hyper,
    weight_decay: Hyper,
    maximize: bool,
    decoupled: bool = False,
) -> tuple[Expr, Any]:
    """Send weight decay either into the gradient or, decoupled, straight to the weight."""
    if maximize:
        g = -g
    if not nonzero(weight_decay):
        return g, 0
    if decoupled:
        return g, lr * weight_decay * w
    s.grad = g + weight_decay * w
    return s.grad, 0
