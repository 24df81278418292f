"""Evaluate a rule's SymPy equations to many digits, with no help from the compiler.

Values are NumPy arrays of mpmath numbers, one for each tensor. Their range is far wider than any
float's, but they give infinity or NaN where floats do for other reasons.
"""

import operator
from collections.abc import Callable, Sequence
from functools import cache, partial, reduce
from typing import Any

import mpmath  # type: ignore[import-untyped, unused-ignore]
import numpy as np
import sympy
import torch
from sympy import Basic, Symbol
from sympy.codegen import cfunctions
from sympy.logic import boolalg

from symstep.codegen.state import FLAG_SUFFIX
from symstep.rules.language import Trace, nodes, shapes
from symstep.rules.language.trace import MODEL_STEP_KEY, STEP_KEY
from symstep.runtime.backends.torch import linalg
from symstep.runtime.backends.torch.pure import Job

Values = list[Any]
DIGITS = 50
_LARGEST = mpmath.mpf(10) ** 1000
"""Without a limit, `exp(exp(1e15))` would fill the memory."""


def _extreme(choose: Any) -> Callable[..., Any]:
    return lambda *xs: mpmath.nan if any(map(mpmath.isnan, xs)) else choose(xs)


def _power(x: Any, y: Any) -> Any:
    return mpmath.inf if x == 0 and y < 0 else mpmath.mpf(1) if y == 0 else x**y


_FUNCTIONS: dict[type, Callable[..., Any]] = {
    sympy.Add: lambda *xs: reduce(operator.add, xs),
    sympy.Mul: lambda *xs: reduce(operator.mul, xs),
    sympy.Pow: _power,
    sympy.Max: _extreme(max),
    sympy.Min: _extreme(min),
    sympy.Heaviside: lambda x, at_zero: at_zero if x == 0 else (mpmath.sign(x) + 1) / 2,
    sympy.Lt: operator.lt,
    sympy.Le: operator.le,
    sympy.Gt: operator.gt,
    sympy.Ge: operator.ge,
    sympy.Eq: operator.eq,
    sympy.Ne: operator.ne,
    boolalg.And: lambda *xs: all(xs),
    boolalg.Or: lambda *xs: any(xs),
    boolalg.Xor: lambda *xs: sum(map(bool, xs)) % 2,
    boolalg.Not: operator.not_,
    boolalg.ITE: lambda condition, a, b: a if condition else b,
    cfunctions.exp2: lambda x: 2**x,
    nodes.Opaque: operator.pos,
    sympy.UnevaluatedExpr: operator.pos,
}


def from_tensor(x: Any) -> Any:
    return _map(
        mpmath.mpf, np.array(torch.as_tensor(x, dtype=torch.float64).tolist(), dtype=object)
    )


def to_tensor(x: Any) -> torch.Tensor:
    return torch.tensor(np.array(x, dtype=np.float64), device="cpu")


def evaluate(
    jobs: Sequence[Job], given: Callable[[Basic], Values]
) -> dict[Symbol, list[torch.Tensor]]:
    """Each symbol's value in one step of jobs that share a trace, rounded at last to float64.

    Noise and decompositions are `given`, as a step is free to choose them.
    """
    trace = jobs[0].trace
    with mpmath.workdps(DIGITS):
        evaluation = _Evaluation(trace, jobs, given)
        symbols = [a.symbol for a in trace.assignments] + [v.final for v in trace.state]
        return {s: list(map(to_tensor, evaluation.of(s))) for s in symbols}


