"""Catch the Python operators that SymPy answers silently and wrongly for a rule.

`s.t == 1` compares the shapes of two expressions and gives False; `if x:` is always true. Neither
raises, and both can be applied to any compound expression, so no symbol class can catch them.
While a rule is traced they are therefore intercepted on SymPy's base classes. The interceptors act
only on calls that come straight from the rule's code in the tracing thread.
"""

import sys
import threading
from collections.abc import Callable, Iterator, Sized
from contextlib import contextmanager
from numbers import Number
from typing import Any

from sympy import Basic, Expr
from sympy.logic.boolalg import BooleanFunction

from .errors import RuleError, is_user_frame

BRANCH_ADVICE = (
    "Use `where(condition, a, b)` to choose by value, `&`, `|` and `~` to combine conditions, "
    "`sympy.Max` and `sympy.Min` for extremes, or `if nonzero(x):` for a hyperparameter."
)

_lock = threading.RLock()


def _is_mistake(thread: int, *values: Any) -> bool:
    return (
        threading.get_ident() == thread
        and is_user_frame(sys._getframe(2))
        and all(isinstance(value, Basic | Number) for value in values)
        and any(isinstance(value, Basic) and value.free_symbols for value in values)
    )


def _comparison(original: Callable[..., Any], operator: str, instead: str) -> Callable[..., Any]:
    thread = threading.get_ident()

    def compare(self: Basic, other: Any) -> Any:
        if _is_mistake(thread, self, other):
            raise RuleError(
                f"Python's `{operator}` compares how `{self}` and `{other}` are written, not their "
                f"values. Use `where(sympy.{instead}(a, b), x, y)`, or `if nonzero(x):` for a "
                "hyperparameter."
            )
        return original(self, other)

    return compare


def _truth() -> Callable[[Basic], bool]:
    thread = threading.get_ident()

    def truth(self: Basic) -> bool:
        if _is_mistake(thread, self):
            raise RuleError(f"Python's `if` cannot see the value of `{self}`. {BRANCH_ADVICE}")
        return len(self) > 0 if isinstance(self, Sized) else True

    return truth


@contextmanager
def guarding_python_operators() -> Iterator[None]:
    with _lock:
        patches: dict[tuple[type, str], Any] = {
            (base, method): _comparison(vars(base)[method], operator, instead)
            for base in (Basic, Expr)
            for method, operator, instead in (("__eq__", "==", "Eq"), ("__ne__", "!=", "Ne"))
            if method in vars(base)
        }
        patches |= {(base, "__bool__"): _truth() for base in (Expr, BooleanFunction)}
        originals = {(base, method): vars(base).get(method) for base, method in patches}
        try:
            for (base, method), patch in patches.items():
                setattr(base, method, patch)
            yield
        finally:
            for (base, method), original in originals.items():
                if original is not None:
                    setattr(base, method, original)
                elif method in vars(base):
                    delattr(base, method)
