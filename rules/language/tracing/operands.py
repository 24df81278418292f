"""The symbols that a rule's function is given, and the values that it may return."""

from dataclasses import dataclass
from typing import Any

import sympy
from sympy import Expr, Symbol
from sympy.logic.boolalg import Boolean

from symstep.rules.language.errors import RuleError

from .limits import Measures


@dataclass(frozen=True)
class Descent:
    """What `descend` returns: a step in two parts. The new weight is `w - decay - update`."""

    update: Any
    decay: Any


class Operand(Symbol):
    """The weight or the gradient."""

    __slots__ = ()


class Count(Symbol):
    """A step count. SymPy prints symbols in the order of their classes' names."""

    __slots__ = ()


def as_expression(value: Any) -> Expr:
    """A number or an expression as a SymPy expression. Text is never parsed."""
    try:
        expression = sympy.sympify(value, strict=True)
    except sympy.SympifyError:
        expression = None
    if not isinstance(expression, Expr | Boolean):
        raise RuleError(f"expected one number or SymPy expression, got {value!r}.")
    Measures().of(expression)
    return expression
