"""Follow the groups' values from step to step."""

import math
from collections.abc import Mapping, Sequence
from copy import copy
from itertools import chain
from operator import call, itemgetter
from typing import Any

from torch import Tensor

from symstep.rules.language import Rule, Trace
from symstep.rules.language.hyperparameters import Input, Keyword

from .groups import SETTINGS, Group
from .members import Member
from .watch import same_objects

_settings_of = itemgetter(*SETTINGS)


class Settings:
    """`numbers` has each group's hyperparameters: floats, `Input`s and device tensors."""

    def __init__(
        self, groups: Sequence[Group], rules: Mapping[str, Rule], members: Sequence[Member]
    ) -> None:
        self._rules = rules
        self._fixed = [tuple(map(copy, _settings_of(group))) for group in groups]
        self._readers = [itemgetter(*SETTINGS, *rules[group["rule"]].settable) for group in groups]
        self._traces: list[dict[Trace, tuple[int, ...]]] = [{} for _ in groups]
        for member in members:
            self._traces[member.group][member.trace] = member.home.shape
        self._values: list[Any] = []
        self.numbers: list[list[Any]] = []

    def refresh(self, groups: Sequence[Group]) -> bool:
        """Make `numbers` a new list if any changed. Return False if other kernels are due."""
        try:
            values = list(chain.from_iterable(map(call, self._readers, groups)))
        except KeyError:
            return False
        if same_objects(values, self._values):
            return True
        if list(map(_settings_of, groups)) != self._fixed:
            return False
        numbers = []
        for group, traces in zip(groups, self._traces, strict=True):
            rule = self._rules[group["rule"]]
            binding = rule.bind(group)
            if any(rule.variant(binding, shape) is not trace for trace, shape in traces.items()):
                return False
            numbers.append([x if type(x) is float else _read(x) for x in binding.numbers])
        self.numbers = numbers
        self._values = [] if any(map(_can_change_in_place, values)) else values
        return True


def same_numbers(a: list[list[Any]], b: list[list[Any]]) -> bool:
    """Tensors on a device count as the same if they are one object."""
    pairs = zip(chain.from_iterable(a), chain.from_iterable(b), strict=True)
    return all(x == y if type(x) is type(y) is float else x is y for x, y in pairs)


def with_inputs(numbers: list[list[Any]], inputs: Mapping[str, Any]) -> list[list[Any]]:
    """Put in what this call of `step` was given."""
    read = {name: _read(Keyword(name).read_number(value)) for name, value in inputs.items()}
    return [[read.get(x.name, 0.0) if type(x) is Input else x for x in row] for row in numbers]


def _read(tensor: Any) -> Any:
    if not (isinstance(tensor, Tensor) and tensor.is_cpu):
        return tensor
    if math.isnan(value := float(tensor.item())):
        raise ValueError("A hyperparameter given as a tensor is NaN.")
    return value


def _can_change_in_place(value: Any) -> bool:
    if type(value) is tuple:
        return any(map(_can_change_in_place, value))
    if isinstance(value, Tensor):
        return value.is_cpu
    return not isinstance(value, float | int | str | None)
