"""Notice, on every step and at C speed, that something a kernel relies on has changed."""

from collections.abc import Mapping, Sequence
from itertools import chain
from operator import attrgetter, is_, itemgetter
from typing import Any

from torch import Tensor
from torch._C._dynamo.guards import TensorGuards

from .groups import Group
from .homes import is_dtensor
from .layout import why_not_plain
from .state import Entry

_params_of = itemgetter("params")
_shard_of = attrgetter("_local_tensor")
grad_of = attrgetter("grad")
address_of = Tensor.data_ptr


def guard(tensors: Sequence[Tensor]) -> Any:
    """A function of as many tensors: have they the same types, dtypes, devices, shapes, strides?"""
    return TensorGuards(*tensors, dynamic_dims_sizes=None, dynamic_dims_strides=None).check


def same_objects(now: Sequence[Any], before: Sequence[Any]) -> bool:
    return len(now) == len(before) and all(map(is_, now, before))


class Snapshot:
    """The parameters and their state, as a plan saw them."""

    def __init__(
        self,
        groups: Sequence[Group],
        state: Mapping[Tensor, Entry],
        stepped: Sequence[Tensor],
        watches_gradients: bool,
    ) -> None:
        self._sizes = list(map(len, map(_params_of, groups)))
        self._listed = list(chain.from_iterable(map(_params_of, groups)))
        taking_part = set(map(id, stepped))
        self._idle = [p for p in self._listed if watches_gradients and id(p) not in taking_part]
        self._stepped = [_shard_of(p) if is_dtensor(p) else p for p in stepped]
        self._guard = guard(self._stepped)
        self._owners = list(state)
        self._values = _values_of(state)
        tensors = [*stepped, *(value for value in self._values if isinstance(value, Tensor))]
        self._wrappers = list(filter(is_dtensor, tensors))
        self._shards = list(map(_shard_of, self._wrappers))
        self._tensors = [x for x in tensors + self._shards if not why_not_plain(x)]
        self._addresses = list(map(address_of, self._tensors))
        # Held so that no other tensor can turn up at the address of state that was moved away.
        others = (x for x in self._tensors if id(x) not in taking_part)
        self._storages = [tensor.untyped_storage() for tensor in others]

    def holds(self, groups: Sequence[Group], state: Mapping[Tensor, Entry]) -> bool:
        lists = list(map(_params_of, groups))
        return (
            list(map(len, lists)) == self._sizes
            and all(map(is_, chain.from_iterable(lists), self._listed))
            and all(map(is_, map(_shard_of, self._wrappers), self._shards))
            and self._guard(*self._stepped)
            and same_objects(list(state), self._owners)
            and same_objects(_values_of(state), self._values)
            and list(map(address_of, self._tensors)) == self._addresses
            and all(grad is None for grad in map(grad_of, self._idle))
        )


def _values_of(state: Mapping[Tensor, Entry]) -> list[Any]:
    try:
        return list(chain.from_iterable(map(dict.values, state.values())))
    except TypeError:  # Someone keeps a value of their own beside the parameters' entries.
        return [v for entry in state.values() if isinstance(entry, dict) for v in entry.values()]
