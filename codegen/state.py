"""The description of one named state: its domain, its encoding and its start."""

from functools import lru_cache
from typing import Any, NamedTuple

from sympy import sympify

from .formats.base import Encoding, Part
from .formats.floats import Floats
from .ir import Domain, DType, Ref, Scope, Space

FLAG_SUFFIX = "_initialized"
"""Added to a state's key for the flag that says whether the state has started."""


class StateSpec(NamedTuple):
    """One named state, held in one or more entries of `optimizer.state[p]`."""

    key: str
    domain: Domain
    encoding: Encoding = Floats(DType.F64)
    initial: Any = 0.0
    """A number, or a SymPy expression that the kernel evaluates when `flag` is zero."""
    flag: str | None = None

    @property
    def scope(self) -> Scope:
        return self.domain.scope

    @property
    def parts(self) -> tuple[Part, ...]:
        return _parts(self.key, self.encoding if self.domain.is_array else None)

    @property
    def start(self) -> float:
        """What it holds before its first step. A start that is computed replaces that then."""
        return _number(self.initial)


@lru_cache(maxsize=1024)
def _parts(key: str, encoding: Encoding | None) -> tuple[Part, ...]:
    return encoding.parts(key) if encoding else (Part(Ref(Space.SCALAR, key), DType.F64),)


@lru_cache(maxsize=1024, typed=True)
def _number(initial: Any) -> float:
    return float(initial) if sympify(initial).is_number else 0.0
