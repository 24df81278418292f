"""Run a rule's function on symbols and record what it assigns."""

import sys
from collections import Counter
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from dataclasses import dataclass
from itertools import count, takewhile
from types import FrameType
from typing import Any

import sympy
from sympy import Expr, Symbol
from sympy.core.parameters import distribute
from sympy.logic.boolalg import Boolean

from .errors import Location, RuleError, callers, here, is_user_frame, raised_at, suggestion
from .guards import BRANCH_ADVICE, guarding_python_operators
from .hyperparameters import Binding, Keyword, Slots
from .nodes import check_vocabulary
from .trace import Assignment, StateVariable, Trace

STEP_KEY = "step"
"""The key of the step count in `optimizer.state[p]`."""

_current: ContextVar["Tracer"] = ContextVar("tracer")


def current_tracer() -> "Tracer | None":
    return _current.get(None)


@dataclass(frozen=True)
class Descent:
    """A rule's result with its two parts kept apart. The new weight is `w - decay - update`."""

    update: Any
    decay: Any


class Operand(Symbol):
    """The weight or the gradient."""

    __slots__ = ()

    @property
    def ndim(self) -> int:
        return _current.get().ask_rank()


class State:
    """The `s` of a rule: assign `s.x` to name an equation, and read it to use the value."""

    def __init__(self, tracer: "Tracer") -> None:
        object.__setattr__(self, "_tracer", tracer)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        return self._tracer.read(name, here())

    def __setattr__(self, name: str, value: Any) -> None:
        self._tracer.assign(name, value, here())

    def init(self, **initial: Any) -> None:
        """Give state a starting value other than zero."""
        for name, value in initial.items():
            self._tracer.initialise(name, value, here())


def is_nonzero(expression: Expr, symbols: Sequence[Symbol], numbers: Sequence[Any]) -> bool:
    """Answer `nonzero` for the given hyperparameter values. A tensor counts as nonzero."""
    if expression.is_Symbol:
        value = numbers[symbols.index(expression)]
        return not isinstance(value, float) or value != 0
    known = {s: sympy.Float(v) for s, v in zip(symbols, numbers, strict=True) if type(v) is float}
    return not expression.xreplace(known).is_zero


