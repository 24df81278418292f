"""Intervals of numbers, and arithmetic whose result holds every value that it could give.

NaN is left out, and so is the sign of an infinity that comes from dividing by zero. The ends are
rounded as a kernel's scalars are, which keeps their order.
"""

import math
from dataclasses import dataclass
from math import inf


@dataclass(frozen=True, slots=True)
class Interval:
    """Both ends belong to it. An infinite end means that there is no bound."""

    low: float
    high: float

    @property
    def sign(self) -> int:
        """1 if it is never negative, -1 if it is never positive, and otherwise 0."""
        return 1 if self.low >= 0 else -1 if self.high <= 0 else 0

    def __or__(self, other: "Interval") -> "Interval":
        return hull(self.low, self.high, other.low, other.high)

    def __and__(self, other: "Interval") -> "Interval":
        return hull(max(self.low, other.low), min(self.high, other.high))

    def __neg__(self) -> "Interval":
        return Interval(-self.high, -self.low)

    def __abs__(self) -> "Interval":
        return Interval(max(self.low, -self.high, 0.0), max(self.high, -self.low))

    def __add__(self, other: "Interval") -> "Interval":
        return hull(self.low + other.low, self.high + other.high)

    def __mul__(self, other: "Interval") -> "Interval":
        ends = other.low, other.high
        return hull(*[a * b if a and b else 0.0 for a in (self.low, self.high) for b in ends])

    def __pow__(self, exponent: "Interval") -> "Interval":
        if self.low >= 0:
            ends = exponent.low, exponent.high
            return hull(*[_power(abs(a), b) for a in (self.low, self.high) for b in ends])
        if exponent.low != exponent.high or math.isinf(exponent.low):
            return ANY
        if exponent.low % 2 != 1:  # A fractional power of a negative number is NaN.
            return abs(self) ** exponent
        below = -(abs(self) ** exponent)
        return below if self.high <= 0 else below | Interval(0.0, self.high) ** exponent


def hull(*values: float) -> Interval:
    """The narrowest interval around these numbers."""
    return ANY if any(map(math.isnan, values)) else Interval(min(values), max(values))


ANY, NONNEGATIVE, UNIT = Interval(-inf, inf), Interval(0.0, inf), Interval(0.0, 1.0)
ZERO, ONE = hull(0.0), hull(1.0)


def _power(base: float, exponent: float) -> float:
    try:
        return math.pow(base, exponent)
    except (OverflowError, ValueError):  # The second is for a negative power of zero.
        return inf
