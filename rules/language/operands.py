"""What a rule's function is given, and what it returns."""

import sys
from contextvars import ContextVar
from dataclasses import dataclass
from dis import opmap
from typing import TYPE_CHECKING, Any

import sympy
from sympy import Expr, Symbol
from sympy.logic.boolalg import Boolean

from .errors import RuleError, here, is_user_frame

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

    @property
    def ndim(self) -> int:
        return _asked_by_the_rule().ask_rank()

    @property
    def shape(self) -> tuple[int, ...]:
        return _asked_by_the_rule().ask_shape()


class Count(Symbol):
    """A step count. `s.t in {1, 2}` never reaches `==`, so it is caught by its hash."""

    __slots__ = ()

    def __hash__(self) -> int:
        frame = sys._getframe(1)
        is_lookup = frame.f_code.co_code[frame.f_lasti] == opmap["CONTAINS_OP"]
        if is_lookup and TRACER.get(None) is not None and is_user_frame(frame):
            raise RuleError(f"Python's `in` cannot see the value of `{self}`. Use `where`.")
        return super().__hash__()


def _asked_by_the_rule() -> "Tracer":
    """SymPy probes for a `shape` too, and must not take the symbol for a matrix."""
    tracer = TRACER.get(None)
    if tracer is None or not is_user_frame(sys._getframe(2)):
        raise AttributeError("only a rule that is being traced can ask for a shape")
    return tracer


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
    return expression
