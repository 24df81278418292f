"""A plan: the buckets and launches of a step, valid until a tensor or a variant changes."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import accumulate, pairwise
from typing import Any

import torch
from torch import Tensor

from symstep.codegen import model_wide
from symstep.codegen.compiler import plan
from symstep.codegen.dialects import DIALECTS
from symstep.rules.language import Rule, RuleError

from . import backends, layout
from .bucket import Bucket
from .exchange import Combine, interleave
from .gradients import Gradients
from .groups import Group, Member
from .settings import Settings
from .state import Entry
from .watch import Snapshot


class Plan:
    """Building one checks and compiles, and writes nothing."""

    def __init__(
        self,
        groups: Sequence[Group],
        rules: Mapping[str, Rule],
        members: Sequence[Member],
        backend: str,
    ) -> None:
        layout.check_disjoint([m.param for m in members], lambda row: members[row].label())
        owed = model_wide.contributions({member.trace: member.program for member in members})
        sorted_members: dict[tuple[Any, ...], list[Member]] = {}
        for member in members:
            key = (member.trace, member.storage, member.param.device)
            sorted_members.setdefault(key, []).append(member)

        self.buckets: list[Bucket] = []
        self._launchers: list[backends.Launcher] = []
        for (trace, storage, device), alike in sorted_members.items():
            name = backends.choose(backend, device)
            if name == "torch":  # It indexes tensors logically, whatever their layout.
                storage = replace(storage, permuted_dims=0)
            bucket = Bucket(plan(trace, storage, owed[trace]), alike, groups, DIALECTS[name].block)
            self.buckets.append(bucket)
            self._launchers.append(backends.launcher_for(name)(bucket))
        ends = accumulate((len(bucket.members) for bucket in self.buckets), initial=0)
        self._rows = [slice(*bounds) for bounds in pairwise(ends)]
        self._members = [member for bucket in self.buckets for member in bucket.members]
        self._work = interleave(self.buckets)
        self._agreements = _agreements(self.buckets)
        self._settings = Settings(groups, rules, members)
        self._gradients = Gradients(self._members)
        self._numbers: list[list[Any]] | None = None

    def attach(self, groups: Sequence[Group], state: Mapping[Tensor, Entry]) -> None:
        """Point the tables at the state, once it is in the form that the kernels need."""
        for bucket in self.buckets:
            bucket.set_state([state[member.param] for member in bucket.members])
        self._snapshot = Snapshot(groups, state, [member.param for member in self._members])

    def fits(self, groups: Sequence[Group], state: Mapping[Tensor, Entry]) -> bool:
        return self._snapshot.holds(groups, state) and self._settings.refresh(groups)

    def step(self, groups: Sequence[Group], state: Mapping[Tensor, Entry]) -> bool:
        """Take a step. If this plan no longer fits, write nothing and return False."""
        gradients = self._gradients
        found = gradients.read() if self.fits(groups, state) else None
        if found is None:
            return False
        grads, moved = found
        if moved:
            for bucket, rows in zip(self.buckets, self._rows, strict=True):
                bucket.set_active(gradients.active[rows])
                bucket.set_gradient_addresses(gradients.addresses[rows])
        if gradients.stepped:
            self._send_hyperparameters()
            for bucket in self.buckets:
                bucket.publish()
            # Raw writes are invisible to autograd, which must refuse a stale backward pass.
            torch.autograd.graph.increment_version(gradients.stepped)
            for item in self._work:
                if isinstance(item, Combine):
                    item()
                else:
                    self._launchers[item[0]].launch(item[1], grads[self._rows[item[0]]])
        return True

    def _send_hyperparameters(self) -> None:
        numbers = self._settings.numbers
        if numbers is not self._numbers:
            for (rule, name), places in self._agreements.items():
                values = (numbers[group][column] for group, column in places)
                if len({value if type(value) is float else id(value) for value in values}) > 1:
                    raise ValueError(
                        f"`{name}` feeds the model-wide state of rule {rule!r}, so it must be the "
                        "same in all of that rule's parameter groups."
                    )
            for bucket in self.buckets:
                bucket.set_hyperparameters(numbers)
            self._numbers = numbers


def _agreements(buckets: Sequence[Bucket]) -> dict[tuple[str, str], set[tuple[int, int]]]:
    """For each hyperparameter that model-wide state reads, the groups and columns that hold it."""
    recipes: dict[str, dict[str, Any]] = {}
    places: dict[tuple[str, str], set[tuple[int, int]]] = {}
    for bucket in buckets:
        program, shared = bucket.program, model_wide.shared_state(bucket.program)
        if recipes.setdefault(program.name, shared.recipes) != shared.recipes:
            raise RuleError(
                "its parameter groups would advance the model-wide state in different ways. Give "
                "them the same options.",
                bucket.members[0].trace.assignments[0].location,
                program.name,
            )
        for name in shared.hyperparameters:
            column = program.hyperparameters.index(name)
            groups = {(member.group, column) for member in bucket.members}
            places.setdefault((program.name, name), set()).update(groups)
    return places
