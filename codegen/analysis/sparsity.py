"""What the equations say about the rows that a sparse gradient leaves out."""

from collections.abc import Iterable
from functools import cache

import sympy
from sympy import Basic
from sympy.core.relational import Relational

from symstep.codegen.tasks import Contribution, Probe
from symstep.rules.language import Trace, nodes
from symstep.rules.language.tracing.traps import keeping_brackets

_SUMS = (nodes.Total, nodes.Mean, nodes.Norm, nodes.Rms)


@cache
def why_not_lazy(trace: Trace, contributions: Iterable[Contribution] = ()) -> str | None:
    """What keeps a step from visiting the listed rows alone."""
    if trace.uses_axes or trace.uses_matrices:
        return "it works on axes or matrices"
    values = _at_zero_gradient(trace)
    for variable in trace.state:
        if variable.initial.free_symbols - {trace.weight, *trace.hyperparameters}:
            return f"the start of `{variable.name}` needs more than `w` and hyperparameters"
    for reduction in sorted(
        trace.atoms(nodes.Reduction) | {c.reduction for c in contributions}, key=str
    ):
        if not (isinstance(reduction, _SUMS) and _substitute(reduction.operand, values) == 0):
            return f"`{reduction}` needs every row"
    return None


def why_probes_need_all_rows(
    trace: Trace, arrays: frozenset[str], probes: Iterable[Probe], is_lazy: bool
) -> str | None:
    """Only a sum of what is zero in the other rows can do without them."""
    values = _at_zero_gradient(trace)
    per_element = {trace.weight, trace.gradient}
    per_element |= {v.previous for v in trace.state if v.name in arrays}
    for a in trace.assignments:
        per_element |= {a.symbol} if _varies(a.value, per_element) else set()
    # A lazy step does not move the other rows, whatever the equations would do there.
    moves = {a.symbol for a in trace.assignments if is_lazy and a.name in ("update", "decay")}
    moves -= {v.final for v in trace.state}
    for label, reduction in probes:
        operand = reduction.args[0]
        is_zero = operand in moves or values.get(operand) == 0
        if operand in per_element and not (isinstance(reduction, _SUMS) and is_zero):
            return f"the probe {label!r} needs every row. Probe a sum of `g` or of `update`"
    return None


def _varies(value: Basic, per_element: set[Basic]) -> bool:
    if isinstance(value, nodes.Reduction | nodes.Numel | nodes.Size):
        return False
    return value in per_element or any(_varies(arg, per_element) for arg in value.args)


@cache
def ignores_zero_gradients(trace: Trace, arrays: frozenset[str]) -> bool:
    """Whether a zero gradient leaves the weight, and the state of these names, as they are."""
    values = _at_zero_gradient(trace)
    pairs = [(v.final, v.previous) for v in trace.state if v.name in arrays]
    return all(
        values.get(new, new) == old for new, old in [(trace.new_weight, trace.weight), *pairs]
    )


@cache
def _at_zero_gradient(trace: Trace) -> dict[Basic, Basic]:
    """The equations that come down to a number or a symbol, which is all that a proof needs."""
    values: dict[Basic, Basic] = {trace.gradient: sympy.S.Zero}
    doubtful: set[Basic] = set()
    for assignment in trace.assignments:
        # SymPy takes 0 / x for 0. Where x is 0 too it is NaN, which a condition would notice.
        conditions = assignment.value.atoms(Relational)
        values |= {x: x for x in conditions if _may_be_nan(x, doubtful)}
        doubtful |= {assignment.symbol} if _may_be_nan(assignment.value, doubtful) else set()
        value = _substitute(assignment.value, values)
        if value.is_Atom and value is not sympy.nan:
            values[assignment.symbol] = value
    return values


def _may_be_nan(value: Basic, doubtful: set[Basic]) -> bool:
    is_polynomial = all(x.exp.is_Integer and x.exp > 0 for x in value.atoms(sympy.Pow))
    functions = value.atoms(sympy.Function) - value.atoms(sympy.Abs, sympy.sign, sympy.Piecewise)
    return not is_polynomial or bool(functions or value.free_symbols & doubtful)


def _substitute(value: Basic, values: dict[Basic, Basic]) -> Basic:
    """A reduction still sees the other rows, so it stays as it is."""
    kept = {reduction: reduction for reduction in value.atoms(nodes.Reduction)}
    kept |= {condition: condition for condition in value.atoms(Relational) & values.keys()}
    try:
        with keeping_brackets():
            return value.xreplace({s: values[s] for s in value.free_symbols & values.keys()} | kept)
    except (TypeError, ValueError, ZeroDivisionError):  # SymPy refuses to compare with 0 / 0.
        return sympy.nan
