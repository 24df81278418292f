"""Run a rule's function on symbols and record what it assigns."""

import sys
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from itertools import count, takewhile
from types import FrameType
from typing import TYPE_CHECKING, Any

import sympy
from sympy import Expr, Symbol

from symstep.rules.language.errors import (
    Location,
    RuleError,
    callers,
    is_refusal,
    is_user_frame,
    raised_at,
    suggestion,
)
from symstep.rules.language.keywords import Binding, Keyword, Slots
from symstep.rules.language.trace import (
    MODEL_STEP_KEY,
    STEP_KEY,
    Assignment,
    Shape,
    StateVariable,
    Trace,
)

from .advice import explain
from .builder import Builder
from .names import member_name, unused_name
from .operands import TRACER, Count, Descent, Names, Operand, State
from .traps import Traps

if TYPE_CHECKING:
    from symstep.rules.language.derive.edits import Edit

Key = tuple[Names, str]

_BUILT_IN = ("t", "model_t", "init", "view")


def is_nonzero(expression: Expr, symbols: Sequence[Symbol], numbers: Sequence[Any]) -> bool:
    """Answer `nonzero` for the given hyperparameter values. A tensor counts as nonzero."""
    if expression.is_Symbol:
        value = numbers[symbols.index(expression)]
        return not isinstance(value, float) or value != 0
    if expression.is_Mul:  # Asked again whenever a scheduler steps, so it must be quick.
        return all(is_nonzero(factor, symbols, numbers) for factor in expression.args)
    known = {s: sympy.Float(v) for s, v in zip(symbols, numbers, strict=True) if type(v) is float}
    return not expression.xreplace(known).is_zero