class Tracer:
    """Collects one `Trace`."""

    def __init__(self, name: str, keywords: Sequence[Keyword], binding: Binding, rank: int) -> None:
        self._name = name
        self._numbers = binding.numbers
        self._rank = rank
        self._rank_was_read = False
        self._symbols: dict[str, Symbol] = {}
        self.weight, self.gradient = self._fresh("w", Operand), self._fresh("g", Operand)
        self._step = self._fresh("t")
        self._hyperparameters: list[Symbol] = []
        self._arguments = {
            keyword.name: self._argument(keyword.name, entry)
            for keyword, entry in zip(keywords, binding.form, strict=True)
        }
        self._assignments: list[Assignment] = []
        self._latest: dict[str, Symbol] = {}
        self._previous: dict[str, tuple[Symbol, Symbol, Location]] = {}
        self._initial: dict[str, Expr] = {}
        self._answers: dict[Expr, bool] = {}
        self._sites: Counter[tuple[Any, ...]] = Counter()
        self._root: FrameType | None = None

    def run(self, function: Callable[..., Any], declared_at: Location) -> Trace:
        token = _current.set(self)
        try:
            with distribute(False), guarding_python_operators():
                result, returned_at = self._call(function, declared_at)
                self._finish(result, returned_at)
            return self._trace()
        except RuleError as error:
            location = error.location or raised_at(error) or declared_at
            raise RuleError(error.problem, location, self._name) from None
        except Exception as error:
            raise RuleError(_explain(error), raised_at(error) or declared_at, self._name) from error
        finally:
            _current.reset(token)

    def read(self, name: str, location: Location) -> Symbol:
        if name == "t":
            return self._step
        return self._latest[name] if name in self._latest else self._keep(name, location)

    def assign(self, name: str, value: Any, location: Location) -> Symbol:
        if name in ("t", "init"):
            raise RuleError(f"`s.{name}` is built in and cannot be assigned. Choose another name.")
        self._latest[name] = self._record(name, value, location)
        return self._latest[name]

    def initialise(self, name: str, value: Any, location: Location) -> None:
        value = self._expression(value, location)
        inputs = {self.weight, self.gradient, self._step, *self._hyperparameters}
        if name in self._previous and not value.free_symbols <= inputs:
            raise RuleError(f"move `s.init({name}=...)` above the first use of `s.{name}`.")
        if self._initial.setdefault(name, value) != value:
            raise RuleError(f"`s.{name}` is initialised twice. Keep one `s.init({name}=...)`.")
        self._keep(name, location)

    def first_use_of(self, state: Any) -> Symbol:
        for previous, is_first, _ in self._previous.values():
            if state is previous:
                return is_first
        raise RuleError(f"`first` takes state as it is before its assignment, not `{state}`.")

    def ask_nonzero(self, expression: Expr) -> bool:
        if not expression.free_symbols <= set(self._hyperparameters):
            raise RuleError(
                f"`nonzero` asks about hyperparameters, but `{expression}` changes with the "
                "tensor or the step. Use `where(sympy.Ne(x, 0), a, b)`."
            )
        self._answers[expression] = is_nonzero(expression, self._hyperparameters, self._numbers)
        return self._answers[expression]

    def ask_rank(self) -> int:
        self._rank_was_read = True
        return self._rank

    def call_site(self) -> str:
        """Name the running call in a way that is the same in every variant of the rule."""
        inside = takewhile(lambda frame: frame is not self._root, callers())
        stack = tuple((f.f_code.co_qualname, f.f_lasti) for f in inside if is_user_frame(f))
        self._sites[stack] += 1
        return f"{stack}#{self._sites[stack]}"

    def _fresh(self, name: str, kind: type = Symbol) -> Symbol:
        candidates = (name if n == 1 else f"{name}_{n}" for n in count(1))
        unused = next(candidate for candidate in candidates if candidate not in self._symbols)
        self._symbols[unused] = kind(unused, real=True)
        return self._symbols[unused]

    def _argument(self, name: str, entry: Any) -> Any:
        if not isinstance(entry, Slots):
            return entry[0]
        if entry.length is None:
            self._hyperparameters.append(self._fresh(name))
            return self._hyperparameters[-1]
        members = [self._fresh(f"{name.removesuffix('s')}{n + 1}") for n in range(entry.length)]
        self._hyperparameters += members
        return tuple(members)

    def _keep(self, name: str, location: Location) -> Symbol:
        if name in (STEP_KEY, "t"):
            raise RuleError(f"`s.{name}` cannot be state. The step count is `s.t`.", location)
        if name not in self._previous:
            symbols = self._fresh(f"{name}_prev"), self._fresh(f"{name}_is_first")
            self._previous[name] = (*symbols, location)
        return self._previous[name][0]

    def _record(self, name: str, value: Any, location: Location) -> Symbol:
        value = self._expression(value, location)
        self._assignments.append(Assignment(name, self._fresh(name), value, location))
        return self._assignments[-1].symbol

    def _expression(self, value: Any, location: Location) -> Expr:
        try:
            expression = as_expression(value)
            check_vocabulary(expression)
        except RuleError as error:
            raise RuleError(error.problem, location) from None
        for symbol in sorted(expression.free_symbols, key=str):
            if self._symbols.get(symbol.name) != symbol:
                raise RuleError(
                    f"the symbol `{symbol}` is not part of this rule. Make it a keyword argument, "
                    "or substitute it away with `.subs`.",
                    location,
                )
        return expression

    def _call(self, function: Callable[..., Any], declared_at: Location) -> tuple[Any, Location]:
        """Call the rule, and find the line that it returned from."""
        self._root = sys._getframe()
        frames: list[FrameType] = []
        profiler = sys.getprofile()

        def note_frame(frame: FrameType, event: str, argument: Any) -> None:
            frames.append(frame)
            sys.setprofile(None)

        state = State(self)
        if profiler is None:  # A running profiler cannot always be put back, so it is left alone.
            sys.setprofile(note_frame)
        result = function(self.weight, self.gradient, state, **self._arguments)
        if frames and is_user_frame(frames[0]):
            return result, Location(frames[0].f_code.co_filename, frames[0].f_lineno)
        return result, declared_at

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
        self._record("w_next", result, location)

    def _trace(self) -> Trace:
        state = []
        for name, (previous, is_first, location) in self._previous.items():
            if name not in self._latest and name not in self._initial:
                hint = suggestion(name, self._latest, "s.")
                if name in self._arguments:
                    hint = f" The hyperparameter is plain `{name}`."
                hint = hint or f" Assign it, or give it a fixed value with `s.init({name}=...)`."
                raise RuleError(f"`s.{name}` is read but never assigned.{hint}", location)
            final = self._latest.get(name, previous)
            initial = self._initial.get(name, sympy.S.Zero)
            state.append(StateVariable(name, previous, final, initial, is_first))
        self._refuse_unused_state(state)
        return Trace(
            self._name,
            self.weight,
            self.gradient,
            self._step,
            tuple(self._hyperparameters),
            tuple(state),
            tuple(self._assignments),
            self._answers,
            self._rank if self._rank_was_read else None,
        )

    def _refuse_unused_state(self, state: Sequence[StateVariable]) -> None:
        """A misspelt name in `s.init` would leave the real state at zero."""
        values = [a.value for a in self._assignments] + [variable.initial for variable in state]
        used = set().union(*(value.free_symbols for value in values))
        for variable in state:
            if variable.final is variable.previous and variable.previous not in used:
                raise RuleError(
                    f"`s.{variable.name}` is initialised but never used."
                    + (suggestion(variable.name, self._latest, "s.") or " Remove it."),
                    self._previous[variable.name][2],
                )


def as_expression(value: Any) -> Expr:
    """Numbers become SymPy's. Text is never parsed."""
    try:
        expression = sympy.sympify(value, strict=True)
    except sympy.SympifyError:
        expression = None
    if not isinstance(expression, Expr | Boolean):
        raise RuleError(f"expected one number or SymPy expression, got {value!r}.")
    return expression


def _explain(error: Exception) -> str:
    text = str(error)
    if "truth value of Relational" in text:
        return f"Python's `if`, `and`, `or`, `max` and `min` need a known value. {BRANCH_ADVICE}"
    if "Cannot convert" in text or "as an integer" in text:
        return (
            "a symbolic value was passed where Python needs a plain number. Use SymPy's functions "
            "(`sympy.sqrt`, not `math.sqrt`), and declare a loop count as `option(5)`."
        )
    advice = ""
    if isinstance(error, TypeError | AttributeError):
        advice = (
            " Values in a rule are SymPy expressions, not tensors: use SymPy's functions and "
            "symstep's `where`, `norm`, `mean` and `size`."
        )
    return f"{type(error).__name__}: {text.rstrip('.')}.{advice}"
