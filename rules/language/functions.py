"""The functions that a rule calls beside SymPy's own."""

from collections.abc import Sequence
from itertools import count
from typing import Any

import sympy
from sympy import Expr
from sympy.core.symbol import Str
from sympy.logic.boolalg import Boolean

from . import nodes
from .errors import RuleError
from .shapes import read_sizes
from .tracing.operands import Descent, as_expression
from .tracing.run import call_site
from .tracing.tracer import TRACER, Tracer

Over = str | int | Sequence[int]

_untraced_sites = count()


def where(condition: Any, if_true: Any, if_false: Any) -> Expr:
    """`if_true` where the condition holds, else `if_false`. A NaN in the other has no effect."""
    condition = as_expression(condition)
    if not isinstance(condition, Boolean):
        raise RuleError(f"`where` takes a condition such as `x > 0` first, got `{condition}`.")
    return sympy.Piecewise((as_expression(if_true), condition), (as_expression(if_false), True))


def isfinite(x: Any) -> Boolean:
    """A condition that is false for NaN and for the infinities."""
    return sympy.Abs(as_expression(x)) < nodes.Opaque(sympy.oo)


def descend(update: Any, decay: Any = 0) -> Descent:
    """A rule's result, `w - decay - update`, with the two parts kept apart for wrappers."""
    return Descent(as_expression(update), as_expression(decay))


def nonzero(hyperparameter: Any) -> bool:
    """Whether a hyperparameter is nonzero, for Python's `if`. Each answer gets its own kernel."""
    expression = as_expression(hyperparameter)
    if not expression.free_symbols:
        return not expression.is_zero
    return current_tracer("nonzero").ask_nonzero(expression)


def first(state: Any) -> Expr:
    """A condition that holds on the first step that uses this state, whichever step that is."""
    return current_tracer("first").first_use_of(state)


def total(x: Any, over: Over = "tensor") -> Expr:
    """The sum of `x` over each "tensor", the whole "model", or the axes given."""
    return _reduce(nodes.Total, x, over)


def mean(x: Any, over: Over = "tensor") -> Expr:
    """The mean of `x` over each "tensor", the whole "model", or the axes given."""
    return _reduce(nodes.Mean, x, over)


def norm(x: Any, over: Over = "tensor") -> Expr:
    """The Euclidean norm of `x` over each "tensor", the whole "model", or the axes given."""
    return _reduce(nodes.Norm, x, over)


def rms(x: Any, over: Over = "tensor") -> Expr:
    """The root mean square of `x` over each "tensor", the whole "model", or the axes given."""
    return _reduce(nodes.Rms, x, over)


def amax(x: Any, over: Over = "tensor") -> Expr:
    """The largest value of `x` over each "tensor", the whole "model", or the axes given."""
    return _reduce(nodes.Amax, x, over)


def amin(x: Any, over: Over = "tensor") -> Expr:
    """The smallest value of `x` over each "tensor", the whole "model", or the axes given."""
    return _reduce(nodes.Amin, x, over)


def numel(x: Any) -> Expr:
    """The number of values that `x` has in this tensor."""
    return nodes.Numel(as_expression(x))


def size(x: Any, axis: int) -> Expr:
    """The length of `x` along an axis."""
    if type(axis) is not int:
        raise RuleError(f"the axis of `size` is a plain int, got `{axis}`.")
    return nodes.Size(as_expression(x), axis)


def machine_epsilon() -> Expr:
    """The spacing, at 1, of the numbers that elements are computed in."""
    return nodes.Epsilon(Str(""))


def uniform(shape: Sequence[int] | None = None) -> Expr:
    """Fresh noise on each step, uniform between 0 and 1, in the weight's shape or this one."""
    return nodes.Uniform(*_draw("uniform", shape))


def normal(shape: Sequence[int] | None = None) -> Expr:
    """Fresh noise on each step, with mean 0 and variance 1, in the weight's shape or this one."""
    return nodes.Normal(*_draw("normal", shape))


def _draw(function: str, shape: Sequence[int] | None) -> tuple[Any, ...]:
    sizes = () if shape is None else (sympy.Tuple(*read_sizes(shape)),)
    return *current_tracer(function).next_draw(), *sizes


def current_tracer(function: str) -> Tracer:
    tracer = TRACER.get(None)
    if tracer is None:
        raise RuleError(f"`{function}` works only inside a function decorated with `@rule`.")
    return tracer


def _reduce(kind: type[nodes.Reduction], x: Any, over: Any) -> Expr:
    axes = over if isinstance(over, tuple | list | range) else [over]
    if all(type(axis) is int for axis in axes):
        return kind(as_expression(x), sympy.Tuple(*axes), Str(""))
    if not isinstance(over, str) or over not in ("tensor", "model"):
        raise RuleError(f"`over` is 'tensor', 'model', an axis or several axes, got {over!r}.")
    site = ""
    if over == "model":
        tracer = TRACER.get(None)
        site = call_site(tracer) if tracer else str(next(_untraced_sites))
    return kind(as_expression(x), Str(over), Str(site))
