"""Bounds on a rule's values that hold on every step, for any weights and gradients.

They hold while each hyperparameter stays in its band. Conditions are never decided, so the bounds
cover every arm of a choice.
"""

import math
from bisect import bisect_left, bisect_right
from collections.abc import Callable, Iterable, Sequence
from functools import cached_property, reduce
from math import inf
from operator import add, mul, or_
from typing import Any, NamedTuple

import sympy
from sympy import Basic

from symstep.rules.language import Trace, nodes
from symstep.rules.language.trace import StateVariable

from .dependence import CHOICES, CONDITIONS, PASSING, Sources, operands_of
from .intervals import ANY, NONNEGATIVE, ONE, UNIT, ZERO, Interval, hull

Bands = tuple[Interval, ...]
"""Where each hyperparameter lies, in the order of `Trace.hyperparameters`."""

_MARGIN = 2.0**-24
"""A decay that is nearer to 1 than this is 1 in float32."""
_EDGES = (-inf, _MARGIN - 1, 0.0, _MARGIN, 1 - _MARGIN, 1.0, 1 / _MARGIN, inf)
_BANDS = tuple(map(Interval, _EDGES, _EDGES[1:]))
FRACTION = Interval(_MARGIN, 1 - _MARGIN)

_COUNT = Interval(1.0, inf)
_RISING: dict[str, Callable[[float], float]] = {
    "exp": math.exp,
    "expm1": math.expm1,
    "exp2": math.exp2,
    "log": lambda x: math.log(x) if x > 0 else -inf,
    "log2": lambda x: math.log2(x) if x > 0 else -inf,
    "log10": lambda x: math.log10(x) if x > 0 else -inf,
    "log1p": lambda x: math.log1p(x) if x > -1 else -inf,
    "sign": lambda x: (x > 0) - (x < 0),
    "floor": lambda x: x if math.isinf(x) else float(math.floor(x)),
    "ceiling": lambda x: x if math.isinf(x) else float(math.ceil(x)),
    **{name: getattr(math, name) for name in ("tanh", "atan", "erf", "sinh", "asinh")},
}
_RANGES = {
    **dict.fromkeys(("sin", "cos", "sinc"), Interval(-1.0, 1.0)),
    **dict.fromkeys(("frac", "sech", "Uniform", "Epsilon"), UNIT),
    **dict.fromkeys(("hypot", "erfc", "acos", "acosh", "Norm", "Rms"), NONNEGATIVE),
    **dict.fromkeys(("cosh", "Numel", "Size"), _COUNT),
}


def bands_of(numbers: Iterable[Any]) -> Bands:
    """The host does not see a step input or a tensor on a device, so those could be anything."""
    return tuple(_band(x.item() if getattr(x, "is_cpu", False) else x) for x in numbers)


def _band(x: Any) -> Interval:
    """The range that holds a value. [0, 1] includes its ends."""
    if not (isinstance(x, float | int) and math.isfinite(x)):
        return ANY
    return _BANDS[(bisect_left if x > 0 else bisect_right)(_EDGES, x) - 1]


class _Line(NamedTuple):
    """A value as `slope * previous + rest`, for one state. Neither part depends on that state,
    except through conditions. With a slope of `ANY`, the value may depend on it in any way.
    """

    slope: Interval
    rest: Interval


