"""Keeps an optimizer's plans and state in step with its groups."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor

from symstep.codegen.compiler import STEP
from symstep.codegen.lowering import Start, Task, View
from symstep.codegen.storage import Rows
from symstep.rules.language import Rule

from . import backends, flat, groups, layout
from .members import GradientKind, Member, members_of
from .plan import Plan
from .state import Entry, conformed, marks

Owner = torch.optim.Optimizer
"""Has the groups and the state. Loading replaces both, so they are never kept here."""


class Engine:
    def __init__(self, backend: str, flatten: bool, needs_gradients: bool) -> None:
        self.rules: dict[str, Rule] = {}
        self.plans: dict[Task, Plan] = {}
        self._backend, self._flatten, self._needs_gradients = backend, flatten, needs_gradients
        self._last_seen: dict[Tensor, Entry] = {}
        self._last_gradients: dict[Tensor, GradientKind] = {}

    def __getstate__(self) -> dict[str, Any]:
        """Addresses and version counts mean nothing in a copy."""
        return vars(self) | {"plans": {}, "_last_seen": {}}

    def members(self, owner: Owner, first_group: int = 0) -> list[Member]:
        return members_of(
            owner.param_groups, self.rules, owner.state, first_group, self._last_gradients
        )

    def admit(self, owner: Owner, first_group: int) -> None:
        """Check new groups in full, and only then move their parameters and give them state."""
        members = self.members(owner, first_group)
        params = [member.param for member in members]
        layout.check_disjoint(params, lambda row: members[row].label())
        for device in {param.device for param in params}:
            backends.choose(self._backend, device)
        if self._flatten:
            trained = set(map(id, params))
            for number, group in enumerate(owner.param_groups[first_group:], first_group):
                for index, param in enumerate(group["params"]):
                    if param.requires_grad or id(param) in trained:
                        flat.check_movable(param, groups.label(owner.param_groups, number, index))
            flat.flatten(params)
        if first_group and any(member.has_model_wide_state for member in members):
            members = self.members(owner)
        self.plans.clear()
        self._keep_state(owner, members)

    def adopt(self, owner: Owner) -> None:
        """Take the state as it is now for the starting point."""
        self.plans.clear()
        self._last_seen = {p: marks(e) for p, e in owner.state.items() if isinstance(p, Tensor)}

    def complete_state(self, owner: Owner) -> None:
        if not self._fitting(owner, STEP):
            self._keep_state(owner, self.members(owner))

    def step_as_planned(self, owner: Owner, inputs: Mapping[str, Any]) -> bool:
        plan = self.plans.get(STEP)
        return plan is not None and plan.run(owner.param_groups, owner.state, inputs)

    def step_afresh(self, owner: Owner, inputs: Mapping[str, Any]) -> None:
        self.plans.clear()
        members = self.members(owner)
        plan = self._prepare(owner, members, STEP)
        self._last_gradients = {member.param: member.gradient_kind for member in members}
        if unstarted := [m for m in _lazy_members(plan) if not _has_started(m, owner.state)]:
            self._run(self._prepare(owner, unstarted, Start()), owner, {})
        self._run(plan, owner, inputs)
        self.plans[STEP] = plan

    def view_names(self, owner: Owner) -> list[str]:
        plan = self._fitting(owner, STEP)
        members = [b.members[0] for b in plan.buckets] if plan else self.members(owner)
        return list(dict.fromkeys(name for member in members for name in member.trace.views))

    def has_view(self, owner: Owner, name: str) -> bool:
        return name in self.view_names(owner)

    def prepare_view(self, owner: Owner, name: str) -> tuple[list[Tensor], Callable[[], None]]:
        """The parameters that have the view, and what writes it over them."""
        if not (plan := self._fitting(owner, View(name))):
            members = [member for member in self.members(owner) if name in member.trace.views]
            plan = self.plans[View(name)] = self._prepare(owner, members, View(name))
        params = [member.param for bucket in plan.buckets for member in bucket.members]
        return params, partial(self._run, plan, owner, {})

    def _fitting(self, owner: Owner, task: Task) -> Plan | None:
        plan = self.plans.get(task)
        return plan if plan and plan.fits(owner.param_groups, owner.state) else None

    def _prepare(self, owner: Owner, members: list[Member], task: Task) -> Plan:
        param_groups = owner.param_groups
        plan = Plan(param_groups, self.rules, members, self._backend, task, self._needs_gradients)
        self._keep_state(owner, members)
        plan.attach(param_groups, owner.state)
        return plan

    @staticmethod
    def _run(plan: Plan, owner: Owner, inputs: Mapping[str, Any]) -> None:
        if not plan.run(owner.param_groups, owner.state, inputs):
            raise RuntimeError("The parameters changed while their step was being prepared.")

    def _keep_state(self, owner: Owner, members: list[Member]) -> None:
        entries = conformed(members, owner.state, self._last_seen)
        for param, entry in entries.items():
            owner.state.setdefault(param, {}).update(entry)
        self._last_seen = {p: e for p, e in self._last_seen.items() if p in owner.state}
        self._last_seen |= {param: marks(entry) for param, entry in entries.items()}


def _lazy_members(plan: Plan) -> list[Member]:
    lazy = (b for b in plan.buckets if any(grid.rows is Rows.LISTED for grid in b.blocks))
    return [member for bucket in lazy for member in bucket.members]


def _has_started(member: Member, state: Mapping[Tensor, Entry]) -> bool:
    return all(state[member.param][spec.flag] for spec in member.program.state if spec.flag)
