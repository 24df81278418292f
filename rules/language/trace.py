"""A traced rule: ordered equations over symbols. This is all that the compiler sees."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property

from sympy import Eq, Expr, Symbol

from .errors import Location


@dataclass(frozen=True)
class Assignment:
    """`symbol` stands for `value` in every later equation."""

    name: str
    symbol: Symbol
    value: Expr
    location: Location

    @property
    def equation(self) -> Eq:
        return Eq(self.symbol, self.value, evaluate=False)


@dataclass(frozen=True)
class StateVariable:
    """A name that is kept from one step to the next."""

    name: str
    previous: Symbol
    final: Symbol
    initial: Expr
    is_first: Symbol


@dataclass(frozen=True, eq=False)
class Trace:
    """One variant of a rule: its options fixed, its `nonzero` questions answered."""

    name: str
    weight: Symbol
    gradient: Symbol
    step: Symbol
    hyperparameters: tuple[Symbol, ...]
    state: tuple[StateVariable, ...]
    assignments: tuple[Assignment, ...]
    """In the order written. The last is the new weight."""
    answers: Mapping[Expr, bool]
    rank: int | None
    """The rank that the rule was traced for, or None if it never asked."""

    @property
    def equations(self) -> list[Eq]:
        return [assignment.equation for assignment in self.assignments]

    @cached_property
    def reads_step(self) -> bool:
        return any(assignment.value.has(self.step) for assignment in self.assignments)

    def describe(self) -> list[str]:
        """The initial values and the equations, one line of text each."""
        initial = [f"{v.previous} starts at {v.initial}" for v in self.state if v.initial != 0]
        return initial + [f"{a.symbol} = {a.value}" for a in self.assignments]
