"""What a rule's function is given, and what it returns."""

from contextvars import ContextVar
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import sympy
from sympy import Expr, Symbol
from sympy.logic.boolalg import Boolean

from symstep.rules.language.errors import RuleError, here

from .limits import Measures

if TYPE_CHECKING:
    from .tracer import Tracer

TRACER: ContextVar["Tracer"] = ContextVar("tracer")


@dataclass(frozen=True)
class Descent:
    """A rule's result with its two parts kept apart. The new weight is `w - decay - update`."""

    update: Any
    decay: Any


class Operand(Symbol):
    """The weight or the gradient."""

    __slots__ = ()


class Count(Symbol):
    """A step count. SymPy prints symbols in the order of their classes' names."""

    __slots__ = ()


@dataclass(frozen=True, eq=False)
class Names:
    """The names of one rule among several that are traced together."""

    prefix: str
    """Put before a name that an inner rule has taken."""


class State:
    """The `s` of a rule: assign `s.x` to name an equation, and read it to use the value."""

    def __init__(self, tracer: "Tracer", names: Names) -> None:
        vars(self).update(_tracer=tracer, _names=names)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        return self._tracer.read((self._names, name), here())

    def __setattr__(self, name: str, value: Any) -> None:
        self._tracer.assign((self._names, name), value, here())

    def __bool__(self) -> bool:
        raise RuleError("`s` is never empty. Start state with `s.init`, or ask `first(s.x)`.")

    def init(self, **initial: Any) -> None:
        """Give state a starting value other than zero."""
        for name, value in initial.items():
            self._tracer.initialise((self._names, name), value, here())

    def view(self, **views: Any) -> None:
        """Name other weights, made from `w` and the new state, for `optimizer.view(name)`."""
        for name, value in views.items():
            self._tracer.add_view((self._names, name), value, here())


def as_expression(value: Any) -> Expr:
    """Numbers become SymPy's. Text is never parsed."""
    try:
        expression = sympy.sympify(value, strict=True)
    except sympy.SympifyError:
        expression = None
    if not isinstance(expression, Expr | Boolean):
        raise RuleError(f"expected one number or SymPy expression, got {value!r}.")
    Measures().of(expression)
    return expression
