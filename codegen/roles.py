"""What the equations say about each state, which decides whether and how it may be rounded.

They are read as equations on single numbers, with small hyperparameters and late in training.
"""

from enum import StrEnum, auto
from functools import cache

import sympy
from sympy import Basic, Dummy, Float
from sympy.logic.boolalg import BooleanAtom

from symstep.rules.language import Trace, nodes

_HYPERPARAMETER, _STEP, _LARGE = Float(0.01), Float(1e12 + 0.5), Float(1e3)


class Role(StrEnum):
    SIGNED = auto()
    UNSIGNED = auto()
    """Never negative, and under a root or in a denominator."""
    WEIGHTS = "holds weights"
    SUM = "never decays"
    DELICATE = "could make a root's argument negative, or a denominator zero, if rounded"


@cache
def roles_of(trace: Trace) -> dict[str, Role]:
    """A rounding error fades from signed and unsigned state, and stays in the others."""
    roles = dict.fromkeys((variable.name for variable in trace.state), Role.SIGNED)
    unsafely_used = _signs(trace)[2]
    by_weight, by_gradient = _sample(trace, w=1), _sample(trace, g=1)
    for variable in trace.state:
        name, final = variable.name, variable.final
        retained = _sample(trace, kept=name)[final]
        if variable.initial.has(trace.weight) or _exceeds(by_weight[final], by_gradient[final]):
            roles[name] = Role.WEIGHTS
        elif _exceeds(retained, _LARGE * (1 - 1e-9)):
            roles[name] = Role.SUM
        elif name in unsafely_used:
            roles[name] = Role.DELICATE
        elif is_unsigned(trace, name):
            roles[name] = Role.UNSIGNED
    return roles


def is_unsigned(trace: Trace, name: str) -> bool:
    nonnegative, safely_used, _ = _signs(trace)
    return name in nonnegative & safely_used


def _exceeds(a: Basic, b: Basic) -> bool:
    return bool(a.is_Number and b.is_Number and sympy.nan not in (a, b) and abs(a) > abs(b))


def _constants(trace: Trace) -> dict[Basic, Basic]:
    values = dict.fromkeys(trace.hyperparameters, _HYPERPARAMETER)
    values |= {variable.is_first: sympy.false for variable in trace.state}
    return values | {trace.step: _STEP, trace.model_step: _STEP}


def _sample(trace: Trace, w: int = 0, g: int = 0, kept: str = "") -> dict[Basic, Basic]:
    """One step from a state of zeros, in which only `kept` is large."""
    values = _constants(trace) | {trace.weight: Float(w), trace.gradient: Float(g)}
    values |= {v.previous: _LARGE if v.name == kept else Float(0) for v in trace.state}
    for assignment in trace.assignments:
        values[assignment.symbol] = _substitute(_upper_bound(assignment.value), values)
    return values


@cache
def _upper_bound(x: Basic) -> Basic:
    """Every choice falls on its largest arm, so that no clamp or reset hides what state keeps."""
    if isinstance(x, sympy.Piecewise | sympy.Min):
        arms = [arm.expr for arm in x.args] if isinstance(x, sympy.Piecewise) else x.args
        return _Largest(*map(_upper_bound, arms))
    return x.func(*map(_upper_bound, x.args)) if x.has(sympy.Piecewise, sympy.Min) else x


class _Largest(sympy.Function):
    @classmethod
    def eval(cls, *arms: Basic) -> Basic | None:
        if all(arm.is_Number for arm in arms):
            return max((arm for arm in arms if arm is not sympy.nan), key=abs, default=sympy.nan)
        return None

    def _eval_is_extended_real(self) -> bool:
        return True


@cache
def _signs(trace: Trace) -> tuple[set[str], set[str], set[str]]:
    """The state that is never negative, and that which reaches roots and denominators.

    The last are split by whether that argument can be shown never to be negative.
    """
    nonnegative = {variable.name for variable in trace.state}
    while True:
        values, safely_used, unsafely_used = _follow_signs(trace, nonnegative)
        proved = {
            v.name
            for v in trace.state
            if all(_is_nonnegative(_substitute(x, values)) for x in (v.final, v.initial))
        }
        if nonnegative <= proved:
            return nonnegative, safely_used, unsafely_used
        nonnegative &= proved


def _follow_signs(
    trace: Trace, nonnegative: set[str]
) -> tuple[dict[Basic, Basic], set[str], set[str]]:
    values = _constants(trace) | {trace.weight: _unknown(False), trace.gradient: _unknown(False)}
    values |= {v.previous: _unknown(v.name in nonnegative) for v in trace.state}
    sources = {v.previous: {v.name} for v in trace.state}
    used: dict[bool, set[str]] = {True: set(), False: set()}

    def sources_of(x: Basic) -> set[str]:
        return set().union(*(sources.get(symbol, ()) for symbol in x.free_symbols))

    for assignment in trace.assignments:
        powers = assignment.value.atoms(sympy.Pow)
        arguments = [x.base for x in powers if not (x.exp.is_integer and x.exp.is_positive)]
        for argument in arguments + [x.args[0] for x in assignment.value.atoms(sympy.log)]:
            used[_is_nonnegative(_substitute(argument, values))] |= sources_of(argument)
        value = _substitute(assignment.value, values)
        if value is sympy.nan or not (value.is_Number or isinstance(value, BooleanAtom)):
            value = _unknown(_is_nonnegative(value)) if isinstance(value, sympy.Expr) else Dummy()
        values[assignment.symbol] = value
        sources[assignment.symbol] = sources_of(assignment.value)
    return values, used[True], used[False]


def _unknown(is_nonnegative: bool) -> Basic:
    """Positive, as SymPy proves nothing about a quotient that might be by zero."""
    return Dummy(positive=True) if is_nonnegative else Dummy(real=True, nonzero=True)


def _is_nonnegative(x: Basic) -> bool:
    return bool(getattr(x, "is_extended_nonnegative", False))


def _substitute(value: Basic, values: dict[Basic, Basic]) -> Basic:
    try:
        return _on_one_number(value).xreplace(values)
    except (TypeError, ValueError, ZeroDivisionError):  # SymPy refuses to compare with 0 / 0.
        return sympy.nan


@cache
def _on_one_number(x: Basic) -> Basic:
    """What the language's own functions come to for a tensor of one element."""
    match x:
        case nodes.Norm() | nodes.Rms():
            return sympy.Abs(_on_one_number(x.args[0]))
        case nodes.Reduction() | nodes.Transpose() | nodes.Reshape():
            return _on_one_number(x.args[0])
        case nodes.Numel() | nodes.Size() | nodes.Epsilon() | nodes.Uniform():
            return _HYPERPARAMETER
        case nodes.MatrixFunction() | nodes.Normal() | nodes.Opaque():
            return _unknown(False)
    return x.func(*map(_on_one_number, x.args)) if x.args else x
