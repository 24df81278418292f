"""The optimizer's side of `optimizer.state`, which its user may change at any time."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any

from torch import Tensor

from symstep.rules.language.trace import STEP_KEY
from symstep.runtime.params.bind import BoundParam

from .allocate import ParamState, State, complete_entries, holds_state, version_stamps


class StateKeeper:
    """Writes the parameters' entries, and holds the keys that `optimizer.state` does not show.

    A class that stands for one of torch's shows only torch's keys: no flags, and for some no count.
    """

    def __init__(self, hides_flags: bool = False, hides_step: bool = False) -> None:
        self._hides_flags, self._hides_step = hides_flags, hides_step
        self._hidden: dict[Tensor, ParamState] = {}
        self._last_seen: dict[Tensor, ParamState] = {}

    def __getstate__(self) -> dict[str, Any]:
        """Version counts mean nothing in a copy."""
        return vars(self) | {"_last_seen": {}}

    def entries(self, state: Mapping[Any, Any]) -> dict[Tensor, ParamState]:
        """A copy of each parameter's entry, hidden keys included."""
        shown = {p: e for p, e in state.items() if isinstance(p, Tensor) and isinstance(e, dict)}
        return {p: self._hidden.get(p, {}) | shown.get(p, {}) for p in (*shown, *self._hidden)}

    def holding(self, bound_params: Sequence[BoundParam], state: State) -> list[BoundParam]:
        """Those of the parameters that have some of their rule's state."""
        entries = self.entries(state)
        return [bound for bound in bound_params if holds_state(bound, entries)]

    def conform(self, bound_params: Sequence[BoundParam], state: State) -> dict[Tensor, ParamState]:
        """Give each parameter a whole entry in the form that its kernels need, and return those."""
        entries = complete_entries(bound_params, self.entries(state), self._last_seen)
        self._last_seen = {p: e for p, e in self._last_seen.items() if p in state}
        for bound in bound_params:
            self.put(bound, entries[bound.param], state)
        return entries

    def adopt(self, bound_params: Sequence[BoundParam], state: State) -> None:
        """Take a state that was just loaded, with its hidden keys still showing."""
        self._hidden, self._last_seen = {}, {}
        for bound in bound_params:
            self.put(bound, dict(state[bound.param]), state)

    def put(self, bound: BoundParam, entry: ParamState, state: State) -> None:
        """Replace an entry, in such an order that an interrupt leaves no state without its flag."""
        param, hidden = bound.param, self._hidden_keys(bound)
        if hidden:
            self._hidden[param] = {key: entry[key] for key in hidden if key in entry}
        self._last_seen[param] = version_stamps(entry)
        shown = {key: value for key, value in entry.items() if key not in hidden}
        if shown or param in state:
            live = state.setdefault(param, shown)
            live.update(shown)
            for key in live.keys() - shown.keys():  # The arrays of another format.
                del live[key]

    def remove(self, param: Tensor, keys: Collection[str], state: State) -> None:
        entry = state.get(param, {})
        for key in keys:
            entry.pop(key, None)
        self._hidden.pop(param, None)
        if not entry:
            state.pop(param, None)

    def forget_all_but(self, params: Collection[Tensor]) -> None:
        self._hidden = {p: entry for p, entry in self._hidden.items() if p in params}

    def _hidden_keys(self, bound: BoundParam) -> list[str]:
        keys = [spec.flag for spec in bound.program.state if spec.flag and self._hides_flags]
        is_unread = bound.trace.step not in bound.trace.symbols
        return keys + [STEP_KEY] * (self._hides_step and is_unread)
