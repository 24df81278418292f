"""Choose an order for sums, products and powers. This is where rounding is decided.

SymPy keeps no order among terms or factors. The order chosen here does the scalar work first, in
float64, and keeps element values away from overflow and underflow.
"""

from collections import defaultdict
from collections.abc import Sequence
from fractions import Fraction
from functools import reduce

from symstep.codegen.ir import Graph, Node, Op

Term = tuple[bool, Node]
"""Whether it is subtracted, and its value."""
Factor = tuple[Node, Fraction]
"""A base and its exponent."""

LARGEST_UNROLLED_POWER = 8


def is_small_power(exponent: Fraction) -> bool:
    """Whether products and square roots can do without `pow`."""
    return exponent.denominator in (1, 2, 4) and abs(exponent) <= LARGEST_UNROLLED_POWER


def add(graph: Graph, terms: Sequence[Term]) -> Node:
    """Elements first and scalars last, so that an epsilon survives a cancellation."""
    elements = [term for term in terms if term[1].domain.is_array]
    scalars = [term for term in terms if not term[1].domain.is_array]
    parts = [_signed_sum(graph, part) for part in (elements, scalars) if part]
    negative, total = _signed_sum(graph, parts)
    return graph.apply(Op.NEG, total) if negative else total


def _signed_sum(graph: Graph, terms: Sequence[Term]) -> Term:
    """All that is added, less all that is subtracted: `w - a - b` rounds at `w` only once."""
    added, subtracted = ([x for minus, x in terms if minus is side] for side in (False, True))
    if not (added and subtracted):
        return bool(subtracted), _chain(graph, Op.ADD, added or subtracted)
    sums = (_chain(graph, Op.ADD, side) for side in (added, subtracted))
    return False, graph.apply(Op.SUB, *sums)


def multiply(graph: Graph, factors: Sequence[Factor], keep_divisors: bool = False) -> Node:
    """Scalar factors first, equal powers regrouped, and at most one division of elements.

    Dividing by a scalar becomes multiplying by its reciprocal, unless `keep_divisors` is set.
    """
    factors = _regroup(graph, factors, keep_divisors)
    scalars = [factor for factor in factors if not factor[0].domain.is_array]
    elements = [factor for factor in factors if factor[0].domain.is_array]
    if scalars and elements and not keep_divisors:
        scalars = [(_quotient(graph, scalars), Fraction(1))]
    return _quotient(graph, scalars + elements)


def _regroup(graph: Graph, factors: Sequence[Factor], keep_divisors: bool) -> list[Factor]:
    """Undo SymPy's `x**2 / y**2`, which leaves float32's range long before `(x / y)**2` does."""
    by_power: dict[Fraction, list[Factor]] = defaultdict(list)
    for base, exponent in factors:
        by_power[abs(exponent)].append((base, exponent))
    regrouped = []
    for power, alike in by_power.items():
        if power.denominator == 1 and power > 1 and len(alike) > 1:
            bases = [(base, exponent / power) for base, exponent in alike]
            alike = [(multiply(graph, bases, keep_divisors), power)]
        regrouped += alike
    return regrouped


def _quotient(graph: Graph, factors: Sequence[Factor]) -> Node:
    above = [x for base, power in factors if power > 0 for x in _unroll(graph, base, power)]
    below = [x for base, power in factors if power < 0 for x in _unroll(graph, base, -power)]
    numerator = _chain(graph, Op.MUL, above) if above else graph.constant(1.0)
    if not below:
        return numerator
    denominator = _chain(graph, Op.MUL, below)
    if numerator.op is denominator.op is Op.CONSTANT and denominator.value:
        return graph.constant(numerator.value / denominator.value)
    return graph.apply(Op.DIV, numerator, denominator)


def _unroll(graph: Graph, base: Node, power: Fraction) -> list[Node]:
    """Factors whose product is a small positive power of the base."""
    whole, quarters = divmod(int(power * 4), 4)
    factors = [base] * whole
    if quarters & 2:
        factors.append(graph.call("sqrt", base))
    if quarters & 1:
        factors.append(graph.call("sqrt", graph.call("sqrt", base)))
    return factors


def _chain(graph: Graph, op: Op, operands: Sequence[Node]) -> Node:
    return reduce(lambda a, b: graph.apply(op, a, b), operands)
