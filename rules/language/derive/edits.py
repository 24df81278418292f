"""Edits: listeners on the tracer that change a rule's equations as they are recorded.

An edit keeps its own table of names, built as the tracer builds its own. A change is therefore
written in the names that `symstep show` prints for the rule alone, and means the same once a
wrapper has renamed its keywords or given it another gradient.
"""

import inspect
from collections.abc import Callable, Mapping
from typing import Any

import sympy
from sympy import Basic, Dummy, Expr, Symbol

from symstep.rules.language.errors import Location, RuleError, located, suggestion_or_list
from symstep.rules.language.nodes import Noise, check_vocabulary
from symstep.rules.language.tracing.names import Key, member_name, unused_name
from symstep.rules.language.tracing.operands import Descent, as_expression
from symstep.rules.language.tracing.state import State, separate_state
from symstep.rules.language.tracing.tracer import Listener


def is_function(value: Any) -> bool:
    return callable(value) and not isinstance(value, Basic)


def names_in(value: Any) -> list[str]:
    """The names that a replacement reads: a function's parameters or an expression's symbols."""
    if is_function(value):
        return list(inspect.signature(value).parameters)
    if isinstance(value, tuple | list):
        return [name for member in value for name in names_in(member)]
    return sorted(map(str, value.free_symbols)) if isinstance(value, Basic) else []


def named_values(keywords: Mapping[str, Any]) -> dict[str, Any]:
    """Keywords by name, and the members of tuples by theirs: `betas`, `beta1`, `beta2`."""
    members = {
        member_name(name, position): member
        for name, value in keywords.items()
        if isinstance(value, tuple | list)
        for position, member in enumerate(value)
    }
    return members | dict(keywords)


class Edit(Listener):
    """The listener while a derived rule runs. It learns the rule's names; subclasses change it.

    All that it hears goes on to the listener before it, which is that of a rule derived from this.
    """

    def __init__(
        self, s: State, scope: dict[str, Any], changes: Mapping[Any, Any], location: Location
    ) -> None:
        self.scope, self.changes, self.location = scope, changes, location
        self.extra: dict[str, Any] = {}
        """The keywords that the change brings."""
        self.applied: set[Any] = set()
        self.equations: list[str] = []
        self._s, self._names = s, s._names
        self._tracer, self._outer = s._tracer, s._tracer.listener

    def rewrite(self, value: Expr, location: Location, key: Key | None) -> tuple[Expr, Location]:
        # What this edit assigns for itself is heard only by those outside it.
        with self._tracer.listening(self._outer):
            changed = self._equation(key, value) if key else self._expression(value)
        if changed != value:
            with located(location := self.location):
                value = self._tracer.builder.admit(changed)
        return self._outer.rewrite(value, location, key)

    def recorded(self, name: str, symbol: Symbol) -> None:
        self._outer.recorded(name, symbol)
        self._learn(name, symbol)

    def kept(self, key: Key, previous: Symbol, is_first: Symbol) -> None:
        self._outer.kept(key, previous, is_first)
        self._tracer.optional_state.add(key)  # The change may remove all that reads it.
        if not any(known is previous for known in self.scope.values()):
            self.scope[unused_name(f"{key[1]}_prev", self.scope)] = previous
            self.scope[unused_name(f"{key[1]}_is_first", self.scope)] = is_first

    def finished(self, new_weight: Symbol) -> None:
        self._outer.finished(new_weight)
        self.scope["w_next"] = new_weight

    def result(self, result: Any) -> Any:
        """Change what the rule returned, which the tracer hears only after every wrapper."""
        if not isinstance(result, Descent):
            return result if result is None else self._last("w_next", as_expression(result))
        decay = self._last("decay", as_expression(result.decay))
        return self._descent(Descent(self._last("update", as_expression(result.update)), decay))

    def value_of(self, replacement: Any, own: Mapping[str, Any] | None = None) -> Any:
        """A replacement in the symbols of this tracing. `own` names come before the rule's."""
        if isinstance(replacement, tuple | list):
            return tuple(x if x is None else self.value_of(x, own) for x in replacement)
        known = self.scope | self.extra | dict(own or {})
        values = {n: known[n] if n in known else self._other(n) for n in names_in(replacement)}
        with located(self.location):
            if is_function(replacement):
                value = as_expression(replacement(**values))
            else:
                value = as_expression(replacement)
                value = value.xreplace(
                    {x: as_expression(values[x.name]) for x in value.free_symbols}
                )
            check_vocabulary(value)
        return value

    def _equation(self, key: Key, value: Expr) -> Expr:
        """What to record in place of a named equation's right-hand side."""
        self._names = key[0]
        return self._expression(value)

    def _expression(self, value: Expr) -> Expr:
        """What to use in place of any right-hand side, initial value or view."""
        return value

    def _learn(self, name: str, value: Expr) -> None:
        self.equations.append(unused_name(name, self.scope))
        self.scope[self.equations[-1]] = value

    def _descent(self, step: Descent) -> Any:
        self.equations.append(unused_name("w_next", self.scope))
        return step

    def _last(self, name: str, value: Expr) -> Expr:
        tracer, key = self._tracer, (self._s._names, name)
        was_state = tracer.is_state(key)
        value = self._equation(key, value)
        if tracer.is_state(key) and not was_state:  # The replacement has read `update_prev`.
            value = tracer.assign(key, value, self.location)
        self._learn(name, value)
        return value

    def _other(self, name: str) -> Any:
        if name == "s":
            return self._s
        if name.endswith("_prev"):
            return self._tracer.keep((self._names, name.removesuffix("_prev")), self.location)
        raise RuleError(
            f"`{name}` is not known at this point of the rule."
            + suggestion_or_list(name, self.scope, "Known here")
            + f" For a new keyword, give a function with a default: `lambda {name}=0.1: ...`.",
            self.location,
        )


