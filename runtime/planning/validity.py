"""Notice, on every step and at C speed, that something a kernel relies on has changed."""

from collections.abc import Sequence
from itertools import chain, repeat
from operator import is_, itemgetter
from typing import Any

from symstep.runtime.groups import Owner
from symstep.runtime.internals import shard_of, tensor_check
from symstep.runtime.launch.gradients import Finder, address_of
from symstep.runtime.params.adapters import is_dtensor, local_of
from symstep.runtime.params.bind import BoundParam
from symstep.runtime.params.layout import why_not_addressable

_params_of = itemgetter("params")


def same_objects(now: Sequence[Any], before: Sequence[Any]) -> bool:
    return len(now) == len(before) and all(map(is_, now, before))


class Snapshot:
    """The parameters and their rules' state, as a plan saw them. Other keys may change freely."""

    def __init__(
        self, owner: Owner, bound_params: Sequence[BoundParam], watches_gradients: bool
    ) -> None:
        groups, state = owner.param_groups, owner.state
        self._sizes = list(map(len, map(_params_of, groups)))
        self._listed = list(chain.from_iterable(map(_params_of, groups)))
        stepped = [bound.param for bound in bound_params]
        taking_part = set(map(id, stepped))
        self._idle = [p for p in self._listed if watches_gradients and id(p) not in taking_part]
        self._state_keys = list(state)
        self._dicts = [entry for entry in state.values() if isinstance(entry, dict)]
        self._lengths = list(map(len, self._dicts))
        entries = ((bound, state.get(bound.param, {})) for bound in bound_params)
        places = [(entry, key) for x, entry in entries for key in x.state_keys if key in entry]
        self._holders, self._keys = [entry for entry, _ in places], [key for _, key in places]
        self._values = [entry[key] for entry, key in places]
        self._wrappers = list(filter(is_dtensor, stepped + self._values))
        self._shards = list(map(shard_of, self._wrappers))
        self._shaped = [local_of(x) for x in stepped + [x for x in self._values if x.ndim]]
        self._tensor_check = tensor_check(self._shaped)
        self._tensors = [
            x for x in stepped + self._values + self._shards if not why_not_addressable(x)
        ]
        self._addresses = list(map(address_of, self._tensors))
        # Held so that no other tensor can turn up at the address of state that was moved away.
        others = (x for x in self._tensors if id(x) not in taking_part)
        self._storages = [tensor.untyped_storage() for tensor in others]

    def holds(self, owner: Owner, find: Finder) -> bool:
        """Whether nothing has changed. It asks `find`, as another thread may be setting `.grad`."""
        lists, state = list(map(_params_of, owner.param_groups)), owner.state
        return (
            list(map(len, lists)) == self._sizes
            and all(map(is_, chain.from_iterable(lists), self._listed))
            and len(state) == len(self._state_keys)
            and all(map(is_, state, self._state_keys))
            and same_objects([e for e in state.values() if isinstance(e, dict)], self._dicts)
            and list(map(len, self._dicts)) == self._lengths
            and all(map(is_, map(dict.get, self._holders, self._keys), self._values))
            and all(map(is_, map(shard_of, self._wrappers), self._shards))
            and self._tensor_check(*self._shaped)
            and list(map(address_of, self._tensors)) == self._addresses
            and all(map(is_, map(find, self._idle), repeat(None)))
        )
