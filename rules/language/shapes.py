"""The shapes that the matrix functions give, and their objections to the shapes that they get."""

from collections.abc import Callable, Sequence
from itertools import zip_longest
from math import prod
from numbers import Integral
from typing import Any, NamedTuple

from .errors import RuleError
from .trace import Shape


class Resolved(NamedTuple):
    """An operation on operands of known shapes."""

    shapes: list[Shape]
    options: dict[str, Any]
    """As the function that runs it takes them. Axes count from the end, past any stacking."""


def is_integer(x: Any) -> bool:
    return isinstance(x, Integral) and not isinstance(x, bool)


def read_sizes(shape: Any, least: int = 0) -> Shape:
    if isinstance(shape, Sequence) and all(type(n) is int and n >= least for n in shape):
        return tuple(shape)
    raise RuleError(f"a shape is a tuple of plain ints, such as `w.shape`, got {shape!r}.")


def broadcast(*shapes: Shape) -> Shape:
    sizes = [set(column) - {1} for column in zip_longest(*map(reversed, shapes), fillvalue=1)]
    if any(len(column) > 1 for column in sizes):
        raise RuleError(f"the shapes {_listed(shapes)} do not broadcast.")
    return tuple(min(column, default=1) for column in reversed(sizes))


def of_product(a: Shape, b: Shape) -> Shape:
    """As in torch, a vector is a row on the left and a column on the right."""
    if not (a and b) or a[-1] != b[max(-2, -len(b))]:
        raise RuleError(
            f"`matmul` cannot multiply {list(a)} by {list(b)}. Use `reshape` or "
            f"`transpose`, or give this parameter another rule.{_unstarted(a, b)}"
        )
    return (*broadcast(a[:-2], b[:-2]), *a[-2:-1], *b[1:][-1:])


def of_transpose(x: Shape) -> Shape:
    if len(x) < 2:
        raise RuleError(f"`transpose` needs a matrix, got the shape {list(x)}.{_unstarted(x)}")
    return (*x[:-2], x[-1], x[-2])


