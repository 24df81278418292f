"""What the equations prove about each state, which decides whether and how it may be rounded."""

from collections.abc import Iterator, Mapping, Sequence
from enum import StrEnum, auto
from functools import lru_cache
from typing import NamedTuple

import sympy
from sympy import Basic
from sympy.codegen import cfunctions

from symstep.rules.language import Trace, nodes
from symstep.rules.language.shapes import SENSITIVE

from .bounds import Bands, Bounds
from .dependence import CHOICES, Sources, degrees, holding_weights, in_loops, operands_of

_SINGULAR_AT_ZERO = (
    *(sympy.log, cfunctions.log2, cfunctions.log10),
    *(sympy.cot, sympy.coth, sympy.csc, sympy.csch),
)


class Role(StrEnum):
    FADING = auto()
    """Each step shrinks a rounding error. All other state is safe only in float32."""
    WEIGHTS = "holds weights"
    SUM = "may never decay"
    DELICATE = "has its rounding magnified by a root, a denominator or a preconditioner"


class Verdict(NamedTuple):
    role: Role
    is_unsigned: bool
    """Never negative, and under a root or in a denominator."""
    is_linear: bool
    """Unsigned, and it may grow as the gradient does, and not as its square."""


@lru_cache(maxsize=2048)
def verdicts(trace: Trace, bands: Bands) -> Mapping[str, Verdict]:
    """For each state, what holds on every step that has its hyperparameters in these bands."""
    bounds = Bounds(trace, bands)
    safely_used, unsafely_used = _uses(trace, bounds)
    weights, loops, growth = holding_weights(trace), in_loops(trace), degrees(trace)
    found = {}
    for variable in trace.state:
        name, role = variable.name, Role.FADING
        if name in weights:
            role = Role.WEIGHTS
        elif name in unsafely_used:
            role = Role.DELICATE
        elif name in loops or bounds.retention(variable) >= 1:
            role = Role.SUM
        is_unsigned = variable in bounds.nonnegative and name in safely_used
        may_be_linear = growth[name].low < 1.5 and growth[name].high > 0.5
        found[name] = Verdict(role, is_unsigned, is_unsigned and may_be_linear)
    return found


def _uses(trace: Trace, bounds: Bounds) -> tuple[set[str], set[str]]:
    """The state that reaches roots and denominators intact, and that which may cancel there."""
    # A reduction or another average in between smooths rounding errors.
    near = Sources(trace, _unreduced_operands, stops_at_averages=True)
    far = Sources(trace, lambda x: x.args)
    averages = {v.final for v in trace.state if v.name in near.of(v.final)}
    cancelling: set[Basic] = set()

    def may_cancel(x: Basic) -> bool:
        """`Abs`, `Max` and squares keep a difference from going negative, but not from this."""
        if not near.of(x):
            return False
        args = operands_of(x)
        signs = {
            bounds.of(arg).sign for arg in (args if isinstance(x, sympy.Add | CHOICES) else [x])
        }
        return x in cancelling or signs not in ({1}, {-1}) or any(map(may_cancel, args))

    safely_used: set[str] = set()
    unsafely_used: set[str] = set()
    for assignment in trace.assignments:
        for x in sympy.preorder_traversal(assignment.value):
            for argument in _singular_arguments(x):
                if may_cancel(argument):
                    unsafely_used |= near.of(argument)
                else:
                    safely_used |= far.of(argument)
            is_sensitive = isinstance(x, nodes.Linalg) and x.name in SENSITIVE
            if is_sensitive or (isinstance(x, nodes.Matmul | nodes.Result) and len(far.of(x)) > 1):
                unsafely_used |= far.of(x)  # A preconditioner magnifies the noise.
        if assignment.symbol not in averages and may_cancel(assignment.value):
            cancelling.add(assignment.symbol)
    return safely_used, unsafely_used


def _unreduced_operands(x: Basic) -> Sequence[Basic]:
    return () if isinstance(x, nodes.Reduction) else operands_of(x)


def _singular_arguments(x: Basic) -> Iterator[Basic]:
    """Those in which an error near zero is magnified without limit."""
    if x.is_Pow and not (x.exp.is_Number and float(x.exp) >= 1 and float(x.exp).is_integer()):
        yield x.base
    elif isinstance(x, _SINGULAR_AT_ZERO):
        yield x.args[0]
    elif isinstance(x, sympy.atan2):
        yield x.args[1]
