"""Intercept what a rule's code does with a symbolic value.

A value may be any compound expression, so no class of symbol could do this. While a rule is traced,
SymPy's base classes are patched instead. The patches act in the tracing thread only, and tell the
rule's calls from SymPy's own by the calling frame.

- Attributes are refused unless they are listed here.
- Operators and functions go through the `Builder`.
- `@`, `.T` and subscripts, which SymPy's numbers lack, build matrix functions.
- `==`, `if`, lookups by hash and conversion to NumPy, which would all answer silently, are refused.
"""

import inspect
import threading
from collections.abc import Callable, Iterator, Sequence, Sized
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from sys import _getframe
from types import FrameType
from typing import Any

import sympy
from sympy import Add, Basic, Eq, Expr, Ne
from sympy.core.function import Application, FunctionClass
from sympy.core.numbers import Zero
from sympy.core.operations import AssocOp
from sympy.core.parameters import distribute
from sympy.core.relational import Relational
from sympy.core.symbol import Str
from sympy.logic.boolalg import BooleanFunction

from symstep.rules.language import nodes
from symstep.rules.language.errors import (
    LANGUAGE,
    STANDARD,
    SYMPY,
    Location,
    RuleError,
    callers,
    is_user_frame,
    owner_of,
)
from symstep.rules.language.shapes import is_integer

from . import advice
from .limits import MOST_WORK, TOO_SLOW
from .operands import Operand, as_expression
from .tracer import TRACER, Tracer

_STRUCTURE = "args func free_symbols atoms has match count_ops lhs rhs is_number"
_ALGEBRA = """
    simplify factor cancel together apart collect trigsimp powsimp radsimp ratsimp nsimplify
    rewrite replace doit evalf n removeO
"""
ALLOWED = frozenset(f"{_STRUCTURE} {_ALGEBRA}".split()) | {
    name for name in dir(Expr) if name[:3] == "as_" or (name[:3] == "is_" and name[3].isupper())
}
"""The attributes that a rule may use. No tensor has them, so they can only mean SymPy's."""
SEE_THROUGH_NAMES = frozenset({"diff", "integrate", "limit", "series", "coeff", "subs", "xreplace"})
"""Allowed as well. To SymPy a named equation depends on nothing, so it is first written out."""

_UNCHECKED = ALLOWED | {name for name in dir(Expr) if name.startswith("_")}
_OPERATORS = "add sub mul truediv floordiv mod divmod pow and or xor lshift rshift"
_PASSING_ON = {
    *(f"__{side}{name}__" for name in _OPERATORS.split() for side in ("", "r")),
    *("__neg__", "__abs__", "__invert__", "__lt__", "__le__", "__gt__", "__ge__", "_pow"),
    *("sqrt", "cbrt", "root", "bottom_up", "<listcomp>", "xreplace", "_xreplace"),
    *("subs", "_subs", "_eval_subs", "fallback"),
    *("wrapper", "_func", "binary_op_wrapper", "__sympifyit_wrapper", "zero_operator"),
}
"""SymPy's functions that build an expression for their caller, and their decorators."""
_INSIDE_SYMPY = {"sympy.core", "sympy.functions.elementary", "sympy.logic"}
"""Where nearly all calls come from. They are let through at once."""
_SUBSCRIPTED = sympy.Symbol, Add, sympy.Mul, sympy.Pow, Application
_HIDDEN = {"__getitem__", "__iter__"}
"""From `hasattr`, by which SymPy would take a value for a sequence."""
_LONG_SUM = 32
_ORDERINGS = (sympy.Lt, sympy.Le, sympy.Gt, sympy.Ge)

Patches = dict[tuple[type, str], Any]

_lock = threading.RLock()


@contextmanager
def _patched(patches: Patches) -> Iterator[None]:
    with _lock:
        originals = {(base, name): vars(base).get(name) for base, name in patches}
        try:
            for (base, name), patch in patches.items():
                setattr(base, name, patch)
            yield
        finally:
            for (base, name), original in originals.items():
                if original is not None:
                    setattr(base, name, original)
                elif name in vars(base):
                    delattr(base, name)


