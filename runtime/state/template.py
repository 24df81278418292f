"""The state that `torch.distributed.checkpoint` is given to save, or to load into.

It loads in place, and only the keys that it is given. So it gets an entry for every parameter, and
what a load did not write must not be taken for a checkpoint's zeros.
"""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from symstep.codegen.state import StateSpec
from symstep.rules.language.trace import STEP_KEY
from symstep.runtime.groups import Group
from symstep.runtime.params.adapters import local_of
from symstep.runtime.params.bind import BoundParam

from .allocate import ParamState, holds_state, is_untouched, version_stamps
from .convert import found_in

ADVICE = (
    "A distributed checkpoint fills only the keys that the loading optimizer has. Load it with the "
    "`state_format` and options that it was saved with, and change them afterwards."
)


class Template:
    """The offered state, from the first request until the next step or load."""

    def __init__(self) -> None:
        self.state: dict[Any, Any] = {}
        """As that package sees it: with the hidden keys."""
        self.fresh: dict[Tensor, BoundParam] = {}
        """The parameters that were given state only for this."""
        self._marks: dict[Tensor, ParamState] = {}

    def offer(
        self, bound_params: Sequence[BoundParam], before: Mapping[Any, Any], after: Any
    ) -> None:
        self.fresh |= {x.param: x for x in bound_params if not holds_state(x, before)}
        for bound in bound_params:  # An earlier request may have been filled since.
            earlier, entry = self._marks.get(bound.param, {}), after[bound.param]
            kept = {key: mark for key, mark in earlier.items() if mark[0] is entry.get(key)}
            self._marks[bound.param] = version_stamps(entry) | kept
        self.state = defaultdict(dict, after)

    def filled(self, param: Any, entry: Any) -> Any:
        """An entry without the tensors that a load left as they were."""
        if not (isinstance(param, Tensor) and param in self._marks and isinstance(entry, dict)):
            return entry
        seen = self._marks[param]
        untouched = {key for key in entry if is_untouched(entry, key, seen)}
        if param not in self.fresh and STEP_KEY in untouched:
            return entry  # Handed back, and not loaded into.
        empty = {key for key in untouched if not local_of(entry[key]).numel()}
        if untouched < seen.keys() & entry.keys():
            untouched -= empty  # A load has nothing to write there.
        return {key: value for key, value in entry.items() if key not in untouched}

    def require_encoded_state(
        self, bound_params: Sequence[BoundParam], state: Mapping[Any, ParamState]
    ) -> None:
        """Refuse a load that filled some state for no parameter whose keys depend on the format."""
        is_missing: dict[str, bool] = {}
        for bound in (x for x in bound_params if x.param in self._marks and x.local.numel()):
            for spec in (
                spec for spec in bound.program.state if spec.parts[0].ref.name != spec.key
            ):
                if is_missing.get(spec.key, True):
                    is_missing[spec.key] = self._lacks(bound, spec, state.get(bound.param, {}))
        for key in (key for key, verdict in is_missing.items() if verdict):
            raise ValueError(f"The load did not fill the state `{key}`. {ADVICE}")

    def _lacks(self, bound: BoundParam, spec: StateSpec, entry: ParamState) -> bool:
        if not (held := found_in(entry, spec)):
            return True
        key, seen = held.parts[-1].ref.name, self._marks[bound.param]
        if key not in seen or entry[key] is seen[key][0]:
            return is_untouched(entry, key, seen)
        # The template was copied, as to the CPU. Then only the values give it away.
        value, offered = (bound.adapter.localise(x, (0,)) for x in (entry[key], seen[key][0]))
        has_other_count = float(entry.get(STEP_KEY, 0)) != float(seen[STEP_KEY][0])
        return has_other_count and torch.equal(value.to(offered), offered)


def has_loaded_groups(saved: Sequence[Group], live: Sequence[Group]) -> bool:
    """Whether groups were read from a file, whose numbers are equal but other objects."""
    pairs = ((x, b.get(key)) for a, b in zip(saved, live, strict=False) for key, x in a.items())
    return any(type(x) is type(y) is float and x == y and x is not y for x, y in pairs)
