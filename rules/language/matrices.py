"""The functions of a rule that work on whole matrices. torch runs them between fused stages."""

import dis
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from types import CellType, FunctionType
from typing import Any

from sympy import Expr, Tuple
from sympy.core.symbol import Str

from . import nodes
from .errors import RuleError
from .tracing.operands import as_expression

PRECISIONS = ("bfloat16", "float16", "float32", "float64")


def matmul(a: Any, b: Any, precision: str | None = None) -> Expr:
    """The matrix product. With a `precision`, the factors and the result are rounded to it."""
    if precision is not None and precision not in PRECISIONS:
        raise RuleError(f"`precision` is one of {', '.join(PRECISIONS)}, got {precision!r}.")
    return nodes.Matmul(as_expression(a), as_expression(b), Str(precision or ""))


def transpose(x: Any) -> Expr:
    """`x` with its last two axes swapped."""
    return nodes.Transpose(as_expression(x))


def reshape(x: Any, shape: Sequence[int]) -> Expr:
    """The same values in row-major order, in another shape. One size may be -1."""
    return nodes.Reshape(as_expression(x), Tuple(*_sizes(shape, least=-1)))


def call(function: Callable[..., Any], *operands: Any, shape: Any) -> Any:
    """Call a torch function on one parameter's values.

    Every operand arrives as a tensor: an int as int64, a condition as bool, another scalar as
    float64, and an array in the elements' type.
    `shape` is that of the result. Give a list of shapes for a function that returns several.
    """
    if not callable(function) or not operands:
        raise RuleError("`call` takes a function and its operands: `call(fn, x, shape=(n, n))`.")
    has_many = isinstance(shape, list) and any(isinstance(s, Sequence) for s in shape)
    callee = nodes.Callee(_frozen(function, {}), tuple(map(_sizes, shape if has_many else [shape])))
    args = list(map(as_expression, operands))
    for number in (x for x in args if x.is_Integer and abs(x.p) > 2**53):
        raise RuleError(f"{number} is too large for an operand. Bind it with `functools.partial`.")
    results = tuple(nodes.Call(callee, n, *args) for n in range(len(callee.shapes)))
    return results if has_many else results[0]


def _frozen(value: Any, copies: dict[Any, Any]) -> Any:
    """A function with the values that it closes over now. It runs later, when a loop has ended."""
    if type(value) is partial:
        inner = _frozen(value.func, copies)
        return value if inner is value.func else partial(inner, *value.args, **value.keywords)
    is_closure = isinstance(value, FunctionType) and value.__closure__
    if not is_closure or (value.__module__ or "").partition(".")[0] == "torch":
        return value
    if value not in copies:
        code = value.__code__
        assigned = {x.argval for x in dis.get_instructions(code) if x.opname == "STORE_DEREF"}
        cells, fresh = dict(zip(code.co_freevars, value.__closure__, strict=True)), []
        for name in cells.keys() - assigned:
            with suppress(ValueError):  # A variable that has no value yet stays shared.
                cells[name] = CellType(cells[name].cell_contents)
                fresh.append(cells[name])
        parts = value.__globals__, value.__name__, value.__defaults__, tuple(cells.values())
        copies[value] = copy = FunctionType(code, *parts)
        copy.__kwdefaults__, copy.__dict__ = value.__kwdefaults__, value.__dict__
        for cell in fresh:
            cell.cell_contents = _frozen(cell.cell_contents, copies)
    return copies[value]


def _sizes(shape: Any, least: int = 0) -> tuple[int, ...]:
    if isinstance(shape, Sequence) and all(type(n) is int and n >= least for n in shape):
        return tuple(shape)
    raise RuleError(f"a shape is a tuple of plain ints, such as `w.shape`, got {shape!r}.")
