"""A traced rule: ordered equations over symbols. This is all that the compiler sees."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from sympy import Eq, Expr, Float, Symbol

from . import nodes
from .errors import Location

Shape = tuple[int, ...]

STEP_KEY, MODEL_STEP_KEY = "step", "model_step"
"""The keys of `s.t` and `s.model_t` in `optimizer.state[p]`."""
TRAINING_WEIGHT_KEY = "training_weight"
"""Where a checkpoint taken inside a view keeps each parameter's training weight."""


@dataclass(frozen=True)
class Assignment:
    """A named equation. `symbol` stands for `value` in every later one."""

    name: str
    symbol: Symbol
    value: Expr
    location: Location

    @property
    def equation(self) -> Eq:
        return Eq(self.symbol, self.value, evaluate=False)


@dataclass(frozen=True)
class StateVariable:
    """A value that is kept between steps, with its symbols before and after one."""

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
    model_step: Symbol
    new_weight: Symbol
    hyperparameters: tuple[Symbol, ...]
    state: tuple[StateVariable, ...]
    assignments: tuple[Assignment, ...]
    """In the order written."""
    views: Mapping[str, Assignment]
    answers: Mapping[Expr, bool]
    rank: int | None
    shape: Shape | None
    """What the rule was traced for, or None if it never asked."""

    @property
    def equations(self) -> list[Eq]:
        return [assignment.equation for assignment in self.assignments]

    @property
    def location(self) -> Location:
        return self.assignments[0].location

    def atoms(self, kind: type) -> set[Any]:
        values = [a.value for a in (*self.assignments, *self.views.values())]
        return set().union(*(x.atoms(kind) for x in values + [v.initial for v in self.state]))

    @cached_property
    def symbols(self) -> set[Symbol]:
        """The symbols that some equation, initial value or view reads."""
        return self.atoms(Symbol)

    @cached_property
    def uses_axes(self) -> bool:
        return any(reduction.axes is not None for reduction in self.atoms(nodes.Reduction))

    @cached_property
    def uses_matrices(self) -> bool:
        is_shaped = any(draw.extent is not None for draw in self.atoms(nodes.Noise))
        return is_shaped or bool(self.atoms(nodes.MatrixFunction))

    @cached_property
    def uses_noise(self) -> bool:
        return bool(self.atoms(nodes.Noise))

    def fits(self, shape: Shape) -> bool:
        return self.rank in (None, len(shape)) and self.shape in (None, shape)

    def agrees_with(self, numbers: Sequence[Any]) -> bool:
        """Whether these hyperparameter values give `nonzero` the answers that it got."""
        answers = self.answers.items()
        return all(is_nonzero(x, self.hyperparameters, numbers) == answer for x, answer in answers)

    def describe(self) -> list[str]:
        """The initial values, the equations and the views, one line of text each."""
        return [
            *(f"{v.previous} starts at {v.initial}" for v in self.state if v.initial != 0),
            *(f"{a.symbol} = {a.value}" for a in self.assignments),
            *(f"view {name} = {view.value}" for name, view in self.views.items()),
        ]


def is_nonzero(expression: Expr, symbols: Sequence[Symbol], numbers: Sequence[Any]) -> bool:
    """Answer `nonzero` for the given hyperparameter values. A tensor counts as nonzero."""
    if expression.is_Symbol:
        value = numbers[symbols.index(expression)]
        return not isinstance(value, float) or value != 0
    if expression.is_Mul:  # Asked again whenever a scheduler steps, so it must be quick.
        return all(is_nonzero(factor, symbols, numbers) for factor in expression.args)
    known = {s: Float(v) for s, v in zip(symbols, numbers, strict=True) if type(v) is float}
    return not expression.xreplace(known).is_zero
