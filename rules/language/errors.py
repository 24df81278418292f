"""Mistakes in a rule, and where the user made them."""

import difflib
import os
import sys
import traceback
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager
from functools import cache
from types import FrameType
from typing import Any, NamedTuple

SYMPY, STANDARD, ARRAYS, LANGUAGE, USER = range(5)
"""Whose code a frame runs."""
_PACKAGES = {"sympy": SYMPY, "mpmath": SYMPY, "numpy": ARRAYS, "torch": ARRAYS}


class Location(NamedTuple):
    """A line of the user's source."""

    file: str
    line: int

    def __str__(self) -> str:
        return f"{self.file}:{self.line}"


class RuleError(ValueError):
    """A rule cannot be compiled as written. The message gives the place and the way out."""

    depends_on_shape = False
    is_mistake = False
    """False if the rule itself refused, by raising an error or by unpacking `w.shape`."""

    def __init__(self, problem: str, location: Location | None = None, rule: str = "") -> None:
        super().__init__(problem, location, rule)
        self.problem, self.location, self.rule = problem, location, rule

    def __str__(self) -> str:
        place = [str(self.location)] if self.location else []
        place += [f"rule {self.rule!r}"] if self.rule else []
        return f"{', '.join(place)}: {self.problem}" if place else self.problem


@contextmanager
def located(location: Location, rule: str = "") -> Iterator[None]:
    """Give a location to a `RuleError` that has none."""
    try:
        yield
    except RuleError as error:
        raise RuleError(error.problem, error.location or location, rule) from None


def owner_of(scope: dict[str, Any]) -> int:
    """Whose code has these globals."""
    return _owner(scope.get("__name__") or "", scope.get("__file__") or "")


@cache
def _owner(module: str, file: str) -> int:
    package = module.partition(".")[0]
    if module.startswith(f"{__package__}."):
        return LANGUAGE
    # By its file too, as a user's may well be called sched.py or code.py.
    standard = os.path.join(os.path.dirname(difflib.__file__), package)
    if package in sys.stdlib_module_names and file.startswith(standard):
        return STANDARD
    return _PACKAGES.get(package, USER)


def is_user_frame(frame: FrameType) -> bool:
    """Whether a frame runs a rule's own code rather than a library's or this language's."""
    return owner_of(frame.f_globals) == USER


def callers() -> Iterator[FrameType]:
    """The current call stack, innermost first."""
    return (frame for frame, _ in traceback.walk_stack(sys._getframe(1)))


def here() -> Location:
    """The user's line that is running now."""
    frame = next(filter(is_user_frame, callers()))
    return Location(frame.f_code.co_filename, frame.f_lineno)


def raised_at(error: BaseException) -> Location | None:
    """The last of the user's lines on the way to an exception."""
    steps = traceback.walk_tb(error.__traceback__)
    places = [Location(f.f_code.co_filename, line) for f, line in steps if is_user_frame(f)]
    return places[-1] if places else None


def is_refusal(error: BaseException) -> bool:
    """Whether the rule's own code raised the error, as it does for a shape that it cannot take."""
    *_, (frame, _) = traceback.walk_tb(error.__traceback__)
    return isinstance(error, ValueError | IndexError | AssertionError) and is_user_frame(frame)


def suggestion(name: str, known: Iterable[str], prefix: str = "") -> str:
    """A sentence that names the nearest known word, or nothing."""
    close = difflib.get_close_matches(name, list(known), n=1)
    return f" Did you mean `{prefix}{close[0]}`?" if close else ""


def suggestion_or_list(name: str, known: Collection[str], lead: str = "It has") -> str:
    """A sentence that names the nearest known word, or else all of them."""
    return suggestion(name, known) or f" {lead}: {', '.join(known) or 'none'}."
