"""Wrappers: functions from a rule to a rule. A stack of them is still one fused rule."""

from collections.abc import Callable
from functools import cache
from typing import Annotated, Any

from sympy import Eq, Expr, Max, Min, Mod, sign

from .language import (
    Decay,
    Descent,
    Hyper,
    NonNegative,
    Range,
    Rule,
    State,
    descend,
    mean,
    norm,
    where,
)
from .language.composition import Inner, afterwards, compose
from .language.keywords import keywords_of
from .language.tracing.outer_values import captured
from .pieces import average


def wrapper(body: Callable[..., Any]) -> Callable[[Rule], Rule]:
    """Turn `body(w, g, s, inner, *, ...)` into a wrapper: a function from a rule to a rule.

    `inner(w, g)` runs the wrapped rule. The body's keywords join that rule's.
    """
    body = captured(body)

    @cache
    def wrap(rule: Rule) -> Rule:
        return compose(body.__name__, body, rule)

    added = ", ".join(str(k.as_parameter()) for k in keywords_of(body, operands=4)) or "none"
    wrap.__name__, wrap.__doc__ = body.__name__, f"{body.__doc__ or ''}\n\nKeywords added: {added}."
    return wrap


def _downhill(inner: Inner) -> int:
    return -1 if inner.values.get("maximize") else 1


def _unit(w: Expr) -> Any:
    """What is reduced over for one output unit."""
    return range(1, w.ndim) if w.ndim > 1 else "tensor"


@wrapper
def clipped(w: Expr, g: Expr, s: State, inner: Inner, *, max_norm: NonNegative = 1.0) -> Any:
    """Limit the norm of the whole model's gradient, as `clip_grad_norm_` does."""
    s.clip = Min(1, max_norm / (norm(g, over="model") + 1e-6))
    s.g_clipped = s.clip * g
    return inner(w, s.g_clipped)


@wrapper
def value_clipped(w: Expr, g: Expr, s: State, inner: Inner, *, max_value: NonNegative = 1.0) -> Any:
    """Limit each element of the gradient, as `clip_grad_value_` does."""
    s.g_clipped = Min(Max(g, -max_value), max_value)
    return inner(w, s.g_clipped)


@wrapper
def adaptively_clipped(
    w: Expr,
    g: Expr,
    s: State,
    inner: Inner,
    *,
    clip_factor: NonNegative = 0.01,
    clip_eps: NonNegative = 1e-3,
) -> Any:
    """Limit each unit's gradient to a share of its weights' norm (Brock et al., 2021)."""
    s.limit, s.length = clip_factor * Max(norm(w, _unit(w)), clip_eps), norm(g, _unit(w))
    s.clip = where(s.length < s.limit, 1, s.limit / Max(s.length, 1e-6))
    s.g_clipped = s.clip * g
    return inner(w, s.g_clipped)


@wrapper
def centralised(w: Expr, g: Expr, s: State, inner: Inner) -> Any:
    """Give each unit's gradient a mean of zero, in matrices and filters (Yong et al., 2020)."""
    s.g_centred = g - mean(g, _unit(w)) if w.ndim > 1 else g
    return inner(w, s.g_centred)


@wrapper
def cautious(w: Expr, g: Expr, s: State, inner: Inner) -> Descent:
    """Step only where the update agrees with the gradient (Liang et al., 2024)."""
    step = inner.descent(w, g)
    s.proposed = step.update
    s.agrees = where(sign(s.proposed) * _downhill(inner) * g > 0, 1, 0)
    return descend(s.proposed * s.agrees / Max(mean(s.agrees), 1e-3), step.decay)


@wrapper
def coupled_decay(w: Expr, g: Expr, s: State, inner: Inner, *, l2: NonNegative = 1e-2) -> Any:
    """Add `l2 * w` to the gradient."""
    s.g_decayed = g + _downhill(inner) * l2 * w
    return inner(w, s.g_decayed)


@wrapper
def decoupled_decay(w: Expr, g: Expr, s: State, inner: Inner, *, decay: NonNegative = 1e-2) -> Any:
    """Take `lr * decay * w` from the weight (Loshchilov and Hutter, 2019)."""
    step, shrink = inner(w, g), inner.lr * decay * w
    return descend(step.update, step.decay + shrink) if isinstance(step, Descent) else step - shrink


@wrapper
def ema(w: Expr, g: Expr, s: State, inner: Inner, *, ema_decay: Decay = 0.999) -> Any:
    """Keep a moving average of the weights, as the view "ema". It pauses with its parameter."""

    def follow(w_next: Expr) -> None:
        s.init(ema=w)
        s.ema = s.ema + (1 - ema_decay) * (w_next - s.ema)
        s.view(ema=s.ema)

    step = inner(w, g)
    afterwards(s, follow)
    return step


@wrapper
def lookahead(
    w: Expr,
    g: Expr,
    s: State,
    inner: Inner,
    *,
    sync_period: Annotated[Hyper, Range(1)] = 5,
    slow_step: NonNegative = 0.5,
) -> Expr:
    """Every few steps, fall back towards slow weights, the view "slow" (Zhang et al., 2019)."""
    step = inner(w, g)
    s.fast = w - (step.decay + step.update) if isinstance(step, Descent) else step
    s.init(slow=w)
    s.syncs = Eq(Mod(s.t, sync_period), 0)
    s.slow = where(s.syncs, average(s.fast, s.slow, slow_step), s.slow)
    s.view(slow=s.slow)
    return where(s.syncs, s.slow, s.fast)


def _grafted(w: Expr, g: Expr, s: State, size: Inner, direction: Inner) -> Descent:
    """Step as far as one rule, in the direction of another (Agarwal et al., 2020)."""
    sized = size.descent(w, g)
    s.heading = direction.descent(w, _downhill(size) * _downhill(direction) * g).update
    s.stretch = where(norm(s.heading) > 0, norm(sized.update) / norm(s.heading), 0)
    return descend(s.stretch * s.heading, sized.decay)


@cache
def graft(size: Rule, direction: Rule) -> Rule:
    """Each tensor steps and decays as far as by `size`, but the way that `direction` would."""
    return compose("graft", _grafted, size, direction=direction)
