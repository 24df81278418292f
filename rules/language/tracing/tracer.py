"""The tracer: it records the equations, state and views that a rule's function writes."""

from collections import Counter
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from itertools import count
from typing import Any

from sympy import Add, Expr, S, Symbol

from symstep.rules.language.errors import Location, RuleError, located, suggestion
from symstep.rules.language.inference import Shapes
from symstep.rules.language.keywords import Binding, Keyword, Slots
from symstep.rules.language.trace import (
    MODEL_STEP_KEY,
    STEP_KEY,
    Assignment,
    Shape,
    StateVariable,
    Trace,
    is_nonzero,
)

from .builder import Builder
from .names import Key, Names, member_name, unclaimed, unused_name
from .operands import Count, Descent, Operand

TRACER: ContextVar["Tracer"] = ContextVar("tracer")
"""The tracer of the rule that this thread is running."""

_BUILT_IN = ("t", "model_t", "init", "view")


class Listener:
    """Hears what the tracer records, and may change it first. This one changes nothing."""

    def rewrite(self, value: Expr, location: Location, key: Key | None) -> tuple[Expr, Location]:
        """What to record for an equation or, with no key, for an initial value or a view."""
        return value, location

    def recorded(self, name: str, symbol: Symbol) -> None:
        """An equation was recorded."""

    def kept(self, key: Key, previous: Symbol, is_first: Symbol) -> None:
        """State was read or initialised."""

    def finished(self, new_weight: Symbol) -> None:
        """The new weight is known, and equations given to `afterwards` are about to run."""


