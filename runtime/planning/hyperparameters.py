"""Follow the groups' values from step to step."""

import math
from collections.abc import Mapping, Sequence
from copy import copy
from itertools import chain, compress, count
from operator import call, is_not, itemgetter
from typing import Any

from sympy import Mul
from torch import Tensor

from symstep.codegen.analysis.bounds import Bands, bands_of
from symstep.codegen.analysis.compressibility import verdicts
from symstep.rules.language import Rule, Trace
from symstep.rules.language.keywords import Binding, Input, Slots, read_number
from symstep.rules.language.trace import Shape
from symstep.runtime import cuda
from symstep.runtime.groups import MUST_APPLY, SETTINGS, Group
from symstep.runtime.params.bind import BoundParam

from .validity import same_objects

_settings_of = itemgetter(*SETTINGS)


class Hyperparameters:
    """Reads the groups. `numbers` has a list for each: floats, `Input`s and device tensors."""

    def __init__(
        self, groups: Sequence[Group], rules: Mapping[str, Rule], bound_params: Sequence[BoundParam]
    ) -> None:
        traces: list[dict[Trace, Shape]] = [{} for _ in groups]
        for bound in bound_params:
            traces[bound.group][bound.trace] = bound.adapter.shape
        pairs = zip(groups, traces, strict=True)
        self._groups = [_GroupValues(group, rules[group["rule"]], found) for group, found in pairs]
        self._readers = [followed.read for followed in self._groups]
        lacking = ((n, rules[g["rule"]].keywords) for n, g in enumerate(groups))
        self._unapplied = [(n, key) for n, known in lacking for key in MUST_APPLY.keys() - known]
        self._values: list[Any] = []
        self.numbers: list[list[Any]] = []

    def refresh(self, groups: Sequence[Group]) -> bool:
        """Make `numbers` a new list if any changed. Return False if it needs other kernels."""
        try:
            rows = list(map(call, self._readers, groups))
        except KeyError:
            return False
        for number, key in self._unapplied:
            if groups[number].get(key):
                return False
        values = list(chain.from_iterable(rows))
        if same_objects(values, self._values):
            return True
        if not all(map(_GroupValues.follow, self._groups, groups, rows)):
            return False
        self.numbers = [followed.numbers for followed in self._groups]
        self._values = values if all(followed.values for followed in self._groups) else []
        return True


class _GroupValues:
    """One group's values as last read. `values` is empty if one can change in place."""

    def __init__(self, group: Group, rule: Rule, traces: dict[Trace, Shape]) -> None:
        self._rule, self._traces = rule, traces
        self._fixed = tuple(map(copy, _settings_of(group)))
        self.read = itemgetter(*SETTINGS, *rule.settable)
        self.values: tuple[Any, ...] = ()
        self.numbers: list[Any] = []
        self._indices: dict[int, int] = {}
        self._bands = (
            () if group["state_format"] == "float32" else bands_of(rule.bind(group).numbers)
        )

    def follow(self, group: Group, values: tuple[Any, ...]) -> bool:
        if not (self.values and self._patch(values)):
            binding = self._rule.bind(group)
            variants = (self._rule.variant(binding, shape) for shape in self._traces.values())
            if _settings_of(group) != self._fixed or list(variants) != list(self._traces):
                return False
            self.numbers = [x if type(x) is float else _read(x) for x in binding.numbers]
            self.values = () if any(map(_can_change_in_place, values)) else values
            self._indices = self._patchable(binding)
        return not self._bands or self._keeps_formats(bands_of(self.numbers))

    def _keeps_formats(self, bands: Bands) -> bool:
        """Whether what was proved about compact state holds for the new values too."""
        return bands == self._bands or all(
            verdicts(trace, bands) == verdicts(trace, self._bands) for trace in self._traces
        )

    def _patch(self, values: tuple[Any, ...]) -> bool:
        """What a scheduler does on every step: it puts one positive float in another's place."""
        numbers = self.numbers.copy()
        for at in compress(count(), map(is_not, values, self.values)):
            new, old = values[at], self.values[at]
            if not (at in self._indices and type(new) is type(old) is float and new > 0 < old):
                return False
            numbers[self._indices[at]] = new
        self.values, self.numbers = values, numbers
        return True

    def _patchable(self, binding: Binding) -> dict[int, int]:
        """Each single value's index in `numbers`, unless `nonzero(1 - x)` or the like may turn."""
        questions = (question for trace in self._traces for question in trace.answers)
        if not all(x.is_Symbol for question in questions for x in Mul.make_args(question)):
            return {}
        positions = {name: at for at, name in enumerate(self._rule.settable, len(SETTINGS))}
        indices, index = {}, 0
        for name, entry in zip(self._rule.keywords, binding.form, strict=True):
            if isinstance(entry, Slots):
                if entry.length is None and name in positions:
                    indices[positions[name]] = index
                index += entry.count
        return indices


def same_numbers(a: list[list[Any]], b: list[list[Any]]) -> bool:
    """Tensors on a device count as the same if they are one object."""
    pairs = zip(chain.from_iterable(a), chain.from_iterable(b), strict=True)
    return all(x == y if type(x) is type(y) is float else x is y for x, y in pairs)


def with_inputs(numbers: list[list[Any]], inputs: Mapping[str, Any]) -> list[list[Any]]:
    """Put in what this call of `step` was given."""
    read = {name: _read(read_number(name, value)) for name, value in inputs.items()}
    return [[read.get(x.name, 0.0) if type(x) is Input else x for x in row] for row in numbers]


def _read(tensor: Any) -> Any:
    if not (isinstance(tensor, Tensor) and tensor.is_cpu):
        return tensor
    cuda.refuse_capture("a hyperparameter is a CPU tensor, and would be frozen. Move it to the GPU")
    if math.isnan(value := float(tensor.item())):
        raise ValueError("A hyperparameter given as a tensor is NaN.")
    return value


def _can_change_in_place(value: Any) -> bool:
    if type(value) is tuple:
        return any(map(_can_change_in_place, value))
    if isinstance(value, Tensor):
        return value.is_cpu
    return not isinstance(value, float | int | str | None)
