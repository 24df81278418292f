"""Linear algebra in a rule. It acts on the last two axes, and leading axes are a batch."""

from collections.abc import Sequence
from typing import Any

from sympy import Expr

from . import nodes
from .errors import RuleError
from .functions import current_tracer
from .shapes import is_integer, read_sizes
from .tracing.operands import as_expression


def eye(n: int) -> Expr:
    """The identity matrix with `n` rows."""
    return nodes.apply("eye", current_tracer("eye").step, n=_count("eye", n))


def zeros(shape: Sequence[int]) -> Expr:
    """Zeros that keep their shape, as for the start of state. SymPy would make `0 * g` a number."""
    return nodes.apply("zeros", current_tracer("zeros").step, to=read_sizes(shape))


def trace(x: Any) -> Expr:
    """The sum of the diagonal. For a batch the last two axes stay, with a size of 1."""
    return _apply("trace", x)


def diag(x: Any) -> Expr:
    """A vector as a diagonal matrix, or the diagonal of each square matrix as a vector."""
    return _apply("diag", x)


def triu(x: Any, diagonal: int = 0) -> Expr:
    """`x` with zeros below a diagonal, which is the main one at 0 and the next above at 1."""
    return _apply("triu", x, diagonal=_integer("triu", diagonal))


def matrix_power(x: Any, power: Any) -> Expr:
    """A power of a symmetric matrix. A whole constant from 0 up takes any square one.

    Under a negative power, eigenvalues below the rounding error of the largest count as that much,
    and a zero matrix stays zero. Under a fractional one, negative eigenvalues count as zero.
    """
    if (power := as_expression(power)).is_Number and power >= 0 and float(power).is_integer():
        return _apply("whole_power", x, power=int(power))
    return _apply("matrix_power", x, power)


def eigh(x: Any) -> tuple[Expr, ...]:
    """A symmetric matrix's eigenvalues in ascending order, and its eigenvectors as columns."""
    return _results(2, "eigh", x)


def qr(x: Any) -> tuple[Expr, ...]:
    """The reduced factors `q`, with orthonormal columns, and `r`, which is upper triangular."""
    return _results(2, "qr", x)


def svd(x: Any) -> tuple[Expr, ...]:
    """The reduced factors `u`, `s` and `vt` of `u @ diag(s) @ vt`, with `s` in descending order."""
    return _results(3, "svd", x)


def solve_triangular(a: Any, b: Any, *, upper: bool, left: bool = True) -> Expr:
    """The `x` for which `a @ x = b`, or with `left=False`, `x @ a = b`. One triangle is read."""
    return _apply("solve_triangular", a, b, upper=bool(upper), left=bool(left))


def permute(x: Any, axes: Sequence[int]) -> Expr:
    """`x` with its axes in this order."""
    return _apply("permute", x, axes=tuple(_integer("permute", axis) for axis in axes))


def concat(parts: Sequence[Any], axis: int = 0) -> Expr:
    """The parts, joined along an axis that they all have."""
    if not (isinstance(parts, list | tuple) and parts):
        raise RuleError("`concat` takes a list of values: `concat([a, b], axis=-1)`.")
    return _apply("concat", *parts, axis=_integer("concat", axis))


def topk(x: Any, k: int, axis: int = -1) -> tuple[Expr, ...]:
    """The `k` largest along an axis, descending, and their indices. Ties keep their order."""
    return _results(2, "topk", x, k=_count("topk", k), axis=_integer("topk", axis))


def gather(x: Any, indices: Any, axis: int = -1) -> Expr:
    """The values at some indices along an axis. The other axes broadcast.

    An index that is not a whole number from 0 to the last gives NaN.
    """
    return _apply("gather", x, indices, axis=_integer("gather", axis))


def scatter(values: Any, indices: Any, size: int, axis: int = -1) -> Expr:
    """Zeros with `size` along an axis, and the values at their indices. It undoes `gather`.

    Of equal indices the last counts. One that `gather` would not take makes its whole line NaN.
    """
    options = {"size": _count("scatter", size), "axis": _integer("scatter", axis)}
    return _apply("scatter", values, indices, **options)


def quantile(x: Any, q: Any, over: int | None = None) -> Expr:
    """The interpolated value that a share `q` lies below: of all of `x`, or along an axis."""
    if (q := as_expression(q)).is_Number and not 0 <= float(q) <= 1:
        raise RuleError(f"`quantile` takes a share from 0 to 1, got {q}.")
    return _apply("quantile", x, q, axis=None if over is None else _integer("quantile", over))


def _apply(name: str, *operands: Any, **options: Any) -> Expr:
    return nodes.apply(name, *map(as_expression, operands), **options)


def _results(count: int, name: str, x: Any, **options: Any) -> tuple[Expr, ...]:
    return tuple(_apply(name, x, result=n, **options) for n in range(count))


def _integer(function: str, value: Any) -> int:
    if not is_integer(value):
        raise RuleError(
            f"`{function}` takes a plain int for a size or an axis, got `{value}`. Read it from "
            "`w.shape`, or declare the keyword as `option(8)`."
        )
    return int(value)


def _count(function: str, value: Any) -> int:
    if _integer(function, value) < 0:
        raise RuleError(f"`{function}` takes a size of at least 0, got {value}.")
    return int(value)
