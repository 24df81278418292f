"""What Paddle and Caffe do to a gradient and a rate before their rules see them."""

from functools import cache
from typing import Annotated, Any

from sympy import Expr, Ne, sign

from .language import Hyper, NonNegative, Range, Rule, State, nonzero, norm, where
from .language.composition import Inner, compose


def _regularised(w: Expr, g: Expr, s: State, l1: Hyper, l2: Hyper) -> Expr:
    penalties = [c * slope for c, slope in ((l1, sign(w)), (l2, w)) if nonzero(c)]
    if not penalties:
        return g
    s.grad = g + sum(penalties)
    return s.grad


def _paddle(
    w: Expr,
    g: Expr,
    s: State,
    inner: Inner,
    *,
    lr_mult: NonNegative = 1.0,
    regularization: NonNegative = (0.0, 0.0),
) -> Any:
    """Paddle's multiplier of the rate, and its L1 and L2 coefficients."""
    return inner(w, _regularised(w, g, s, *regularization), lr=inner.lr * lr_mult)


def _caffe(
    w: Expr,
    g: Expr,
    s: State,
    inner: Inner,
    *,
    lr_mult: NonNegative = 1.0,
    decay_mult: Hyper = 1.0,
    weight_decay: Hyper = 0.0,
    regularization_type: str = "L2",
    clip_gradients: Hyper = None,
    iter_size: Annotated[Hyper, Range(1)] = 1,
) -> Any:
    """Caffe's order: clip the summed gradient, divide it by the passes, then add the decay."""
    scale = 1 / iter_size
    if clip_gradients is not None:
        # Caffe computes no gradient for a tensor that does not learn.
        s.length = norm(where(Ne(lr_mult, 0), 1, 0) * norm(g), over="model")
        scale *= where(s.length > clip_gradients, clip_gradients / s.length, 1)
    s.mean_grad = scale * g
    decay = weight_decay * decay_mult
    l1, l2 = {"L1": (decay, 0), "L2": (0, decay)}[regularization_type]
    return inner(w, _regularised(w, s.mean_grad, s, l1, l2), lr=inner.lr * lr_mult)


@cache
def for_paddle(rule: Rule, **fixed: Any) -> Rule:
    return compose("paddle", _paddle, rule, _without_torchs_extras(rule) | fixed)


@cache
def for_caffe(rule: Rule, **fixed: Any) -> Rule:
    return compose("caffe", _caffe, rule, _without_torchs_extras(rule) | fixed)


def _without_torchs_extras(rule: Rule) -> dict[str, Any]:
    extras = ("weight_decay", "maximize", "dampening", "lr_decay")
    return {name: rule.defaults[name] for name in extras if name in rule.keywords}