class Tracer:
    """Collects one `Trace`."""

    def __init__(
        self, name: str, keywords: Sequence[Keyword], binding: Binding, shape: Shape
    ) -> None:
        self._name = name
        self._numbers = binding.numbers
        self._shape = shape
        self._asked: set[str] = set()
        self._symbols: dict[str, Symbol] = {}
        self.weight, self.gradient = self._fresh("w", Operand), self._fresh("g", Operand)
        self._step = self._fresh("t", Count)
        self._model_step = self._fresh("model_t", Count)
        self._hyperparameters: list[Symbol] = []
        self._arguments = {
            keyword.name: self._argument(keyword.name, entry)
            for keyword, entry in zip(keywords, binding.form, strict=True)
        }
        self._assignments: list[Assignment] = []
        self._latest: dict[Key, Symbol] = {}
        self._previous: dict[Key, tuple[Symbol, Symbol, Location]] = {}
        self._initial: dict[Key, Expr] = {}
        self._aliases: dict[Key, Key] = {}
        self._views: dict[Key, Assignment] = {}
        self._inputs = {self._arguments[k.name] for k in keywords if k.is_input}
        self._names = [Names("")]
        self._afterwards: list[tuple[Callable[[Expr], None], tuple[Edit, ...]]] = []
        self.edits: tuple[Edit, ...] = ()
        """Of the derived rules that are running, outermost first."""
        self._schedules: set[Symbol] = set()
        self._editable: set[Key] = set()
        self._draws = count()
        self._builder = Builder(self._symbols, self._assignments, (self.weight, self.gradient))
        self._answers: dict[Expr, bool] = {}
        self._sites: Counter[tuple[Any, ...]] = Counter()
        self._root: FrameType | None = None

    def run(self, function: Callable[..., Any], declared_at: Location) -> Trace:
        traps, token = Traps(self, self._builder, function), TRACER.set(self)
        try:
            self._root = sys._getframe()
            with traps.installed():
                state = State(self, self._names[0])
                result = function(self.weight, self.gradient, state, **self._arguments)
                self._finish(result, traps.last_line() or declared_at)
            self._builder.check(trace := self._trace())
            return trace
        except Exception as error:
            known = error if isinstance(error, RuleError) else RuleError(explain(error))
            location = known.location or raised_at(error) or declared_at
            placed = RuleError(known.problem, location, self._name)
            placed.depends_on_shape, placed.is_mistake = bool(self._asked), not is_refusal(error)
            raise placed from (None if known is error else error)
        finally:
            TRACER.reset(token)
            self._root = traps.frame = None  # A frame keeps its callers' variables alive.

    def read(self, key: Key, location: Location) -> Symbol:
        if key[1] in ("t", "model_t"):
            return self._step if key[1] == "t" else self._model_step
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

    def initialise(self, key: Key, value: Any, location: Location) -> None:
        key = self._aliases.get(key, key)
        name, value = key[1], self._edited(value, location)[0]
        inputs = {self.weight, self.gradient, self._step, *self._hyperparameters}
        if key in self._previous and not value.free_symbols <= inputs:
            raise RuleError(f"move `s.init({name}=...)` above the first use of `s.{name}`.")
        if self._initial.setdefault(key, value) != value:
            raise RuleError(f"`s.{name}` is initialised twice. Keep one `s.init({name}=...)`.")
        self.keep(key, location)

    def add_view(self, key: Key, value: Any, location: Location) -> None:
        value, location = self._edited(value, location)
        self._views[key] = Assignment(key[1], self._fresh(f"{key[1]}_view"), value, location)

    @contextmanager
    def own_names(self, prefix: str) -> Iterator[State]:
        """An `s` for a wrapper. What finishes tracing sooner has the first claim to a name."""
        names = Names(prefix)
        yield State(self, names)
        self._names.append(names)

    def adopt(self, called: Names, caller: Names) -> None:
        """Let a rule use the names of one that it has called, except those that it has itself."""
        known = {key: key for key in (*self._previous, *self._latest)} | self._aliases
        for (names, name), key in known.items():
            if names is called and (caller, name) not in known:
                self._aliases[caller, name] = key

    def afterwards(self, action: Callable[[Expr], None]) -> None:
        """Run more equations on the new weight, once every wrapper has had its say."""
        self._afterwards.append((action, self.edits))

    @contextmanager
    def edited_by(self, edits: tuple["Edit", ...]) -> Iterator[None]:
        before, self.edits = self.edits, edits
        try:
            yield
        finally:
            self.edits = before

    def in_place_of_hyperparameter(self, name: str, value: Expr, location: Location) -> Expr:
        """One that varies gets an equation, and counts as nonzero, as a tensor does."""
        if value.free_symbols <= set(self._hyperparameters):
            return value
        self._schedules.add(symbol := self._record(name, value, location))
        return symbol

    def is_state(self, key: Key) -> bool:
        return key in self._previous

    def next_draw(self) -> tuple[Symbol, Symbol, int]:
        return self.weight, self._step, next(self._draws)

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
        self._asked.add("rank")
        return len(self._shape)

    def ask_shape(self) -> Shape:
        self._asked.add("shape")
        return self._shape

    def call_site(self) -> str:
        """Name the running call in a way that is the same in every variant of the rule."""
        inside = takewhile(lambda frame: frame is not self._root, callers())
        stack = tuple((f.f_code.co_qualname, f.f_lasti) for f in inside if is_user_frame(f))
        self._sites[stack] += 1
        return f"{stack}#{self._sites[stack]}"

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

    def keep(self, key: Key, location: Location) -> Symbol:
        name = key[1]
        if name in (STEP_KEY, MODEL_STEP_KEY, *_BUILT_IN):
            raise RuleError(f"`s.{name}` cannot be state. The step count is `s.t`.", location)
        if key not in self._previous:
            symbols = self._fresh(f"{name}_prev"), self._fresh(f"{name}_is_first")
            self._previous[key] = (*symbols, location)
        for edit in self.edits:
            self._editable.add(key)
            edit.kept(key[1], *self._previous[key][:2])
        return self._previous[key][0]

    def _record(
        self, name: str, value: Any, location: Location, names: Names | None = None
    ) -> Symbol:
        value, location = self._edited(value, location, (names or self._names[0], name))
        self._assignments.append(Assignment(name, symbol := self._fresh(name), value, location))
        for edit in self.edits:
            edit.recorded(name, symbol)
        return symbol

    def _edited(
        self, value: Any, location: Location, key: Key | None = None
    ) -> tuple[Expr, Location]:
        """What an edit assigns for itself is seen only by those outside it."""
        value = self._expression(value, location)
        for depth, edit in reversed(list(enumerate(self.edits))):
            with self.edited_by(self.edits[:depth]):
                changed = edit.equation(*key, value) if key else edit.expression(value)
            if changed != value:
                value, location = self._expression(changed, edit.location), edit.location
        return value, location

    def _expression(self, value: Any, location: Location) -> Expr:
        try:
            return self._builder.admit(value)
        except RuleError as error:
            raise RuleError(error.problem, location) from None

    def _finish(self, result: Any, location: Location) -> None:
        if result is None:
            raise RuleError(
                "the rule returns nothing. End it with `return <the new weight>` or "
                "`return descend(update)`.",
                location,
            )
        if isinstance(result, Descent):
            parts = {"decay": result.decay, "update": result.update}
            named = [self._record(name, v, location) for name, v in parts.items() if v != 0]
            result = self.weight - sympy.Add(*named)
        self._new_weight = self._record("w_next", result, location)
        for action, edits in self._afterwards:
            for edit in edits:
                edit.scope["w_next"] = self._new_weight
            with self.edited_by(edits):
                action(self._new_weight)

    def _trace(self) -> Trace:
        if self._editable and not self._views:  # An edit may leave state that nothing reads.
            values = (*(a.value for a in self._assignments), *self._initial.values())
            read = set().union(*(value.free_symbols for value in values))
            for key in self._editable:
                if read.isdisjoint(self._previous[key][:2]):
                    del self._previous[key]
        state, public = [], self._settle(self._previous)
        for key, (previous, is_first, location) in self._previous.items():
            if key not in self._latest and key not in self._initial:
                name, hint = key[1], self._nearest(key)
                if name in self._arguments:
                    hint = f" The hyperparameter is plain `{name}`."
                hint = hint or f" Assign it, or give it a fixed value with `s.init({name}=...)`."
                raise RuleError(f"`s.{name}` is read but never assigned.{hint}", location)
            final = self._latest.get(key, previous)
            initial = self._initial.get(key, sympy.S.Zero)
            state.append(StateVariable(public[key], previous, final, initial, is_first))
        self._refuse_unused_state(state)
        self._refuse_fleeting_views(state)
        return Trace(
            name=self._name,
            weight=self.weight,
            gradient=self.gradient,
            step=self._step,
            model_step=self._model_step,
            new_weight=self._new_weight,
            hyperparameters=tuple(self._hyperparameters),
            state=tuple(state),
            assignments=tuple(self._assignments),
            views={name: self._views[key] for key, name in self._settle(self._views).items()},
            answers=self._answers,
            rank=len(self._shape) if self._asked else None,
            shape=self._shape if "shape" in self._asked else None,
        )

    def _settle(self, keys: Collection[Key]) -> dict[Key, str]:
        """The name that the user sees for each key."""
        taken: dict[str, Key] = {}
        for names, name in sorted(keys, key=lambda key: self._names.index(key[0])):
            taken[unclaimed(name, names.prefix, taken)] = names, name
        return {key: name for name, key in taken.items()}

    def _nearest(self, key: Key) -> str:
        return suggestion(key[1], (name for names, name in self._latest if names is key[0]), "s.")

    def _refuse_unused_state(self, state: Sequence[StateVariable]) -> None:
        """A misspelt name in `s.init` or in an assignment would leave the real state standing."""
        values = [a.value for a in (*self._assignments, *self._views.values())]
        used = set().union(*(x.free_symbols for x in values + [v.initial for v in state]))
        for key, variable in zip(self._previous, state, strict=True):
            if variable.final is variable.previous and variable.previous not in used:
                raise RuleError(
                    f"`s.{key[1]}` is initialised but never used."
                    + (self._nearest(key) or " Remove it."),
                    self._previous[key][2],
                )
            for a in self._assignments if variable.final is variable.previous else ():
                is_kept = a.symbol is self._new_weight or any(v.final is a.symbol for v in state)
                if a.value.has(variable.previous) and a.symbol not in used and not is_kept:
                    raise RuleError(
                        f"`s.{a.name}` is assigned and never read, and `s.{key[1]}` never changes."
                        f" Did you mean `s.{key[1]}`?",
                        a.location,
                    )

    def _refuse_fleeting_views(self, state: Sequence[StateVariable]) -> None:
        """A view is computed between steps, when the gradient and the old state are gone."""
        lasting = {self.weight, self._step, self._model_step, *self._hyperparameters} - self._inputs
        lasting |= {variable.final for variable in state}
        for assignment in self._assignments:
            if assignment.value.free_symbols <= lasting:
                lasting.add(assignment.symbol)
        for view in self._views.values():
            for symbol in sorted(view.value.free_symbols - lasting, key=str):
                raise RuleError(
                    f"the view `{view.name}` reads `{symbol}`, which is gone after the step. Use "
                    "`w`, hyperparameters, and state after its last assignment.",
                    view.location,
                )


def unclaimed(name: str, prefix: str, taken: Collection[str]) -> str:
    while name in taken:
        name = prefix + name
    return name