class Bounds:
    """Signs of state are proved by induction: assume them all, and drop each that a step breaks."""

    def __init__(self, trace: Trace, bands: Bands) -> None:
        self._trace, self._bands, self._sources = trace, bands, Sources(trace, operands_of)
        self._equations = {a.symbol: a.value for a in trace.assignments}
        given = dict(zip(trace.hyperparameters, bands, strict=True))
        given |= {trace.weight: ANY, trace.gradient: ANY}
        given |= dict.fromkeys((trace.step, trace.model_step), _COUNT)
        given |= {variable.is_first: UNIT for variable in trace.state}
        self.nonnegative = set(trace.state)
        while True:
            assumed = {
                v.previous: NONNEGATIVE if v in self.nonnegative else ANY for v in trace.state
            }
            self._step(given | assumed)
            broken = {
                v for v in self.nonnegative if (self.of(v.final) | self.of(v.initial)).low < 0
            }
            if not broken:
                break
            self.nonnegative -= broken

    def of(self, x: Basic) -> Interval:
        if x not in self._known:
            self._known[x] = self._bound(x)
        return self._known[x]

    def retention(self, variable: StateVariable) -> float:
        """The most of its own previous value that a state can keep in one step.

        A pause that hyperparameters call, as in `where(lr > 0, new, old)`, does not count. The
        whole tensor is stored again as it was, so there is nothing new to round.
        """
        value = self._equations.get(variable.final, variable.final)
        arms = [value]
        if value.is_Piecewise and all(
            arm.cond.free_symbols <= self._settings for arm in value.args
        ):
            arms = [arm for arm in operands_of(value) if arm != variable.previous]
        return max((abs(self._line(arm, variable).slope).high for arm in arms), default=1.0)

    @cached_property
    def _settings(self) -> set[Basic]:
        """The hyperparameters, and the equations that read nothing else."""
        found = set(self._trace.hyperparameters)
        for symbol, value in self._equations.items():
            if value.free_symbols <= found:
                found.add(symbol)
        return found

    @cached_property
    def _in_any_group(self) -> "Bounds":
        """A model reduction also takes in groups that have other hyperparameters."""
        return Bounds(self._trace, (ANY,) * len(self._bands))

    def _step(self, given: dict[Basic, Interval]) -> None:
        self._known = given
        self._lines = {(v.previous, v.name): _Line(ONE, ZERO) for v in self._trace.state}
        for symbol, value in self._equations.items():
            bound = self.of(value)
            for v in (v for v in self._trace.state if v.name in self._sources.of(value)):
                # This sees that `v + c * (x - v)` is `(1 - c) * v + c * x`.
                slope, rest = self._lines[symbol, v.name] = self._line(value, v)
                bound &= slope * self.of(v.previous) + rest
            self._known[symbol] = bound

    def _bound(self, x: Basic) -> Interval:
        if x.is_Number or x.is_NumberSymbol:
            return hull(float(x))
        if isinstance(x, CONDITIONS):
            return UNIT
        if (name := type(x).__name__) in _RANGES:
            return _RANGES[name]
        if isinstance(x, sympy.Mul):
            return self._product(x.args)
        if isinstance(x, nodes.Reduction) and x.spans_model and set(self._bands) - {ANY}:
            return self._in_any_group.of(x)
        args = list(map(self.of, operands_of(x)))
        match x:
            case sympy.Add():
                return reduce(add, args)
            case sympy.Pow():
                return args[0] ** args[1]
            case sympy.Abs():
                return abs(args[0])
            case sympy.Max() | sympy.Min():
                pick = max if isinstance(x, sympy.Max) else min
                return Interval(pick(a.low for a in args), pick(a.high for a in args))
            case sympy.Piecewise():
                return reduce(or_, args)
            case sympy.Heaviside():
                return UNIT | args[1]
            case sympy.Mod():
                return ZERO | args[1]
            case nodes.Total():
                return args[0] * NONNEGATIVE
        if isinstance(x, nodes.Mean | nodes.Amax | nodes.Amin | PASSING):
            return args[0]
        return _rising(_RISING[name], args[0]) if name in _RISING else ANY

    def _product(self, factors: Sequence[Basic]) -> Interval:
        """A ratio such as `t / (t + 1)` is at most 1, which its parts alone do not show."""
        bound = reduce(mul, map(self.of, factors), ONE)
        for below in (x for x in factors if x.is_Pow and x.exp is sympy.S.NegativeOne):
            for above in (x for x in factors if x is not below and self.of(x).low >= 0):
                if self._is_at_most(above, below.base):
                    others = (self.of(x) for x in factors if x is not above and x is not below)
                    bound &= reduce(mul, others, UNIT)
        return bound

    def _is_at_most(self, a: Basic, b: Basic) -> bool:
        """Shared terms cancel, and a power of a fraction falls as its exponent rises."""
        left, right = (sympy.Add.make_args(self._equations.get(x, x)) for x in (a, b))
        left, right = [x for x in left if x not in right], [x for x in right if x not in left]
        if len(left) == len(right) == 1 and left[0].is_Mul and right[0].is_Mul:
            (c, x), (d, y) = left[0].as_coeff_Mul(), right[0].as_coeff_Mul()
            is_alike = c == d and float(c) < 0 and x.is_Pow and y.is_Pow and x.base == y.base
            if is_alike and self.of(x.base) | UNIT == UNIT:
                return self._is_at_most(x.exp, y.exp)
        most, least = (reduce(add, map(self.of, side), ZERO) for side in (left, right))
        return most.high <= least.low

    def _line(self, x: Basic, variable: StateVariable) -> _Line:
        if (x, variable.name) in self._lines:
            return self._lines[x, variable.name]
        args = operands_of(x)
        varying = [arg for arg in args if variable.name in self._sources.of(arg)]
        if not varying or isinstance(x, CONDITIONS):
            return _Line(ZERO, self.of(x))
        if isinstance(x, sympy.Add | CHOICES):
            lines, join = [self._line(arg, variable) for arg in args], add if x.is_Add else or_
            return _Line(*(reduce(join, parts) for parts in zip(*lines, strict=True)))
        if isinstance(x, sympy.Mul | sympy.Abs | PASSING) and len(varying) == 1:
            factor = self._product([arg for arg in args if arg is not varying[0]])
            factor = Interval(-1.0, 1.0) if isinstance(x, sympy.Abs) else factor
            return _Line(*(factor * part for part in self._line(varying[0], variable)))
        return _Line(ANY, ANY)


def _rising(function: Callable[[float], float], x: Interval) -> Interval:
    def at(end: float) -> float:
        try:
            return function(end)
        except OverflowError:
            return math.copysign(inf, end)

    return hull(at(x.low), at(x.high))
