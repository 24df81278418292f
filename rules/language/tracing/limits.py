"""How large a rule may be, and a quick way to measure an expression."""

from typing import NamedTuple

from sympy import Basic, Function, Max, Min, Piecewise
from sympy.functions.elementary.piecewise import ExprCondPair

from symstep.rules.language import nodes
from symstep.rules.language.errors import RuleError

LARGEST_RULE = 10_000
"""In symbols, numbers and operations. The largest rule of the catalogue has about 250."""
DEEPEST_EQUATION = 80
"""SymPy's printers take up to ten of Python's thousand frames for each level."""
LONGEST_NUMBER = 10_000
"""In bits. SymPy's fractions are exact, and each squaring doubles their length."""
MOST_WORK = 12_000_000
"""In reads of an attribute of an expression. A rule of the catalogue takes about 30,000."""

NAME_IT = "Name the value of each round, or what is used twice, as in `s.x = ...`."
TOO_LARGE = f"the rule has more than {LARGEST_RULE:,} symbols, numbers and operations. {NAME_IT}"
TOO_DEEP = f"an expression is nested more than {DEEPEST_EQUATION} deep. {NAME_IT}"
TOO_SLOW = (
    f"SymPy takes too long over this rule. {NAME_IT} Do a long `solve` or `simplify` beforehand, "
    "and write out its result."
)


class Measure(NamedTuple):
    size: int
    depth: int
    calls: int
    """How many functions are nested in it, as far as SymPy can see."""
    inputs: frozenset[Basic]
    """Its symbols and reductions, but not what is inside a reduction."""


class Measures:
    """Measures each object once, as a loop can double an expression's size with every round."""

    def __init__(self) -> None:
        self._known: dict[int, tuple[Basic, Measure]] = {}

    def of(self, value: Basic, level: int = 0) -> Measure:
        """The measure of an expression. Raises `RuleError` if it is over a limit."""
        if id(value) in self._known:
            return self._known[id(value)][1]
        if level > DEEPEST_EQUATION:
            raise RuleError(TOO_DEEP)
        is_level = not isinstance(value, ExprCondPair)
        parts = [self.of(part, level + is_level) for part in value.args]
        sizes, depths, calls, inputs = zip(_NOTHING, *parts, strict=True)
        is_input = value.is_Symbol or isinstance(value, nodes.AGGREGATES)
        is_call = isinstance(value, Function | Max | Min) and not isinstance(value, Piecewise)
        measure = Measure(
            1 + sum(sizes),
            is_level + max(depths),
            0 if isinstance(value, nodes.Opaque) else is_call + max(calls),
            frozenset([value]) if is_input else frozenset().union(*inputs),
        )
        if measure.size > LARGEST_RULE:
            raise RuleError(TOO_LARGE)
        if measure.depth > DEEPEST_EQUATION:
            raise RuleError(TOO_DEEP)
        if value.is_Rational and max(abs(value.p), value.q).bit_length() > LONGEST_NUMBER:
            raise RuleError(f"a constant has grown to over {LONGEST_NUMBER:,} bits. {NAME_IT}")
        self._known[id(value)] = value, measure
        return measure


_NOTHING = Measure(0, -1, 0, frozenset())
