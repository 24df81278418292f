"""What a rule's values are computed from: which state, and how much of the weight and gradient."""

from collections.abc import Callable, Sequence
from enum import IntEnum
from functools import reduce
from operator import add, or_
from typing import NamedTuple

import sympy
from sympy import Basic
from sympy.core.relational import Relational
from sympy.logic.boolalg import BooleanAtom, BooleanFunction

from symstep.rules.language import Trace, nodes

from .intervals import ANY, NONNEGATIVE, ONE, ZERO, Interval, hull

CHOICES = sympy.Piecewise | sympy.Max | sympy.Min
CONDITIONS = Relational | BooleanFunction | BooleanAtom
PASSING = nodes.Opaque | nodes.Transpose | nodes.Reshape | sympy.UnevaluatedExpr | sympy.re
"""These give the values of their operand."""


def operands_of(x: Basic) -> Sequence[Basic]:
    """The arguments whose values go into a result. Conditions, shapes and labels are not."""
    if isinstance(x, sympy.Piecewise):
        return [arm.expr for arm in x.args]
    if isinstance(x, nodes.Reduction | PASSING):
        return x.args[:1]
    if isinstance(x, nodes.Result):
        return x.operands
    if isinstance(x, nodes.Numel | nodes.Size | nodes.Noise | nodes.Epsilon):
        return ()
    return x.args[:2] if isinstance(x, nodes.Matmul) else x.args


def is_whole_reduction(x: Basic) -> bool:
    """Over a tensor or the model, so it is the same for all elements."""
    return isinstance(x, nodes.Reduction) and x.axes is None


class Sources:
    """The names of the state whose previous value reaches a value within one step.

    They are followed through the arguments that `inputs_of` gives. With `stops_at_averages`, only
    a state's own previous value gets past its new one.
    """

    def __init__(
        self,
        trace: Trace,
        inputs_of: Callable[[Basic], Sequence[Basic]],
        stops_at_averages: bool = False,
    ) -> None:
        self._inputs_of = inputs_of
        self._known = {v.previous: frozenset([v.name]) for v in trace.state}
        averages = {v.final: v.name for v in trace.state if stops_at_averages}
        for a in trace.assignments:
            found, own = self.of(a.value), averages.get(a.symbol)
            self._known[a.symbol] = frozenset([own]) if own in found else found

    def of(self, x: Basic) -> frozenset[str]:
        if x not in self._known:
            self._known[x] = frozenset().union(*map(self.of, self._inputs_of(x)))
        return self._known[x]


def in_loops(trace: Trace) -> set[str]:
    """The state whose elements come back to themselves by way of other state.

    A reduction of a whole tensor ends a loop, as one element is lost in it.
    """
    sources = Sources(trace, lambda x: () if is_whole_reduction(x) else operands_of(x))
    feeds = {v.name: sources.of(v.final) - {v.name} for v in trace.state}
    for through in feeds:
        feeds = {k: fed | feeds[through] if through in fed else fed for k, fed in feeds.items()}
    return {name for name, fed in feeds.items() if name in fed}


class _Content(IntEnum):
    NEITHER = 0
    GRADIENT = 1
    WEIGHT = 2


class _Term(NamedTuple):
    content: _Content
    smallness: Interval
    """How many hyperparameters and constants below 1 scale it down."""


def holding_weights(trace: Trace) -> set[str]:
    """The state that the weight can reach other than as a penalty, in a norm or in a condition.

    A penalty is added to the gradient with more small factors than that has, as in
    `lr * g + lr * decay * w`. In `w - lr * g` it is the other way round.
    """
    held = dict.fromkeys(trace.state, _Content.NEITHER)
    while True:
        known = dict.fromkeys(trace.hyperparameters, _Term(_Content.NEITHER, ONE))
        known[trace.weight] = _Term(_Content.WEIGHT, ZERO)
        known[trace.gradient] = _Term(_Content.GRADIENT, ZERO)
        known |= {v.previous: _Term(held[v], NONNEGATIVE) for v in trace.state}
        for assignment in trace.assignments:
            known[assignment.symbol] = _term(assignment.value, known)
        found = {
            v: max(held[v], known[v.final].content, _term(v.initial, known).content) for v in held
        }
        if found == held:
            return {v.name for v in held if held[v] is _Content.WEIGHT}
        held = found


def _term(x: Basic, known: dict[Basic, _Term]) -> _Term:
    if x in known:
        return known[x]
    if x.is_Number:
        return _Term(_Content.NEITHER, ONE if abs(float(x)) < 1 else ZERO)
    if isinstance(x, CONDITIONS | nodes.Norm | nodes.Rms) or is_whole_reduction(x):
        return _Term(_Content.NEITHER, NONNEGATIVE)
    terms = [_term(arg, known) for arg in operands_of(x)]
    if x.is_Add:
        gradients = [t.smallness.high for t in terms if t.content is _Content.GRADIENT]
        terms = [t for t in terms if not gradients or t.smallness.low <= min(gradients)]
    content = max((t.content for t in terms), default=_Content.NEITHER)
    if x.is_Mul:
        return _Term(content, reduce(add, (t.smallness for t in terms)))
    if x.is_Pow and x.exp.is_Number:
        return _Term(content, terms[0].smallness * hull(float(x.exp)))
    parts = [t.smallness for t in terms if t.content is content]
    if x.is_Add or (isinstance(x, CHOICES) and ZERO in parts):  # As in a clip, `Min(1, ...)`.
        return _Term(content, Interval(min(p.low for p in parts), min(p.high for p in parts)))
    if isinstance(x, CHOICES | sympy.Abs | sympy.sign | PASSING):
        return _Term(content, reduce(or_, parts))
    return _Term(content, NONNEGATIVE)


def degrees(trace: Trace) -> dict[str, Interval]:
    """For each state, the powers of an element's gradient and weight that it may grow as.

    What a whole tensor shares counts as a constant, and a clamp as not there.
    """
    held: dict[str, Interval | None] = {v.name: None for v in trace.state}
    rounds = 0
    while True:
        known = {v.previous: held[v.name] for v in trace.state}
        known |= {trace.weight: ONE, trace.gradient: ONE}
        for assignment in trace.assignments:
            known[assignment.symbol] = _degree(assignment.value, known)
        found = {
            v.name: _either([held[v.name], known[v.final], _degree(v.initial, known)])
            for v in trace.state
        }
        if found == held:
            return {name: degree or ZERO for name, degree in held.items()}
        rounds += 1  # What still moves once all state has been heard from may never settle.
        held = {k: ANY if d != held[k] and rounds > len(held) else d for k, d in found.items()}


def _degree(x: Basic, known: dict[Basic, Interval | None]) -> Interval | None:
    """None for a constant."""
    if x in known:
        return known[x]
    if isinstance(x, CONDITIONS | sympy.sign | sympy.Heaviside) or is_whole_reduction(x):
        return None
    args = [_degree(arg, known) for arg in operands_of(x)]
    if not any(args):
        return None
    if x.is_Mul:
        return reduce(add, filter(None, args))
    if x.is_Pow and x.exp.is_Number and args[0]:
        return args[0] * hull(float(x.exp))
    is_kept = isinstance(
        x, sympy.Add | sympy.Abs | sympy.tanh | nodes.Reduction | CHOICES | PASSING
    )
    return _either(args) if is_kept else ANY


def _either(found: list[Interval | None]) -> Interval | None:
    return reduce(or_, filter(None, found)) if any(found) else None