def of_reshape(x: Shape, wanted: Sequence[int]) -> Shape:
    known = prod(n for n in wanted if n >= 0)
    shape = tuple(prod(x) // max(1, known) if n < 0 else n for n in wanted)
    if prod(shape) != prod(x) or wanted.count(-1) > 1:
        raise RuleError(f"`reshape` cannot make {list(wanted)} from {list(x)}.")
    return shape


def resolve(name: str, operands: Sequence[Shape], options: dict[str, Any]) -> Resolved:
    """For one of `OPERATIONS`."""
    try:
        shapes, changed = OPERATIONS[name](*operands, **options)
    except _Misfit as error:
        spelled = {"whole_power": "`matrix_power`", "sliced": "the subscript"}.get(
            name, f"`{name}`"
        )
        problem = f"{spelled} needs {error}, got {_listed(operands)}."
        raise RuleError(problem + _unstarted(operands[0])) from None
    return Resolved(shapes, options | changed)


DIAG_NEEDS = (
    "one vector or square matrices (for a column write `x * eye(n)`, and for a batch of vectors "
    "`x[..., None] * eye(n)`)"
)
Found = tuple[list[Shape], dict[str, Any]]


class _Misfit(Exception): ...


def _listed(shapes: Sequence[Shape]) -> str:
    return " and ".join(str(list(shape)) for shape in shapes)


def _unstarted(*shapes: Shape) -> str:
    advice = " State is one number until it has a shape: give it one with `s.init(x=zeros(shape))`."
    return "" if all(shapes) else advice


def _require(condition: bool, what: str) -> None:
    if not condition:
        raise _Misfit(what)


def _square(x: Shape) -> Shape:
    _require(len(x) > 1 and x[-1] == x[-2], "a square matrix")
    return x


def _matrix(x: Shape) -> tuple[Shape, int, int]:
    _require(len(x) > 1, "a matrix")
    return x[:-2], x[-2], x[-1]


def _axis(x: Shape, axis: int) -> int:
    _require(-len(x) <= axis < len(x), f"an axis {axis}")
    return axis % len(x) - len(x)


def _with(x: Shape, axis: int, size: int) -> Shape:
    return tuple(size if a == axis else n for a, n in enumerate(x, -len(x)))


def _trace(x: Shape) -> Found:
    batch = _square(x)[:-2]
    return [(*batch, 1, 1) if batch else ()], {"keeps": bool(batch)}


def _diag(x: Shape) -> Found:
    _require(len(x) == 1 or (len(x) > 1 and x[-1] == x[-2]), DIAG_NEEDS)
    return [x * 2 if len(x) == 1 else x[:-1]], {"embeds": len(x) == 1}


def _triu(x: Shape, diagonal: int) -> Found:
    _matrix(x)
    return [x], {}


def _matrix_power(x: Shape, power: Shape) -> Found:
    _require(not power, "one number as the power")
    return [_square(x)], {}


def _qr(x: Shape) -> Found:
    batch, m, n = _matrix(x)
    return [(*batch, m, min(m, n)), (*batch, min(m, n), n)], {}


def _svd(x: Shape) -> Found:
    (u, vt), _ = _qr(x)
    return [u, vt[:-1], vt], {}


def _solve(a: Shape, b: Shape, upper: bool, left: bool) -> Found:
    batch, m, n = _matrix(b)
    _require(a[-2:] == (m if left else n,) * 2, f"a square matrix for the {_SIDES[left]}")
    return [(*broadcast(a[:-2], batch), m, n)], {}


def _permute(x: Shape, axes: tuple[int, ...]) -> Found:
    axes = tuple(_axis(x, axis) for axis in axes)
    _require(sorted(axes) == list(range(-len(x), 0)), "each axis once")
    return [tuple(x[axis] for axis in axes)], {"axes": axes}


def _concat(*parts: Shape, axis: int) -> Found:
    last = _axis(parts[0], axis)
    _require(len({_with(x, last, 0) for x in parts}) == 1, f"equal sizes except on axis {axis}")
    return [_with(parts[0], last, sum(x[last] for x in parts))], {"axis": last}


def _topk(x: Shape, k: int, axis: int) -> Found:
    _require(k <= x[_axis(x, axis)], f"at least {k} values along axis {axis}")
    return [_with(x, _axis(x, axis), k)] * 2, {"axis": _axis(x, axis)}


def _gather(x: Shape, indices: Shape, axis: int) -> Found:
    _require(len(x) == len(indices), "as many axes in the values as in the indices")
    last = _axis(x, axis)
    others = zip(_with(x, last, 1), indices, strict=True)
    _require(all(m == n or 1 in (m, n) for m, n in others), f"equal sizes except on axis {axis}")
    _require(x[last] > 0 or not indices[last], "values to take")
    return [broadcast(_with(x, last, 1), indices)], {"axis": last}


def _scatter(values: Shape, indices: Shape, size: int, axis: int) -> Found:
    _require(len(values) in (0, len(indices)), "one value, or as many axes as in the indices")
    last = _axis(indices, axis)
    return [_with(broadcast(values, indices), last, size)], {"axis": last}


def _quantile(x: Shape, q: Shape, axis: int | None) -> Found:
    _require(not q, "one number as the share")
    if axis is None:
        return [()], {"rank": len(x)}
    return [_with(x, _axis(x, axis), 1)], {"axis": _axis(x, axis)}


def _sliced(x: Shape, index: tuple[Any, ...]) -> Found:
    """An entry is an int, a slice's three fields, None or "...". Slices become ranges' fields."""
    missing = len(x) - sum(entry not in (None, "...") for entry in index)
    _require(missing >= 0, f"{len(x) - missing} axes")
    at = index.index("...") if "..." in index else len(index)
    sizes, shape = iter(x), []
    entries: list[Any] = []
    for entry in (*index[:at], *[(None, None, None)] * missing, *index[at + 1 :]):
        size = 1 if entry is None else next(sizes)
        if isinstance(entry, tuple):
            entry = slice(*entry).indices(size)
            shape.append(len(range(*entry)))
        elif entry is None:
            shape.append(1)
        else:
            _require(-size <= entry < size, f"an axis that is long enough for the index {entry}")
        entries.append(entry)
    return [tuple(shape)], {"index": tuple(entries)}


_SIDES = "columns", "rows"
OPERATIONS: dict[str, Callable[..., Found]] = {
    "eye": lambda step, n: ([(n, n)], {}),
    "zeros": lambda step, to: ([to], {}),
    "trace": _trace,
    "diag": _diag,
    "triu": _triu,
    "whole_power": lambda x, power: ([_square(x)], {}),
    "matrix_power": _matrix_power,
    "eigh": lambda x: ([_square(x)[:-1], x], {}),
    "qr": _qr,
    "svd": _svd,
    "solve_triangular": _solve,
    "permute": _permute,
    "concat": _concat,
    "topk": _topk,
    "gather": _gather,
    "scatter": _scatter,
    "quantile": _quantile,
    "sliced": _sliced,
}
"""By the names of the functions in the torch back end's `linalg.py` that run them."""
DECOMPOSITIONS = ("eigh", "qr", "svd")
"""Those whose vectors are in part a free choice."""
SENSITIVE = (*DECOMPOSITIONS, "matrix_power", "solve_triangular")
"""Those that may magnify a small error in an operand without limit."""
