"""The functions of a rule that work on whole matrices. torch runs them between fused stages."""

from collections.abc import Callable, Sequence
from typing import Any

from sympy import Expr, Tuple
from sympy.core.symbol import Str

from . import nodes
from .errors import RuleError
from .operands import as_expression

PRECISIONS = ("bfloat16", "float16", "float32", "float64")


def matmul(a: Any, b: Any, precision: str | None = None) -> Expr:
    """The matrix product. With a `precision`, the factors and the result are rounded to it."""
    if precision is not None and precision not in PRECISIONS:
        raise RuleError(f"`precision` is one of {', '.join(PRECISIONS)}, got {precision!r}.")
    return nodes.Matmul(as_expression(a), as_expression(b), Str(precision or ""))


def transpose(x: Any) -> Expr:
    """Swap the last two axes."""
    return nodes.Transpose(as_expression(x))


def reshape(x: Any, shape: Sequence[int]) -> Expr:
    """The same values in row-major order, in another shape. One size may be -1."""
    return nodes.Reshape(as_expression(x), Tuple(*_sizes(shape, least=-1)))


def call(function: Callable[..., Any], *operands: Any, shape: Any) -> Any:
    """Call a torch function on one parameter's values. Numbers arrive as tensors.

    `shape` is that of the result. Give a list of shapes for a function that returns several.
    """
    if not callable(function) or not operands:
        raise RuleError("`call` takes a function and its operands: `call(fn, x, shape=(n, n))`.")
    has_many = isinstance(shape, list) and any(isinstance(s, Sequence) for s in shape)
    callee = nodes.Callee(function, tuple(map(_sizes, shape if has_many else [shape])))
    args = list(map(as_expression, operands))
    results = tuple(nodes.Call(callee, n, *args) for n in range(len(callee.shapes)))
    return results if has_many else results[0]


def _sizes(shape: Any, least: int = 0) -> tuple[int, ...]:
    if isinstance(shape, Sequence) and all(type(n) is int and n >= least for n in shape):
        return tuple(shape)
    raise RuleError(f"a shape is a tuple of plain ints, such as `w.shape`, got {shape!r}.")
