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
    DELICATE = "has its rounding magnified by a root, a denominator or a preconditioner"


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


@cache
def is_linear(trace: Trace, name: str) -> bool:
    """Whether a state grows as the gradient does, and not as its square."""
    (final,) = (variable.final for variable in trace.state if variable.name == name)
    small, large = (_sample(trace, g=g)[final] for g in (10**3, 10**6))
    return _exceeds(large, 30 * small) and _exceeds(30_000 * small, large)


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

    The last are split by whether that argument can be shown to be free of cancellation.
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
    # A reduction or another average in between smooths rounding errors, so `near` stops there.
    far = {v.previous: {v.name} for v in trace.state}
    near, bare = dict(far), dict(values)
    averages = {v.final: v.name for v in trace.state}
    safely_used: set[str] = set()
    unsafely_used: set[str] = set()
    for assignment in trace.assignments:
        symbol, value = assignment.symbol, assignment.value
        powers = (x for x in value.atoms(sympy.Pow) if not (x.exp.is_integer and x.exp.is_positive))
        for argument in (x.args[0] for x in (*powers, *value.atoms(sympy.log))):
            if _is_nonnegative(_substitute(_unguarded(argument, near), bare)):
                safely_used |= _sources(argument, far)
            else:
                unsafely_used |= _sources(argument, near, past_reductions=False)
        for product in value.atoms(nodes.Matmul, nodes.Call):
            if len(mixed := _sources(product, far)) > 1:  # A preconditioner magnifies the noise.
                unsafely_used |= mixed
        values[symbol] = _abstracted(_substitute(value, values))
        bare[symbol] = _abstracted(_substitute(_unguarded(value, near), bare))
        far[symbol] = _sources(value, far)
        near[symbol] = _sources(value, near, past_reductions=False)
        if averages.get(symbol) in near[symbol]:
            near[symbol], bare[symbol] = {averages[symbol]}, values[symbol]
    return values, safely_used, unsafely_used


def _sources(x: Basic, known: dict[Basic, set[str]], past_reductions: bool = True) -> set[str]:
    if isinstance(x, nodes.Reduction) and not past_reductions:
        return set()
    return known.get(x, set()).union(*(_sources(arg, known, past_reductions) for arg in x.args))


def _unguarded(x: Basic, near: dict[Basic, set[str]]) -> Basic:
    """`Abs`, `Max` and squares keep a difference from going negative, but not from cancelling."""
    if not (x.args and _sources(x, near, past_reductions=False)) or not isinstance(x, sympy.Expr):
        return x
    if isinstance(x, sympy.Piecewise):
        return sympy.Add(*(_unguarded(arm.expr, near) for arm in x.args))
    args = [_unguarded(arg, near) for arg in x.args]
    if isinstance(x, sympy.Abs | sympy.Max):
        return sympy.Add(*args)
    return args[0] if x.is_Pow and x.exp.is_even else x.func(*args)


def _abstracted(value: Basic) -> Basic:
    if value is not sympy.nan and (value.is_Number or isinstance(value, BooleanAtom)):
        return value
    return _unknown(_is_nonnegative(value)) if isinstance(value, sympy.Expr) else Dummy()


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