class _Evaluation:
    def __init__(self, trace: Trace, jobs: Sequence[Job], given: Callable[[Basic], Values]) -> None:
        self._count, self._given = len(jobs), given
        self._epsilon = torch.finfo(getattr(torch, jobs[0].signature.weight)).eps
        self._states = states = [job.full_state() for job in jobs]
        self._definitions = {a.symbol: a.value for a in trace.assignments}
        self._variables = {variable.previous: variable for variable in trace.state}
        columns: dict[Basic, list[Any]] = {
            trace.weight: [job.weight for job in jobs],
            trace.gradient: [job.gradient for job in jobs],
            trace.step: [state[STEP_KEY] + 1 for state in states],
            trace.model_step: [state.get(MODEL_STEP_KEY, 0) + 1 for state in states],
        }
        for n, symbol in enumerate(trace.hyperparameters):
            columns[symbol] = [job.numbers[n] for job in jobs]
        for v in trace.state:
            columns[v.is_first] = [1 - state.get(v.name + FLAG_SUFFIX, 1) for state in states]
        self._known = {symbol: list(map(from_tensor, xs)) for symbol, xs in columns.items()}

    def of(self, e: Basic) -> Values:
        if e not in self._known:
            self._known[e] = [np.asarray(x, dtype=object) for x in self._compute(e)]
        return self._known[e]

    def _each(self, function: Callable[..., Any], *args: Basic) -> Values:
        return list(map(function, *map(self.of, args)))

    def _compute(self, e: Basic) -> Values:
        match e:
            case Symbol() if e in self._definitions:
                return self.of(self._definitions[e])
            case Symbol():
                v = self._variables[e]
                stored = [from_tensor(state[v.name]) for state in self._states]
                return list(map(_where, self.of(v.is_first), self.of(v.initial), stored))
            case boolalg.BooleanAtom():
                return [mpmath.mpf(bool(e))] * self._count
            case sympy.Number() | sympy.NumberSymbol():
                return [mpmath.mpf(e.evalf(DIGITS) if e.is_finite else float(e))] * self._count
            case nodes.Epsilon():
                return [mpmath.mpf(self._epsilon)] * self._count
            case nodes.Noise():
                return list(map(from_tensor, self._given(e)))
            case nodes.Linalg() if e.name in shapes.DECOMPOSITIONS:
                return list(map(from_tensor, self._given(e)))
            case nodes.Linalg():
                return self._each(partial(_linalg, e), *e.operands)
            case sympy.Piecewise():
                result = [mpmath.nan] * self._count
                for value, condition in reversed(e.args):
                    result = list(map(_where, self.of(condition), self.of(value), result))
                return result
            case nodes.Reduction():
                return self._reduce(e)
            case nodes.Numel():
                return self._each(lambda x: mpmath.mpf(x.size), e.args[0])
            case nodes.Size():
                return self._each(
                    lambda x: mpmath.mpf(x.shape[e.args[1]] if x.ndim else 1), e.args[0]
                )
            case nodes.Matmul():
                return self._each(np.matmul, *e.args[:2])
            case nodes.Transpose():
                return self._each(lambda x: x.swapaxes(-1, -2), e.args[0])
            case nodes.Reshape():
                return self._each(lambda x: x.reshape(list(map(int, e.args[1]))), e.args[0])
            case nodes.Call():
                return list(map(from_tensor, self._results(e)))
        function = _FUNCTIONS.get(type(e)) or _named(e.func, len(e.args))
        return self._each(lambda *xs: _map(function, *xs), *e.args)

    def _results(self, e: nodes.Call) -> list[torch.Tensor]:
        return list(map(partial(_call, e), *map(self._operands, e.args[2:])))

    def _operands(self, e: Basic) -> list[torch.Tensor]:
        """An operand of `call` in the type that the function gets, but float64 for float32."""
        dtype = torch.int64 if e.is_Integer else torch.float64
        while e in self._definitions:
            e = self._definitions[e]
        if isinstance(e, nodes.Call):
            return self._results(e)
        is_condition = isinstance(e, boolalg.Boolean) and not isinstance(e, Symbol)
        if is_condition or any(e is v.is_first for v in self._variables.values()):
            dtype = torch.bool
        return [to_tensor(x).to(dtype) for x in self.of(e)]

    def _reduce(self, e: nodes.Reduction) -> Values:
        values = self.of(e.operand)
        if e.spans_model:
            return [_fold(e, np.concatenate([x.ravel() for x in values]))] * self._count
        return [_fold(e, x) for x in values]


def _fold(e: nodes.Reduction, x: Any) -> Any:
    axes = {} if e.axes is None or not x.ndim else {"axis": e.axes, "keepdims": True}
    if isinstance(e, nodes.Amax | nodes.Amin):
        choose = np.frompyfunc(
            _FUNCTIONS[sympy.Max if isinstance(e, nodes.Amax) else sympy.Min], 2, 1, identity=None
        )
        return choose.reduce(x, **{"axis": None} | axes)
    is_root = isinstance(e, nodes.Norm | nodes.Rms)
    total = np.sum(x * x if is_root else x, **axes)  # type: ignore[call-overload]
    if isinstance(e, nodes.Mean | nodes.Rms):
        total = total / (x.size // np.size(total))
    return _map(mpmath.sqrt, total) if is_root else total


def _linalg(e: nodes.Linalg, *operands: Any) -> Any:
    """In float64."""
    options = shapes.resolve(e.name, [x.shape for x in operands], e.options).options
    results = getattr(linalg, e.name)(*map(to_tensor, operands), **options)
    return from_tensor(results[e.result] if e.has_siblings else results)


def _call(e: nodes.Call, *operands: torch.Tensor) -> torch.Tensor:
    """Run a called function in float64, or in float32 if it holds float32 tensors itself."""
    function = e.args[0].function
    try:
        results = function(*(x.clone() for x in operands))
    except RuntimeError:
        results = function(
            *(x.float() if x.ndim and x.is_floating_point() else x for x in operands)
        )
    result = results if isinstance(results, torch.Tensor) else results[int(e.args[1])]
    return result.double() if result.is_floating_point() else result


@cache
def _named(function: Any, count: int) -> Callable[..., Any]:
    """A function by mpmath's of the same name, or else by the formula that SymPy expands it to."""
    applied = function(*(symbols := sympy.symbols(f"x:{count}")))
    formula = applied if hasattr(mpmath, function.__name__) else sympy.expand_func(applied)
    return sympy.lambdify(symbols, formula, "mpmath")


def _where(condition: Any, a: Any, b: Any) -> Any:
    return np.where(np.asarray(condition).astype(bool), a, b)


def _map(function: Callable[..., Any], *arrays: Any) -> Any:
    def real(*xs: Any) -> Any:
        try:
            result = function(*xs)
        except (ZeroDivisionError, ValueError, OverflowError):
            return mpmath.nan
        if isinstance(result, mpmath.mpc):
            return mpmath.nan
        result = mpmath.mpf(result)
        return result * mpmath.inf if abs(result) > _LARGEST else result

    with np.errstate(all="ignore"):
        return np.asarray(np.frompyfunc(real, len(arrays), 1)(*arrays), dtype=object)
