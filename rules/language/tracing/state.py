"""The `s` that a rule's function is given."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from symstep.rules.language.errors import RuleError, here

from .names import Names
from .tracer import Tracer


class State:
    """The `s` of a rule, which holds its named equations and its state.

    `s.x = ...` names an equation, and `s.x` reads it. A name that is read before it is assigned is
    state: it starts at 0, and is kept in `optimizer.state[p]["x"]`. `s.t` is the parameter's step
    count, from 1, and `s.model_t` is one count for the whole model.
    """

    def __init__(self, tracer: Tracer, names: Names) -> None:
        vars(self).update(_tracer=tracer, _names=names)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        return self._tracer.read((self._names, name), here())

    def __setattr__(self, name: str, value: Any) -> None:
        self._tracer.assign((self._names, name), value, here())

    def __bool__(self) -> bool:
        raise RuleError("`s` is never empty. Start state with `s.init`, or ask `first(s.x)`.")

    def init(self, **initial: Any) -> None:
        """Give state an initial value other than 0, from `w`, the first `g` or hyperparameters."""
        for name, value in initial.items():
            self._tracer.initialise((self._names, name), value, here())

    def view(self, **views: Any) -> None:
        """Name other weights, made from `w` and the new state, for `optimizer.view(name)`."""
        for name, value in views.items():
            self._tracer.add_view((self._names, name), value, here())


@contextmanager
def separate_state(s: State, prefix: str) -> Iterator[State]:
    """Another `s` in the same trace. The one that is left sooner has the first claim to a name."""
    names = Names(prefix)
    yield State(s._tracer, names)
    s._tracer.names.append(names)