class Tracer:
    """Records one `Trace`: that of a rule with one binding of its keywords, for one shape."""

    def __init__(
        self, name: str, keywords: Sequence[Keyword], binding: Binding, shape: Shape
    ) -> None:
        self.name, self._numbers, self._shape = name, binding.numbers, shape
        self.asked: set[str] = set()
        """What the rule has read of the weight: its "rank", its "shape", or both."""
        self._symbols: dict[str, Symbol] = {}
        self.weight, self.gradient = self._fresh("w", Operand), self._fresh("g", Operand)
        self.step, self._model_step = self._fresh("t", Count), self._fresh("model_t", Count)
        self._hyperparameters: list[Symbol] = []
        self.arguments = {
            keyword.name: self._argument(keyword.name, entry)
            for keyword, entry in zip(keywords, binding.form, strict=True)
        }
        self.inputs = {self.arguments[k.name] for k in keywords if k.is_input}
        self.names = [Names("")]
        """The outermost rule's, and then the others' in the order of their claims to a name."""
        self.listener = Listener()
        self.optional_state: set[Key] = set()
        """State that is dropped, and not refused, if nothing reads it."""
        self._assignments: list[Assignment] = []
        self._latest: dict[Key, Symbol] = {}
        self._previous: dict[Key, tuple[Symbol, Symbol, Location]] = {}
        self._initial: dict[Key, Expr] = {}
        self._aliases: dict[Key, Key] = {}
        self._views: dict[Key, Assignment] = {}
        self._afterwards: list[tuple[Callable[[Expr], None], Listener]] = []
        self._schedules: set[Symbol] = set()
        self._answers: dict[Expr, bool] = {}
        self._draws, self._sites = count(), Counter[Any]()
        self.builder = Builder(self._symbols, self._assignments, (self.weight, self.gradient))

    def read(self, key: Key, location: Location) -> Symbol:
        if key[1] in ("t", "model_t"):
            return self.step if key[1] == "t" else self._model_step
        key = self._aliases.get(key, key)
        return self._latest[key] if key in self._latest else self.keep(key, location)

    def assign(self, key: Key, value: Any, location: Location) -> Symbol:
        if key[1] in _BUILT_IN:
            raise RuleError(
                f"`s.{key[1]}` is built in and cannot be assigned. Choose another name."
            )
        key = self._aliases.get(key, key)
        self._latest[key] = self._record(key[1], value, location, key[0])
        return self._latest[key]

    def keep(self, key: Key, location: Location) -> Symbol:
        """Make a name state, and return the symbol of its value before the step."""
        name = key[1]
        if name in (STEP_KEY, MODEL_STEP_KEY, *_BUILT_IN):
            raise RuleError(f"`s.{name}` cannot be state. The step count is `s.t`.", location)
        if key not in self._previous:
            symbols = self._fresh(f"{name}_prev"), self._fresh(f"{name}_is_first")
            self._previous[key] = (*symbols, location)
        self.listener.kept(key, *self._previous[key][:2])
        return self._previous[key][0]

    def initialise(self, key: Key, value: Any, location: Location) -> None:
        key = self._aliases.get(key, key)
        name, value = key[1], self._admit(value, location)[0]
        inputs = {self.weight, self.gradient, self.step, *self._hyperparameters}
        if key in self._previous and not value.free_symbols <= inputs:
            raise RuleError(f"move `s.init({name}=...)` above the first use of `s.{name}`.")
        if self._initial.setdefault(key, value) != value:
            raise RuleError(f"`s.{name}` is initialised twice. Keep one `s.init({name}=...)`.")
        self.keep(key, location)

    def add_view(self, key: Key, value: Any, location: Location) -> None:
        value, location = self._admit(value, location)
        self._views[key] = Assignment(key[1], self._fresh(f"{key[1]}_view"), value, location)

    def adopt(self, called: Names, caller: Names) -> None:
        """Let a rule use the names of one that it has called, except those that it has itself."""
        known = {key: key for key in (*self._previous, *self._latest)} | self._aliases
        for (names, name), key in known.items():
            if names is called and (caller, name) not in known:
                self._aliases[caller, name] = key

    def afterwards(self, action: Callable[[Expr], None]) -> None:
        """Run more equations on the new weight, once the outermost rule has returned it."""
        self._afterwards.append((action, self.listener))

    @contextmanager
    def listening(self, listener: Listener) -> Iterator[None]:
        before, self.listener = self.listener, listener
        try:
            yield
        finally:
            self.listener = before

    def as_hyperparameter(self, name: str, value: Expr, location: Location) -> Expr:
        """Stand a value in for a hyperparameter. One that varies counts as nonzero."""
        if value.free_symbols <= set(self._hyperparameters):
            return value
        self._schedules.add(symbol := self._record(name, value, location))
        return symbol

    def is_state(self, key: Key) -> bool:
        return key in self._previous

    def next_draw(self) -> tuple[Symbol, Symbol, int]:
        return self.weight, self.step, next(self._draws)

    def next_site(self, calls: Any) -> str:
        """A name for a call stack, numbered so that each round of a loop has its own."""
        self._sites[calls] += 1
        return f"{calls}#{self._sites[calls]}"

    def first_use_of(self, state: Any) -> Symbol:
        for previous, is_first, _ in self._previous.values():
            if state is previous:
                return is_first
        raise RuleError(f"`first` takes state as it is before its assignment, not `{state}`.")

    def ask_nonzero(self, expression: Expr) -> bool:
        if expression.free_symbols & self._schedules:
            return True
        if not expression.free_symbols <= set(self._hyperparameters):
            raise RuleError(
                f"`nonzero` asks about hyperparameters, but `{expression}` changes with the "
                "tensor or the step. Use `where(sympy.Ne(x, 0), a, b)`."
            )
        self._answers[expression] = is_nonzero(expression, self._hyperparameters, self._numbers)
        return self._answers[expression]

    def ask_rank(self) -> int:
        self.asked.add("rank")
        return len(self._shape)

    def ask_shape(self) -> Shape:
        self.asked.add("shape")
        return self._shape

    def ask_shapes(self, values: Sequence[Expr]) -> list[Shape]:
        """State that has neither a start nor an equation yet is taken for one number."""
        given = dict.fromkeys((self.weight, self.gradient), self.ask_shape())
        state = {
            previous: [found[key] for found in (self._initial, self._latest) if key in found]
            for key, (previous, _, _) in self._previous.items()
        }
        return list(map(Shapes(given, self._assignments, state).of, values))

    def finish(self, result: Any, location: Location) -> None:
        """Record what the rule has returned."""
        if result is None:
            raise RuleError(
                "the rule returns nothing. End it with `return <the new weight>` or "
                "`return descend(update)`.",
                location,
            )
        if isinstance(result, Descent):
            parts = {"decay": result.decay, "update": result.update}
            named = [self._record(name, v, location) for name, v in parts.items() if v != 0]
            result = self.weight - Add(*named)
        self._new_weight = self._record("w_next", result, location)
        for action, listener in self._afterwards:
            listener.finished(self._new_weight)
            with self.listening(listener):
                action(self._new_weight)

    def trace(self) -> Trace:
        """All that was recorded, after `finish`."""
        if self.optional_state and not self._views:
            values = (*(a.value for a in self._assignments), *self._initial.values())
            read = set().union(*(value.free_symbols for value in values))
            for key in self.optional_state:
                if read.isdisjoint(self._previous[key][:2]):
                    del self._previous[key]
        public = self._public_names(self._previous)
        trace = Trace(
            name=self.name,
            weight=self.weight,
            gradient=self.gradient,
            step=self.step,
            model_step=self._model_step,
            new_weight=self._new_weight,
            hyperparameters=tuple(self._hyperparameters),
            state=tuple(self._variable(key, public[key]) for key in self._previous),
            assignments=tuple(self._assignments),
            views={name: self._views[key] for key, name in self._public_names(self._views).items()},
            answers=self._answers,
            rank=len(self._shape) if self.asked else None,
            shape=self._shape if "shape" in self.asked else None,
        )
        self._refuse_unused_state(trace)
        return trace

    def _fresh(self, name: str, kind: type = Symbol) -> Symbol:
        """Not `real`: SymPy would take that for finite, and drop a test such as `abs(g) < oo`."""
        unused = unused_name(name, self._symbols)
        self._symbols[unused] = kind(unused, extended_real=True)
        return self._symbols[unused]

    def _argument(self, name: str, entry: Any) -> Any:
        if not isinstance(entry, Slots):
            return entry[0]
        if entry.length is None:
            self._hyperparameters.append(self._fresh(name))
            return self._hyperparameters[-1]
        members = {
            n: self._fresh(member_name(name, n))
            for n in range(entry.length)
            if n not in entry.absent
        }
        self._hyperparameters += members.values()
        return tuple(map(members.get, range(entry.length)))

    def _record(
        self, name: str, value: Any, location: Location, names: Names | None = None
    ) -> Symbol:
        value, location = self._admit(value, location, (names or self.names[0], name))
        self._assignments.append(Assignment(name, symbol := self._fresh(name), value, location))
        self.listener.recorded(name, symbol)
        return symbol

    def _admit(
        self, value: Any, location: Location, key: Key | None = None
    ) -> tuple[Expr, Location]:
        with located(location):
            value = self.builder.admit(value)
        return self.listener.rewrite(value, location, key)

    def _public_names(self, keys: Collection[Key]) -> dict[Key, str]:
        taken: dict[str, Key] = {}
        for names, name in sorted(keys, key=lambda key: self.names.index(key[0])):
            taken[unclaimed(name, names.prefix, taken)] = names, name
        return {key: name for name, key in taken.items()}

    def _variable(self, key: Key, public_name: str) -> StateVariable:
        previous, is_first, location = self._previous[key]
        if key not in self._latest and key not in self._initial:
            name, hint = key[1], self._nearest(key)
            if name in self.arguments:
                hint = f" The hyperparameter is plain `{name}`."
            hint = hint or f" Assign it, or give it a fixed value with `s.init({name}=...)`."
            raise RuleError(f"`s.{name}` is read but never assigned.{hint}", location)
        final, initial = self._latest.get(key, previous), self._initial.get(key, S.Zero)
        return StateVariable(public_name, previous, final, initial, is_first)

    def _nearest(self, key: Key) -> str:
        return suggestion(key[1], (name for names, name in self._latest if names is key[0]), "s.")

    def _refuse_unused_state(self, trace: Trace) -> None:
        """A misspelt name in `s.init` or in an assignment would leave the real state standing."""
        needed = {*trace.symbols, trace.new_weight, *(v.final for v in trace.state)}
        for key, (previous, _, location) in self._previous.items():
            if key in self._latest:
                continue
            if previous not in trace.symbols:
                hint = self._nearest(key) or " Remove it."
                raise RuleError(f"`s.{key[1]}` is initialised but never used.{hint}", location)
            for a in trace.assignments:
                if a.value.has(previous) and a.symbol not in needed:
                    raise RuleError(
                        f"`s.{a.name}` is assigned and never read, and `s.{key[1]}` never changes."
                        f" Did you mean `s.{key[1]}`?",
                        a.location,
                    )
