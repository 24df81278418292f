"""Catch the Python operators that SymPy answers silently and wrongly for a rule.

`s.t == 1` compares the shapes of two expressions and gives False; `if x:` is always true. Neither
raises, and both can be applied to any compound expression, so no symbol class can catch them.
While a rule is traced they are therefore intercepted on SymPy's base classes. The interceptors act
only on calls that come straight from the rule's code in the tracing thread.
"""

import re
import sys
import threading
from collections.abc import Callable, Iterator, Sized
from contextlib import contextmanager
from numbers import Number
from typing import Any

from sympy import Basic, Eq, Expr, Ne, Tuple, sympify
from sympy.core.relational import Relational
from sympy.logic.boolalg import BooleanFunction

from .errors import RuleError, is_user_frame
from .nodes import Opaque

BRANCH_ADVICE = (
    "Use `where(condition, a, b)` to choose by value, `&`, `|` and `~` to combine conditions, "
    "`sympy.Max` and `sympy.Min` for extremes, or `if nonzero(x):` for a hyperparameter."
)

_lock = threading.RLock()


def _is_the_rules(thread: int, *values: Any) -> bool:
    return (
        threading.get_ident() == thread
        and is_user_frame(sys._getframe(2))
        and all(isinstance(value, Basic | Number) for value in values)
        and any(isinstance(value, Basic) and value.free_symbols for value in values)
    )


def _comparison(original: Callable[..., Any], operator: str, instead: str) -> Callable[..., Any]:
    thread = threading.get_ident()

    def compare(self: Basic, other: Any) -> Any:
        if _is_the_rules(thread, self, other):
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
        if _is_the_rules(thread, self):
            raise RuleError(f"Python's `if` cannot see the value of `{self}`. {BRANCH_ADVICE}")
        return len(self) > 0 if isinstance(self, Sized) else True

    return truth


def _ordering(original: Callable[..., Any]) -> Callable[..., Any]:
    """SymPy decides `abs(g) < oo` at once, so the infinity is hidden from it."""
    thread = threading.get_ident()

    def compare(self: Expr, other: Any) -> Any:
        if _is_the_rules(thread, self, other) and sympify(other).is_infinite:
            other = Opaque(other)
        return original(self, other)

    return compare


def _negation(original: Callable[..., Any]) -> Callable[..., Any]:
    """SymPy turns `~(a < b)` into `a >= b`, but for NaN the first holds and the second does not."""
    thread = threading.get_ident()

    def negate(self: Relational) -> Any:
        if _is_the_rules(thread, self) and not isinstance(self, Eq | Ne):
            return Eq(Opaque(self), 0)
        return original(self)

    return negate


def _derivative(original: Callable[..., Any], inline: Callable[..., Expr]) -> Callable[..., Any]:
    """To SymPy a named equation is a symbol, which depends on nothing."""
    thread = threading.get_ident()

    def diff(self: Expr, *variables: Any, **options: Any) -> Any:
        if threading.get_ident() == thread:
            self = inline(self, Tuple(*variables).free_symbols)
        return original(self, *variables, **options)

    return diff


@contextmanager
def guarding_python_operators(inline: Callable[..., Expr]) -> Iterator[None]:
    with _lock:
        patches: dict[tuple[type, str], Any] = {
            (base, method): _comparison(vars(base)[method], operator, instead)
            for base in (Basic, Expr)
            for method, operator, instead in (("__eq__", "==", "Eq"), ("__ne__", "!=", "Ne"))
            if method in vars(base)
        }
        patches |= {(base, "__bool__"): _truth() for base in (Expr, BooleanFunction)}
        orderings = ("__lt__", "__le__", "__gt__", "__ge__")
        patches |= {(Expr, method): _ordering(vars(Expr)[method]) for method in orderings}
        patches[Relational, "__invert__"] = _negation(Relational.__invert__)
        patches[Expr, "diff"] = _derivative(Expr.diff, inline)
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


_ADVICE = {
    "'Descent'": "`descend` keeps two parts: use its `.update` and `.decay`.",
    "attribute '(ndim|shape)'": "Ask the weight itself: `w.ndim`, `w.shape`.",
    "operand.*(Than|Equality|Unequality|And|Or)'|Relational cannot": (
        "A condition is not a number: use `where(condition, 1, 0)`."
    ),
}


def explain(error: Exception) -> str:
    """Turn an exception from a rule's code into advice."""
    text = str(error)
    if "truth value of Relational" in text:
        return f"Python's `if`, `and`, `or`, `max` and `min` need a known value. {BRANCH_ADVICE}"
    if "Cannot convert" in text or "as an integer" in text:
        return (
            "a symbolic value was passed where Python needs a plain number. Use SymPy's functions "
            "(`sympy.sqrt`, not `math.sqrt`), and declare a loop count as `option(5)`."
        )
    for symptom, advice in _ADVICE.items():
        if re.search(symptom, text):
            return f"{text}. {advice}"
    advice = ""
    if isinstance(error, TypeError | AttributeError):
        advice = (
            " Values in a rule are SymPy expressions, not tensors: use SymPy's functions and "
            "symstep's `where`, `norm`, `mean`, `size`, `matmul` and `transpose`."
        )
    return f"{type(error).__name__}: {text.rstrip('.')}.{advice}"