class Replacing(Edit):
    """New right-hand sides for named equations."""

    def _equation(self, key: Key, value: Expr) -> Expr:
        label, value = unused_name(key[1], self.scope), super()._equation(key, value)
        if label not in self.changes:
            return value
        self.applied.add(label)
        return as_expression(self.value_of(self.changes[label], {label: value}))

    def _descent(self, step: Descent) -> Any:
        """A new `w_next` gives up the two parts, which become equations like any other."""
        if unused_name("w_next", self.scope) not in self.changes:
            return super()._descent(step)
        tracer, parts = self._tracer, {"decay": step.decay, "update": step.update}
        named = []
        with separate_state(self._s, "") as own:
            for label, (name, value) in zip(self.equations[-2:], parts.items(), strict=True):
                if value != 0:
                    self.scope[label] = tracer.assign((own._names, name), value, self.location)
                    named.append(self.scope[label])
        return self._last("w_next", self.scope["w"] - sympy.Add(*named))


class Substituting(Edit):
    """Names, expressions and functions replaced wherever the rule has them, all at once."""

    def _expression(self, value: Expr) -> Expr:
        # Noise has `w` and `t` for arguments only to say that it varies.
        news = {Dummy(extended_real=True): draw for draw in value.atoms(Noise)}
        value = value.xreplace({draw: stand_in for stand_in, draw in news.items()})
        for old, new in self.changes.items():
            if is_function(old):
                continue
            if all(name in self.scope for name in names_in(old)):
                stand_in = Dummy(extended_real=True)
                changed = value.subs(self._pattern(old), stand_in)
                if changed.has(stand_in):
                    value, news[stand_in] = changed, self.value_of(new)
                    self.applied.add(old)
        if any(map(is_function, self.changes)):
            value = sympy.bottom_up(value, self._swap_function)
        return value.xreplace(news)

    def _pattern(self, old: Expr) -> Expr:
        return old.xreplace({x: as_expression(self.scope[x.name]) for x in old.free_symbols})

    def _swap_function(self, part: Basic) -> Basic:
        # To SymPy a root is a power, and so is one over a root.
        is_root = part.is_Pow and part.exp.is_Rational and part.exp.q == 2
        old = sympy.sqrt if is_root else type(part)
        if old not in self.changes:
            return part
        self.applied.add(old)
        new: Callable[..., Any] = self.changes[old]
        with located(self.location):
            if is_root:
                return as_expression(new(part.base)) ** part.exp.p
            return as_expression(new(*part.args))
