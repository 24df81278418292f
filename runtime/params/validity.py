"""Notice, on every step and at C speed, that something a kernel relies on has changed."""

from collections.abc import Mapping, Sequence
from itertools import chain
from operator import attrgetter, is_, itemgetter
from typing import Any

from torch import Tensor
from torch._C._dynamo.guards import TensorGuards

from symstep.runtime.groups import Group
from symstep.runtime.state.allocate import ParamState

from .adapters import is_dtensor, local_of
from .bind import BoundParam
from .layout import why_not_addressable

_params_of = itemgetter("params")
_shard_of = attrgetter("_local_tensor")
grad_of = attrgetter("grad")
address_of = Tensor.data_ptr


def tensor_check(tensors: Sequence[Tensor]) -> Any:
    """A function of as many tensors: have they the same types, dtypes, devices, shapes, strides?"""
    return TensorGuards(*tensors, dynamic_dims_sizes=None, dynamic_dims_strides=None).check


def same_objects(now: Sequence[Any], before: Sequence[Any]) -> bool:
    return len(now) == len(before) and all(map(is_, now, before))


class Snapshot:
    """The parameters and their rules' state, as a plan saw them. Other keys may change freely."""

    def __init__(
        self,
        groups: Sequence[Group],
        state: Mapping[Tensor, ParamState],
        bound_params: Sequence[BoundParam],
        watches_gradients: bool,
    ) -> None:
        self._sizes = list(map(len, map(_params_of, groups)))
        self._listed = list(chain.from_iterable(map(_params_of, groups)))
        stepped = [bound.param for bound in bound_params]
        taking_part = set(map(id, stepped))
        self._idle = [p for p in self._listed if watches_gradients and id(p) not in taking_part]
        self._owners = list(state)
        self._dicts = [entry for entry in state.values() if isinstance(entry, dict)]
        self._lengths = list(map(len, self._dicts))
        entries = ((bound, state.get(bound.param, {})) for bound in bound_params)
        places = [(entry, key) for m, entry in entries for key in m.state_keys if key in entry]
        self._holders, self._keys = [entry for entry, _ in places], [key for _, key in places]
        self._values = [entry[key] for entry, key in places]
        self._wrappers = list(filter(is_dtensor, stepped + self._values))
        self._shards = list(map(_shard_of, self._wrappers))
        self._shaped = [local_of(x) for x in stepped + [x for x in self._values if x.ndim]]
        self._tensor_check = tensor_check(self._shaped)
        self._tensors = [
            x for x in stepped + self._values + self._shards if not why_not_addressable(x)
        ]
        self._addresses = list(map(address_of, self._tensors))
        # Held so that no other tensor can turn up at the address of state that was moved away.
        others = (x for x in self._tensors if id(x) not in taking_part)
        self._storages = [tensor.untyped_storage() for tensor in others]

    def holds(self, groups: Sequence[Group], state: Mapping[Tensor, ParamState]) -> bool:
        lists = list(map(_params_of, groups))
        return (
            list(map(len, lists)) == self._sizes
            and all(map(is_, chain.from_iterable(lists), self._listed))
            and len(state) == len(self._owners)
            and all(map(is_, state, self._owners))
            and same_objects([e for e in state.values() if isinstance(e, dict)], self._dicts)
            and list(map(len, self._dicts)) == self._lengths
            and all(map(is_, map(dict.get, self._holders, self._keys), self._values))
            and all(map(is_, map(_shard_of, self._wrappers), self._shards))
            and self._tensor_check(*self._shaped)
            and list(map(address_of, self._tensors)) == self._addresses
            and all(grad is None for grad in map(grad_of, self._idle))
        )
