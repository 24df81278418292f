"""The SymPy functions that the language adds, and the list of all that a rule may use."""

from ast import literal_eval
from collections.abc import Callable
from functools import lru_cache, partial
from itertools import count
from typing import Any
from weakref import WeakKeyDictionary

import sympy
from sympy import Basic, Expr, Function
from sympy.codegen import cfunctions
from sympy.core.relational import Relational
from sympy.core.symbol import Str
from sympy.functions.elementary.piecewise import ExprCondPair
from sympy.logic import boolalg

from .errors import RuleError


class Builtin(Function):
    """A function that the language adds. It prints as its name in lower case.

    One that acts on each element gives its formula in `_eval_expand_func`, for `symstep.check`.
    """

    is_commutative = True
    is_number = False

    @classmethod
    def _should_evalf(cls, arg: Basic) -> int:
        return -1

    def _eval_is_extended_real(self) -> bool:
        return True

    def has(self, *patterns: Any) -> bool:
        """Asked for `Piecewise`, say no. SymPy would lift its cases out of a sum or a product."""
        return patterns != (sympy.Piecewise,) and super().has(*patterns)

    def _eval_derivative(self, symbol: Basic) -> Expr:
        raise RuleError(f"`diff` cannot see into `{self}`. Differentiate one element's term.")

    def _sympystr(self, printer: Any) -> str:
        shown = (printer._print(arg) for arg in self.args if arg != Str(""))
        return f"{type(self).__name__.lower()}({', '.join(shown)})"


class Opaque(Builtin):
    """Its argument, hidden from the simplifications that are wrong for NaN."""

    def _eval_derivative(self, symbol: Basic) -> Expr:
        return self.args[0].diff(symbol)

    def _sympystr(self, printer: Any) -> str:
        return f"({printer._print(self.args[0])})"


class Reduction(Builtin):
    """A reduction. Arguments: the operand, what is reduced over, and a model reduction's site.

    The call site tells the runtime which reductions are the same one in two variants of a rule.
    """

    @property
    def operand(self) -> Expr:
        return self.args[0]

    @property
    def spans_model(self) -> bool:
        return self.args[1] == Str("model")

    @property
    def axes(self) -> tuple[int, ...] | None:
        return tuple(map(int, self.args[1])) if isinstance(self.args[1], sympy.Tuple) else None

    @property
    def site(self) -> str:
        return self.args[2].name

    def _sympystr(self, printer: Any) -> str:
        over = ", over='model'" if self.spans_model else ""
        if self.axes is not None:
            over = f", over={self.axes[0] if len(self.axes) == 1 else self.axes}"
        return f"{type(self).__name__.lower()}({printer._print(self.operand)}{over})"


class Total(Reduction): ...


class Mean(Reduction): ...


class Norm(Reduction): ...


class Rms(Reduction): ...


class Amax(Reduction): ...


class Amin(Reduction): ...


class Numel(Builtin): ...


class Size(Builtin): ...


class Epsilon(Builtin):
    def _sympystr(self, printer: Any) -> str:
        return "machine_epsilon()"


class Noise(Builtin):
    """A random draw. Arguments: the weight, the step, its number, and perhaps a shape."""

    @property
    def extent(self) -> tuple[int, ...] | None:
        """None for the weight's shape."""
        return tuple(map(int, self.args[3])) if len(self.args) > 3 else None

    def _sympystr(self, printer: Any) -> str:
        return f"{type(self).__name__.lower()}({', '.join(map(str, self.args[2:]))})"


class Uniform(Noise): ...


class Normal(Noise): ...


class MatrixFunction(Builtin):
    """Something that torch computes from whole tensors."""


class Matmul(MatrixFunction):
    """A matrix product. Arguments: the two factors, and the name of the precision."""


class Transpose(MatrixFunction): ...


class Reshape(MatrixFunction): ...


_SERIALS: WeakKeyDictionary[Any, int] = WeakKeyDictionary()
_COUNTER = count()


def _serial_of(function: Any) -> int:
    """A number that orders the terms of a sum. An address would differ between replicas."""
    try:
        return _SERIALS.setdefault(function, next(_COUNTER))
    except TypeError:  # Such as a method of `torch.Tensor`, which its name tells apart.
        return id(function)


class Callee(sympy.Atom):
    """A Python function, and the shapes of what it returns."""

    __slots__ = ("_serial", "function", "shapes")
    function: Callable[..., Any]
    shapes: tuple[tuple[int, ...], ...]
    _serial: int

    def __new__(cls, function: Callable[..., Any], shapes: Any) -> "Callee":
        self = super().__new__(cls)
        self.function, self.shapes = function, shapes
        self._serial = _serial_of(function)
        return self

    def _hashable_content(self) -> tuple[Any, ...]:
        return self.name, self.shapes, self._serial

    @property
    def name(self) -> str:
        function = self.function.func if isinstance(self.function, partial) else self.function
        return str(getattr(function, "__name__", "function")).strip("<>")

    def _sympystr(self, printer: Any) -> str:
        return self.name


