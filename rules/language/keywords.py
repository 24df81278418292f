"""A rule's keyword arguments: which are run-time numbers, which are fixed while tracing."""

import contextlib
import inspect
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from numbers import Integral, Real
from typing import Annotated, Any, NamedTuple, TypeAlias, get_args

from .errors import RuleError, suggestion

REQUIRED: Any = inspect.Parameter.empty


@dataclass(frozen=True)
class Range:
    """A hyperparameter's allowed values, from `low` to below `high`.

    Write `beta: Annotated[Hyper, Range(0.5, 1)] = 0.9`. It holds for each member of a tuple, and is
    checked when a parameter group is added.
    """

    low: float
    high: float = math.inf

    def __contains__(self, value: float) -> bool:
        return self.low <= value and (value < self.high or self.high == math.inf)

    def __str__(self) -> str:
        return f"at least {self.low}" + (f" and below {self.high}" * (self.high < math.inf))


Hyper: TypeAlias = Annotated[Any, "hyperparameter"]
NonNegative: TypeAlias = Annotated[Any, Range(0)]
Decay: TypeAlias = Annotated[Any, Range(0, 1)]
# An alias has no other way to a docstring that `help` finds.
Hyper.__doc__ = "The annotation of a hyperparameter that may have any value."
NonNegative.__doc__ = "The annotation of a hyperparameter that must be at least 0."
Decay.__doc__ = "The annotation of a hyperparameter that must be at least 0 and below 1."


def option(value: Any) -> Any:
    """Mark a default as an option, as in `rounds=option(5)`.

    The rule gets the Python value and not a symbol, and each value gets its own kernel.
    """
    return Keyword("", value, is_option=True)


@dataclass(frozen=True)
class Input:
    """Stands for a number that each call of `step` supplies."""

    name: str


def step_input() -> Any:
    """Mark a keyword as given to each step: `loss=step_input()`, and `step(loss=...)`."""
    return Keyword("", is_input=True)


@dataclass(frozen=True)
class Slots:
    """Stands for a hyperparameter in a `Binding`'s form: one number, or a tuple of `length`."""

    length: int | None
    absent: tuple[int, ...] = ()
    """The members that are None, as they may be where the default's are."""

    @property
    def count(self) -> int:
        """How many of `Binding.numbers` are this keyword's."""
        return 1 if self.length is None else self.length - len(self.absent)


_NUMBER = Slots(None)


class Binding(NamedTuple):
    """Keyword values, split into what selects a kernel and what is passed to it."""

    form: tuple[Any, ...]
    """For each keyword, `Slots` or a one-tuple of the option's value."""
    numbers: list[Any]
    """Floats, one-element tensors and `Input`s, in the order of `Trace.hyperparameters`."""


@dataclass(frozen=True)
class Keyword:
    """One keyword argument of a rule: a hyperparameter, an option or a step's input."""

    name: str
    default: Any = REQUIRED
    is_option: bool = False
    allowed: Range | None = None
    is_input: bool = False

    @classmethod
    def declare(cls, name: str, default: Any, allowed: Range | None = None) -> "Keyword":
        if isinstance(default, Keyword):  # From `option` or `step_input`.
            return replace(default, name=name)
        return cls(name, default, isinstance(default, bool | str), allowed)

    def as_parameter(self) -> inspect.Parameter:
        return inspect.Parameter(self.name, inspect.Parameter.KEYWORD_ONLY, default=self.default)

    def read(self, value: Any, numbers: list[Any]) -> Any:
        """Append the value's numbers, and return its entry in the form."""
        if self.is_option:
            return (self._read_option(value),)
        if self.is_input:
            numbers.append(Input(self.name))
            return _NUMBER
        undecided = self.default is None or self.default is REQUIRED
        if undecided and (value is None or isinstance(value, bool | str)):
            return (value,)
        is_tuple = isinstance(self.default, tuple | list)
        if not is_tuple and not (undecided and isinstance(value, Sequence)):
            numbers.append(read_number(self.name, value))
            return _NUMBER
        if not hasattr(value, "__len__") or (is_tuple and len(value) != len(self.default)):
            raise ValueError(f"`{self.name}` takes {len(self.default)} numbers, got {value!r}")
        pairs = enumerate(zip(value, self.default, strict=True)) if is_tuple else ()
        absent = tuple(n for n, (given, default) in pairs if given is default is None)
        numbers += [read_number(self.name, x) for n, x in enumerate(value) if n not in absent]
        return Slots(len(value), absent)

    def check_range(self, value: Any) -> None:
        numbers: list[Any] = []
        self.read(value, numbers)
        if self.allowed and not all(float(number) in self.allowed for number in numbers):
            raise ValueError(f"Invalid `{self.name}`: {value!r}. It must be {self.allowed}.")

    def _read_option(self, value: Any) -> Any:
        kind = type(self.default)
        if type(value) is kind or self.default is None:
            return value
        if kind is bool and (value is None or value in (0, 1)):
            return bool(value)
        if kind is str and value is None:
            return None
        if kind in (int, float) and isinstance(value, Integral):
            return kind(value)
        if kind is tuple and isinstance(value, Sequence) and not isinstance(value, str):
            return tuple(value)
        raise ValueError(f"The option `{self.name}` must be a {kind.__name__}, got {value!r}")


def read_number(name: str, value: Any) -> Any:
    """The value of a hyperparameter or of a step's input: a float, or a tensor of one element."""
    if type(value) is float or (isinstance(value, Real) and not isinstance(value, bool)):
        if not math.isnan(value):
            return float(value)
    elif hasattr(value, "data_ptr"):
        if value.numel() == 1 and not value.is_complex():
            return value
        raise ValueError(f"A tensor given as `{name}` must be 1-element and real")
    raise ValueError(f"`{name}` must be a number, got {value!r}")


def keywords_of(function: Callable[..., Any], operands: int = 3) -> tuple[Keyword, ...]:
    """Read the keywords from a function `(w, g, s, *, ...)`."""
    parameters = list(inspect.signature(function).parameters.values())
    leading, rest = parameters[:operands], parameters[operands:]
    if (
        len(leading) < operands
        or any(p.kind > p.POSITIONAL_OR_KEYWORD or p.default is not p.empty for p in leading)
        or any(p.kind in (p.VAR_POSITIONAL, p.VAR_KEYWORD) for p in rest)
    ):
        raise RuleError(
            "a rule takes the weight, the gradient and the state, then named hyperparameters: "
            "`def my_rule(w, g, s, *, lr=1e-3)`."
        )
    scope = getattr(function, "__globals__", {})
    return tuple(Keyword.declare(p.name, p.default, _range_of(p.annotation, scope)) for p in rest)


def _range_of(annotation: Any, scope: dict[str, Any]) -> Range | None:
    if isinstance(annotation, str):
        # A postponed annotation may name a type that exists only for the type checker.
        with contextlib.suppress(NameError):
            annotation = eval(annotation, scope)
    return next((mark for mark in get_args(annotation) if isinstance(mark, Range)), None)


def refuse_unknown(names: Mapping[str, Any], known: Mapping[str, Any], rule: str) -> None:
    for name in names:
        if name not in known:
            raise TypeError(
                f"Rule {rule!r} got an unexpected keyword argument `{name}`."
                f"{suggestion(name, known)} It takes: {', '.join(known) or 'none'}."
            )