@contextmanager
def keeping_brackets() -> Iterator[None]:
    """Stop SymPy from multiplying out `2 * (a + b)`.

    It must then not take a sign out of a sum, or `abs(a - b - c)` would negate it for ever.
    """
    thread, original = threading.get_ident(), Add.could_extract_minus_sign

    def has_sign(value: Add) -> bool:
        return threading.get_ident() != thread and original(value)

    with _patched({(Add, "could_extract_minus_sign"): has_sign}), distribute(False):
        yield


class Traps:
    """The patches on SymPy's classes while one rule is traced."""

    def __init__(self, tracer: Tracer, function: Callable[..., Any]) -> None:
        self._tracer, self._builder = tracer, tracer.builder
        self._code = getattr(inspect.unwrap(function), "__code__", None)
        self.frame: FrameType | None = None
        self._work_left = MOST_WORK

    @contextmanager
    def installed(self) -> Iterator[None]:
        patches: Patches = {
            (Basic, "__getattribute__"): self._attributes(),
            (Expr, "__hash__"): self._hash(Expr.__hash__),
            (FunctionClass, "__call__"): self._constructor(type.__call__),
            (Relational, "negated"): self._negated(Relational.negated),
            (Expr, "diff"): self._calculus(Expr.diff),
            (Expr, "series"): self._calculus(Expr.series),
        }
        for base in (Basic, Expr):
            for name, operator, instead in (("__eq__", "==", "Eq"), ("__ne__", "!=", "Ne")):
                if name in vars(base):
                    patches[base, name] = self._equality(vars(base)[name], operator, instead)
        for base in _SUBSCRIPTED:
            patches[base, "__matmul__"] = self._while_tracing(_product)
            patches[base, "__getitem__"] = self._while_tracing(_sliced)
            patches[base, "__iter__"] = None  # Or Python would iterate by subscripts.
        for name in (f"__{side}{x}__" for x in ("add", "sub", "pow") for side in ("", "r")):
            patches[Zero, name] = self._zero_arithmetic(getattr(Zero, name))
        for base in (Expr, BooleanFunction):
            patches[base, "__bool__"] = self._truth()
        for base in (AssocOp, sympy.Pow, Eq, Ne, *_ORDERINGS):
            patches[base, "__new__"] = staticmethod(self._constructor(base.__new__))
        for base in (sympy.Derivative, sympy.Integral, sympy.Limit):
            patches[base, "__new__"] = staticmethod(self._calculus(base.__new__, position=1))
        with keeping_brackets(), _patched(patches):
            yield

    def last_line(self) -> Location | None:
        """Where the rule's function returned, if it built any expression."""
        if not (self.frame and is_user_frame(self.frame)):
            return None
        return Location(self.frame.f_code.co_filename, self.frame.f_lineno)

    def _is_tracing(self) -> bool:
        return TRACER.get(None) is self._tracer

    def _while_tracing(self, operator: Callable[[Expr, Any], Expr]) -> Callable[[Expr, Any], Expr]:
        def operate(value: Expr, other: Any) -> Expr:
            if not self._is_tracing():
                raise TypeError(f"{type(value).__name__} has neither `@` nor subscripts")
            return operator(value, other)

        return operate

    def _zero_arithmetic(self, original: Callable[..., Any]) -> Callable[..., Any]:
        """Arithmetic on two numbers, as in `0 * g + 1`, calls no constructor."""

        def zero_operator(zero: Expr, *others: Any) -> Any:
            result = original(zero, *others)
            if (
                isinstance(result, sympy.Number)
                and result is not zero
                and self._is_called_by_rule()
            ):
                self._builder.note_zero_in(result)
            return result

        return zero_operator

    def _is_called_by_rule(self) -> bool:
        """Whether a patch was called by the rule's code, or by a library other than SymPy."""
        frame: Any = _getframe(2)
        while (owner := owner_of(frame.f_globals)) == STANDARD and frame.f_back:
            frame = frame.f_back
        return owner not in (SYMPY, LANGUAGE) and self._is_tracing()

    def _attributes(self) -> Callable[[Basic, str], Any]:
        """The patch on attribute reads. It counts them too, to stop SymPy if it runs away."""
        read = object.__getattribute__

        def attribute(value: Basic, name: str) -> Any:
            self._work_left -= 1
            if self._work_left < 0 and self._is_tracing():
                raise RuleError(TOO_SLOW)
            if name in _HIDDEN and isinstance(value, _SUBSCRIPTED):
                raise AttributeError(name)
            if name in _UNCHECKED or _getframe(1).f_globals.get("__package__") in _INSIDE_SYMPY:
                return read(value, name)
            if not (self._is_called_by_rule() and self._builder.is_symbolic(value)):
                return read(value, name)
            return self._attribute(value, name)

        return attribute

    def _attribute(self, value: Basic, name: str) -> Any:
        if isinstance(value, Operand) and name in ("ndim", "shape"):
            return self._tracer.ask_rank() if name == "ndim" else self._tracer.ask_shape()
        if name in ("T", "mT"):
            return nodes.Transpose(value)
        if name == "__array_priority__":  # So that `np.float64(2) * g` is left to SymPy.
            return 1000.0
        if name == "__array__":
            return partial(_refuse, f"NumPy takes `{value}` for one number. {advice.NOT_TENSORS}")
        if name.startswith("__"):
            return object.__getattribute__(value, name)
        if name in SEE_THROUGH_NAMES or name == "expand":
            return partial(self._method, value, name)
        return _refuse(f"`{value}` has no `.{name}` in a rule. {advice.for_attribute(name)}")

    def _method(self, value: Basic, name: str, /, *args: Any, **options: Any) -> Any:
        """Call a method of SymPy's. A tensor has `diff` and `expand` too, with other arguments."""
        variables = _symbols_in(args[:1] if name in ("subs", "xreplace") else args)
        if (name == "expand" and (args or "size" in options)) or (name == "diff" and not variables):
            _refuse(f"`.{name}` is SymPy's here, not a tensor's. {advice.NOT_TENSORS}")
        return getattr(self._builder.inline(value, variables), name)(*args, **options)

    def _calculus(self, original: Callable[..., Any], position: int = 0) -> Callable[..., Any]:
        """For `sympy.diff` and its kin. The expression is at `position`, before the variables."""

        def operate(*args: Any, **options: Any) -> Any:
            value, *rest = args[position:]
            if self._is_tracing() and isinstance(value, Basic):
                value = self._builder.inline(value, _symbols_in([*rest, *options.values()]))
            return original(*args[:position], value, *rest, **options)

        return operate

    def _constructor(self, original: Callable[..., Any]) -> Callable[..., Any]:
        def construct(kind: Any, *args: Any, **options: Any) -> Any:
            if kind is sympy.Not and len(args) == 1 and self._may_meet_nan(args[0]):
                return args[0].negated
            frame: Any = _getframe(1)
            while owner_of(frame.f_globals) == SYMPY or frame.f_code.co_name == "zero_operator":
                if frame.f_code.co_name not in _PASSING_ON:
                    return original(kind, *args, **options)
                frame = frame.f_back
            if not self._is_tracing():
                return original(kind, *args, **options)
            if self._code and not self.frame:
                self.frame = next((f for f in callers() if f.f_code is self._code), None)
            with self._at_full_speed(kind, args):
                return self._builder.build(kind, partial(original, kind, **options), args)

        return construct

    def _at_full_speed(self, kind: Any, args: Sequence[Any]) -> AbstractContextManager[None]:
        """Lift the attribute patch for a long sum, which SymPy goes over again for each term."""
        terms = sum(len(x.args) for x in args if isinstance(x, Add)) if kind is Add else 0
        if terms < _LONG_SUM:
            return nullcontext()
        self._work_left -= 1000 + 4 * terms
        return _patched({(Basic, "__getattribute__"): object.__getattribute__})

    def _may_meet_nan(self, condition: Any) -> bool:
        """Whether it orders values of the rule, and not an unknown that `solve` is looking for."""
        return (
            isinstance(condition, _ORDERINGS)
            and self._is_tracing()
            and all(map(self._builder.is_ours, condition.free_symbols))
        )

    def _negated(self, original: Any) -> property:
        """SymPy's logic takes `a >= b` for the opposite of `a < b`, but for NaN neither holds."""

        def negated(condition: Relational) -> Any:
            if self._may_meet_nan(condition):
                return Eq(nodes.Opaque(condition), 0, evaluate=False)
            return original.fget(condition)

        return property(negated)

    def _equality(
        self, original: Callable[..., Any], operator: str, instead: str
    ) -> Callable[..., Any]:
        def compare(value: Basic, other: Any) -> Any:
            if _getframe(1).f_globals.get("__package__") in _INSIDE_SYMPY:
                return original(value, other)
            is_number = isinstance(other, Basic) or hasattr(other, "__float__")
            if is_number and self._is_called_by_rule() and _symbols_in((value, other)):
                _refuse(
                    f"Python's `{operator}` compares how `{value}` and `{other}` are written, not "
                    f"their values. Use `where(sympy.{instead}(a, b), x, y)`, or `if nonzero(x):` "
                    "for a hyperparameter."
                )
            return original(value, other)

        return compare

    def _truth(self) -> Callable[[Basic], bool]:
        def truth(value: Basic) -> bool:
            if self._is_called_by_rule() and (
                value.free_symbols or self._builder.is_symbolic(value)
            ):
                _refuse(f"Python's `if` cannot see the value of `{value}`. {advice.BRANCHES}")
            return len(value) > 0 if isinstance(value, Sized) else True

        return truth

    def _hash(self, original: Callable[[Expr], int]) -> Callable[[Expr], int]:
        """Refuse to hash a scalar, which would go by its value. A tensor goes by identity."""

        def hashed(value: Expr) -> int:
            if _getframe(1).f_globals.get("__package__") in _INSIDE_SYMPY:
                return original(value)
            if self._is_called_by_rule() and self._builder.is_scalar(value):
                _refuse(
                    f"a dict, a set and Python's `in` cannot see the value of `{value}`. Choose "
                    "with `where(sympy.Eq(a, b), x, y)`, and substitute with `.subs(old, new)`."
                )
            return original(value)

        return hashed


def _product(a: Expr, b: Any) -> Expr:
    return nodes.Matmul(a, as_expression(b), Str(""))


def _sliced(value: Expr, index: Any) -> Expr:
    entries: list[Any] = []
    for entry in index if type(index) is tuple else [index]:
        fields = (entry.start, entry.stop, entry.step) if type(entry) is slice else (entry,)
        if entry is not ... and not all(x is None or is_integer(x) for x in fields):
            _refuse(f"`{value}[...]` takes plain ints and slices of them. {advice.SUBSCRIPTS}")
        plain = tuple(x if x is None else "..." if x is ... else int(x) for x in fields)
        entries.append(plain if type(entry) is slice else plain[0])
    if entries.count("...") > 1 or any(type(x) is tuple and x[2] == 0 for x in entries):
        _refuse("a subscript has at most one `...`, and no step of 0.")
    return nodes.apply("sliced", value, index=tuple(entries))


def _refuse(problem: str, *args: Any, **options: Any) -> Any:
    raise RuleError(problem)


def _symbols_in(value: Any) -> set[Any]:
    if isinstance(value, list | tuple | set | dict):
        return set().union(*map(_symbols_in, value))
    return value.free_symbols if isinstance(value, Basic) else set()