class Result(MatrixFunction):
    """One of a function's results. Arguments: the function, which result, and the operands."""

    @property
    def result(self) -> int:
        return int(self.args[1])

    @property
    def operands(self) -> tuple[Expr, ...]:
        return self.args[2:]


class Linalg(Result):
    """A result of one of `shapes.OPERATIONS`, whose name and options are held as one text."""

    @property
    def name(self) -> str:
        return _parsed(self.args[0].name)[0]

    @property
    def options(self) -> dict[str, Any]:
        return dict(_parsed(self.args[0].name)[1])

    @property
    def has_siblings(self) -> bool:
        return self.name in ("eigh", "qr", "svd", "topk")

    @property
    def subscript(self) -> list[str]:
        """The entries of a slice, as Python spells them."""

        def spelled(entry: Any) -> str:
            if not isinstance(entry, tuple):
                return str(entry)
            return ":".join(
                "" if x is None else str(x) for x in entry[: 2 + (entry[2] is not None)]
            )

        return list(map(spelled, self.options["index"]))

    def _sympystr(self, printer: Any) -> str:
        if self.name == "sliced":
            return f"{printer.parenthesize(self.operands[0], 70)}[{', '.join(self.subscript)}]"
        operands = map(printer._print, self.operands if self.name not in ("eye", "zeros") else ())
        options = (f"{key}={value}" for key, value in self.options.items() if value is not None)
        text = f"{self.name.replace('whole', 'matrix')}({', '.join([*operands, *options])})"
        return f"{text}[{self.result}]" if self.has_siblings else text


_parsed: Callable[[str], tuple[str, Any]] = lru_cache(maxsize=1024)(literal_eval)


def apply(name: str, /, *operands: Expr, result: int = 0, **options: Any) -> Linalg:
    return Linalg(Str(repr((name, tuple(options.items())))), result, *operands)


class Call(Result):
    """A result of `call`. Its function is a `Callee`."""

    def _sympystr(self, printer: Any) -> str:
        callee, result, *operands = self.args
        text = f"{callee.name}({', '.join(map(printer._print, operands))})"
        return f"{text}[{result}]" if len(callee.shapes) > 1 else text


AGGREGATES = Reduction, Numel, Size, Linalg
"""The functions whose result does not have their operand's shape."""

_FUNCTION_NAMES = """
    Abs sign floor ceiling frac Mod Min Max Heaviside exp log erf erfc
    sin cos tan cot sec csc sinc asin acos atan acot asec acsc atan2
    sinh cosh tanh coth sech csch asinh acosh atanh acoth asech acsch
"""
FUNCTIONS: tuple[type, ...] = (
    *(getattr(sympy, name) for name in _FUNCTION_NAMES.split()),
    *(getattr(cfunctions, name) for name in ("expm1", "log1p", "exp2", "log2", "log10", "hypot")),
)
"""SymPy's named functions that a rule may call."""

# SymPy brings in re, im, arg and conjugate by itself where it cannot prove that a root is real.
_STRUCTURE = (
    *(sympy.Add, sympy.Mul, sympy.Pow, sympy.Piecewise, ExprCondPair, sympy.UnevaluatedExpr),
    *(sympy.re, sympy.im, sympy.arg, sympy.conjugate),
    *(Relational, boolalg.And, boolalg.Or, boolalg.Not, boolalg.Xor, boolalg.ITE),
    *(boolalg.BooleanAtom, sympy.Symbol, sympy.Number, sympy.NumberSymbol, Str),
    *(Builtin, Callee, sympy.Tuple),
)


def check_vocabulary(expression: Basic) -> None:
    """Raise unless every part of the expression can be compiled."""
    for part in sympy.preorder_traversal(expression):
        if part is sympy.nan or part is sympy.zoo or part is sympy.I:
            raise RuleError(
                f"`{expression}` is not a real number. Look for a division by zero, or a root or "
                "logarithm of a negative constant."
            )
        if isinstance(part, sympy.Derivative | sympy.Integral | sympy.Sum | sympy.Product):
            raise RuleError(f"`{part}` is unevaluated. Call `.doit()`, or write it out.")
        if not isinstance(part, FUNCTIONS + _STRUCTURE):
            raise RuleError(
                f"unknown function `{type(part).__name__}`. Write it with arithmetic, `sqrt`, "
                f"`where`, reductions and: {', '.join(f.__name__ for f in FUNCTIONS)}."
            )
