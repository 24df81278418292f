"""Read a list of SymPy equations as the body of a rule."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from sympy import Eq, Expr, Symbol

from symstep.rules.language.errors import Location, RuleError, suggestion

from .operands import as_expression
from .state import State


@dataclass(frozen=True)
class BareEquations:
    """A rule's function made of equations. Their symbols are matched to the rule's by name."""

    equations: Sequence[Eq]
    initial: Mapping[Any, Any]
    location: Location

    def __call__(self, w: Expr, g: Expr, s: State, /, **hyperparameters: Any) -> Expr:
        tracer, names = s._tracer, s._names
        for position, equation in enumerate(self.equations, 1):
            if not isinstance(equation, Eq) or not isinstance(equation.lhs, Symbol):
                raise RuleError(
                    f"equation {position} is `{equation}`, not `Eq(symbol, value)`. If SymPy "
                    "decided it, as it does `Eq(n, n + 1)`, pass `evaluate=False`."
                )
        assigned = [equation.lhs.name for equation in self.equations]
        if "w" not in assigned:
            raise RuleError("no equation gives the new weight. End with `Eq(w, ...)`.")
        values = {"w": w, "g": g, "t": s.t}
        for name, value in hyperparameters.items():
            members = value if isinstance(value, tuple) else ()
            values |= {member.name: member for member in members} or {name: as_expression(value)}
        known = [*values, *assigned, *map(str, self.initial)]

        def value_of(name: str) -> Expr:
            if name not in known:
                raise RuleError(
                    f"the symbol `{name}` is never assigned and is not a keyword."
                    + (suggestion(name, known) or f" Pass `{name}=...` to make it one.")
                )
            return values[name] if name in values else tracer.read((names, name), self.location)

        def translate(value: Any) -> Expr:
            expression = as_expression(value)
            symbols = sorted(expression.free_symbols, key=str)
            return expression.xreplace({symbol: value_of(symbol.name) for symbol in symbols})

        for symbol, value in self.initial.items():
            tracer.initialise((names, str(symbol)), translate(value), self.location)
        for position, (name, equation) in enumerate(zip(assigned, self.equations, strict=True), 1):
            if name == "w" and position == len(assigned):
                return translate(equation.rhs)
            values[name] = tracer.assign((names, name), translate(equation.rhs), self.location)
        return values["w"]
