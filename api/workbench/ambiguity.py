"""Find the powers that a reader could take for a matrix's, though they act on each element."""

from collections.abc import Iterator
from typing import NamedTuple

from sympy import Add, Basic, Mul, Piecewise, Pow

from symstep.rules.language import Trace, nodes
from symstep.rules.language.errors import Location


class Ambiguity(NamedTuple):
    location: Location
    equation: str

    def __str__(self) -> str:
        return (
            f"{self.location}: `{self.equation}` takes a power of each element of a product "
            "such as `g @ g.T`. For the matrix's own, use `matrix_power(x, p)`."
        )


def ambiguous_powers(trace: Trace) -> Iterator[Ambiguity]:
    """Negative or fractional ones, of a value times its own transpose or a sum of such."""
    grams: set[Basic] = set()

    def is_gram(x: Basic) -> bool:
        if isinstance(x, nodes.Matmul):
            left, right = (set(Mul.make_args(factor)) for factor in x.args[:2])
            return any(
                nodes.Transpose(y) in b for a, b in ((left, right), (right, left)) for y in a
            )
        if isinstance(x, Mul):  # Its square, as in a second moment, is meant element by element.
            return sum(map(is_gram, x.args)) == 1
        parts = [arm.expr for arm in x.args] if isinstance(x, Piecewise) else x.args
        return x in grams or (
            isinstance(x, Add | Piecewise | nodes.Opaque) and any(map(is_gram, parts))
        )

    for _ in range(2):  # State may be read before it is assigned.
        grams.update(a.symbol for a in trace.assignments if is_gram(a.value))
        grams.update(v.previous for v in trace.state if v.final in grams)
    for a in trace.assignments:
        powers = (x for x in a.value.atoms(Pow) if not (x.exp.is_Integer and x.exp >= 0))
        if any(is_gram(x.base) for x in powers):
            yield Ambiguity(a.location, f"{a.symbol} = {a.value}")
