"""The functions of a rule that work on whole matrices. torch runs them between fused stages."""

import dis
from collections.abc import Callable, Sequence
from contextlib import suppress
from contextvars import Context
from functools import partial
from importlib import import_module
from types import CellType, FunctionType
from typing import Any

from sympy import Basic, Expr, Tuple
from sympy.core.symbol import Str

from . import nodes
from .errors import RuleError
from .functions import current_tracer
from .shapes import read_sizes
from .tracing.operands import as_expression

PRECISIONS = ("bfloat16", "float16", "float32", "float64")


def matmul(a: Any, b: Any, precision: str | None = None) -> Expr:
    """The product `a @ b`. With a `precision`, the factors and the result are rounded to it."""
    if precision is not None and precision not in PRECISIONS:
        raise RuleError(f"`precision` is one of {', '.join(PRECISIONS)}, got {precision!r}.")
    return nodes.Matmul(as_expression(a), as_expression(b), Str(precision or ""))


def transpose(x: Any) -> Expr:
    """`x.T`, which is `x` with its last two axes swapped."""
    return nodes.Transpose(as_expression(x))


def reshape(x: Any, shape: Sequence[int]) -> Expr:
    """The same values in row-major order, in another shape. One size may be -1."""
    return nodes.Reshape(as_expression(x), Tuple(*read_sizes(shape, least=-1)))


def call(
    function: Callable[..., Any], /, *operands: Any, shape: Any = None, **keywords: Any
) -> Any:
    """Call a torch function on one parameter's values, with these plain keywords.

    Every operand arrives as a tensor: an int as int64, a condition as bool, another scalar as
    float64, and an array in the elements' type. `shape` is that of the result, or a list of shapes
    for several. Without it, the function is tried on tensors that have shapes and no values.
    """
    if not callable(function) or not operands:
        raise RuleError("`call` takes a function and its operands: `call(torch.tril, x)`.")
    for name in (name for name, value in keywords.items() if _is_symbolic(value)):
        raise RuleError(f"`{name}=` must be a plain value. Pass a rule's values by position.")
    function = _frozen(partial(function, **keywords) if keywords else function, {})
    args = list(map(as_expression, operands))
    for number in (x for x in args if x.is_Integer and abs(x.p) > 2**53):
        raise RuleError(f"{number} is too large for an operand. Bind it with `functools.partial`.")
    if shape is None:
        shape = _found_shape(function, args)
    has_many = isinstance(shape, list) and any(isinstance(s, Sequence) for s in shape)
    callee = nodes.Callee(function, tuple(map(read_sizes, shape if has_many else [shape])))
    results = tuple(nodes.Call(callee, n, *args) for n in range(len(callee.shapes)))
    return results if has_many else results[0]


def _is_symbolic(value: Any) -> bool:
    return isinstance(value, Basic) or (
        isinstance(value, list | tuple) and any(map(_is_symbolic, value))
    )


def _found_shape(function: Callable[..., Any], operands: list[Expr]) -> Any:
    """torch is loaded only here, for a function that needs it anyway."""
    shapes = current_tracer("call").ask_shapes(operands)

    def tried() -> Any:
        torch = import_module("torch")
        results = function(
            *(
                torch.tensor(int(x))
                if x.is_Integer
                else torch.empty(
                    shape, device="meta", dtype=torch.float32 if isinstance(x, Expr) else torch.bool
                )
                for x, shape in zip(operands, shapes, strict=True)
            )
        )
        return (
            tuple(results.shape) if torch.is_tensor(results) else [tuple(x.shape) for x in results]
        )

    try:
        return Context().run(tried)  # Outside the trace, as torch has its own use for SymPy.
    except Exception as error:
        reason = str(error).partition("\n")[0]
        problem = RuleError(
            f"`call` could not find its result's shape from {list(map(list, shapes))} alone "
            f"({reason}). If those shapes are right, give `shape=`."
        )
        problem.depends_on_shape = True  # Such as an inverse, tried on the example's oblong shape.
        raise problem from error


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
