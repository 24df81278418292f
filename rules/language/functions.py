"""The functions that a rule calls beside SymPy's own."""

from itertools import count
from typing import Any

import sympy
from sympy import Expr
from sympy.core.symbol import Str
from sympy.logic.boolalg import Boolean

from . import nodes
from .errors import RuleError
from .tracer import Descent, Tracer, as_expression, current_tracer

_untraced_sites = count()


def where(condition: Any, if_true: Any, if_false: Any) -> Expr:
    """Select by a condition. A NaN or infinity in the other branch has no effect."""
    condition = as_expression(condition)
    if not isinstance(condition, Boolean):
        raise RuleError(f"`where` takes a condition such as `x > 0` first, got `{condition}`.")
    return sympy.Piecewise((as_expression(if_true), condition), (as_expression(if_false), True))


def descend(update: Any, decay: Any = 0) -> Descent:
    """Return this from a rule to mean `w - decay - update`, with the two parts kept apart."""
    return Descent(as_expression(update), as_expression(decay))


def nonzero(hyperparameter: Any) -> bool:
    """Ask while tracing whether a hyperparameter is nonzero. Each answer gets its own kernel."""
    expression = as_expression(hyperparameter)
    if not expression.free_symbols:
        return not expression.is_zero
    return _tracer("nonzero").ask_nonzero(expression)


def first(state: Any) -> Expr:
    """A condition that holds on the first step that uses this state, whichever step that is."""
    return _tracer("first").first_use_of(state)


def total(x: Any, over: str = "tensor") -> Expr:
    """The sum of `x` over each tensor, or over the whole model."""
    return _reduce(nodes.Total, x, over)


def mean(x: Any, over: str = "tensor") -> Expr:
    """The mean of `x` over each tensor, or over the whole model."""
    return _reduce(nodes.Mean, x, over)


def norm(x: Any, over: str = "tensor") -> Expr:
    """The Euclidean norm of `x` over each tensor, or over the whole model."""
    return _reduce(nodes.Norm, x, over)


def rms(x: Any, over: str = "tensor") -> Expr:
    """The root of the mean square of `x` over each tensor, or over the whole model."""
    return _reduce(nodes.Rms, x, over)


def amax(x: Any, over: str = "tensor") -> Expr:
    """The largest value of `x` in each tensor, or in the whole model."""
    return _reduce(nodes.Amax, x, over)


def amin(x: Any, over: str = "tensor") -> Expr:
    """The smallest value of `x` in each tensor, or in the whole model."""
    return _reduce(nodes.Amin, x, over)


def numel(x: Any) -> Expr:
    """The number of values that `x` has in this tensor."""
    return nodes.Numel(as_expression(x))


def size(x: Any, axis: int) -> Expr:
    """The length of `x` along an axis."""
    if type(axis) is not int:
        raise RuleError(f"the axis of `size` is a plain int, got `{axis}`.")
    return nodes.Size(as_expression(x), axis)


def _tracer(function: str) -> Tracer:
    tracer = current_tracer()
    if tracer is None:
        raise RuleError(f"`{function}` works only inside a function decorated with `@rule`.")
    return tracer


def _reduce(kind: type[nodes.Reduction], x: Any, over: str) -> Expr:
    if over not in ("tensor", "model"):
        raise RuleError(f"`over` is 'tensor' or 'model', got {over!r}.")
    site = ""
    if over == "model":
        tracer = current_tracer()
        site = tracer.call_site() if tracer else str(next(_untraced_sites))
    return kind(as_expression(x), Str(over), Str(site))
