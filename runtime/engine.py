"""Keeps an optimizer's plans and state in step with its groups."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor

from symstep.codegen.compiler import STEP
from symstep.codegen.storage import Rows
from symstep.codegen.tasks import Start, Step, Task, View
from symstep.rules.language import Rule

from . import backends, cuda, flat, layout, refusals
from .gradients import Finder
from .homes import ComplexHome
from .members import Census, GradientKind, Member
from .offload import Offload
from .options import Options
from .plan import Plan
from .probes import Probes
from .state import Entry, conformed, marks
from .watch import grad_of

Owner = torch.optim.Optimizer
"""Has the groups and the state. Loading replaces both, so they are never kept here."""


class Engine:
    def __init__(self, options: Options, needs_gradients: bool) -> None:
        self.options, self.probes = options, Probes()
        self.census = Census(takes_frozen=not needs_gradients)
        self.plans: dict[Task, Plan] = {}
        self.timeline = cuda.Timeline()
        self._captured: list[Plan] = []
        """A graph may be replayed after its plan was replaced, and must find that plan's memory."""
        self._needs_gradients = needs_gradients
        self._last_seen: dict[Tensor, Entry] = {}
        self._offload = Offload() if options.offload else None
        if self._offload:
            self.census.home_of = self._offload.home_of
        wrapper = refusals.partitioning_wrapper()
        self._is_partitioned = wrapper is not None and wrapper.world_size > 1
        if self._is_partitioned:
            self.census.positions = {param: n for n, param in enumerate(wrapper._all_params)}

    def __getstate__(self) -> dict[str, Any]:
        """Addresses and version counts mean nothing in a copy."""
        return vars(self) | {"plans": {}, "_captured": [], "_last_seen": {}}

    @property
    def rules(self) -> dict[str, Rule]:
        return self.census.rules

    def members(self, owner: Owner, first_group: int = 0) -> list[Member]:
        members = self.census.members(owner.param_groups, owner.state, first_group)
        refusals.check(members, self.rules, self.options, self._is_partitioned)
        self.timeline.join({member.param.device for member in members})
        return members

    def admit(self, owner: Owner, first_group: int) -> None:
        """Check new groups in full, and only then move their parameters and give them state."""
        members = self.members(owner, first_group)
        self._check_disjoint(members)
        for device in {member.local.device for member in members}:
            backends.choose(self.options.backend, device)
        if self.options.flatten:
            for home in (m.home for m in members if isinstance(m.home, ComplexHome)):
                del home.local  # It would count as an alias of its parameter.
            flat.flatten(owner.param_groups, first_group, [member.param for member in members])
            members = self.members(owner, first_group)
        if first_group and any(member.has_model_wide_state for member in members):
            members = self.members(owner)
        self.plans.clear()
        self._keep_state(owner, members)

    def adopt(self, owner: Owner) -> None:
        """Take the state as it is now for the starting point."""
        self.plans.clear()
        self._last_seen = {p: marks(e) for p, e in owner.state.items() if isinstance(p, Tensor)}

    def complete_state(self, owner: Owner) -> None:
        self.timeline.join()
        if not self.fitting(owner, STEP):
            self._keep_state(owner, self.members(owner))

    def step(self, owner: Owner, inputs: Mapping[str, Any], find: Finder = grad_of) -> None:
        self.timeline.join()
        if not self._offload:
            self._step(owner, inputs, find)
            return
        plan = self.fitting(owner, STEP)
        members = plan.members if plan else self.members(owner)
        at_once = self.options.skip_nonfinite or any(m.program.why_not_in_parts for m in members)
        homes, work = [member.home for member in members], partial(self._step, owner, inputs)
        self._offload.run(homes, find if self._needs_gradients else None, work, at_once)

    def view_names(self, owner: Owner) -> list[str]:
        plan = self.fitting(owner, STEP)
        members = [b.members[0] for b in plan.buckets] if plan else self.members(owner)
        return list(dict.fromkeys(name for member in members for name in member.trace.views))

    def prepare_view(self, owner: Owner, name: str) -> tuple[list[Tensor], Callable[[], None]]:
        """The parameters that have the view, and what writes it over them."""
        cuda.refuse_capture("it enters a view, of which a replay would not tell the optimizer")
        if self._is_partitioned:
            raise ValueError(
                "Under ZeroRedundancyOptimizer a view would cover only this rank's part."
            )
        if not (plan := self.fitting(owner, View(name))):
            members = [member for member in self.members(owner) if name in member.trace.views]
            plan = self.plans[View(name)] = self._prepare(owner, members, View(name))
        work = partial(self._run, plan, owner, {})
        write = partial(work, grad_of)
        if self._offload:
            write = partial(self._offload.run, [m.home for m in plan.members], None, work)
        return [member.param for member in plan.members], write

    def fitting(self, owner: Owner, task: Task) -> Plan | None:
        plan = self.plans.get(task)
        return plan if plan and plan.fits(owner.param_groups, owner.state) else None

    def _step(self, owner: Owner, inputs: Mapping[str, Any], find: Finder) -> None:
        plan = self.plans.get(STEP)
        if plan and plan.run(owner.param_groups, owner.state, inputs, find):
            self.probes.note(plan.buckets)
            if cuda.is_capturing():
                self._captured.append(plan)
            return
        cuda.refuse_capture("take an ordinary step first, and again after a load or other change")
        self.plans.clear()
        params = (param for group in owner.param_groups for param in group["params"])
        found = ((param, grad) for param in params if (grad := find(param)) is not None)
        self.census.last_gradients |= {param: GradientKind.of(grad) for param, grad in found}
        step = Step(skips_nonfinite=self.options.skip_nonfinite)
        plan = self._prepare(owner, self.members(owner), step)
        if unstarted := [m for m in _lazy_members(plan) if not _has_started(m, owner.state)]:
            self._run(self._prepare(owner, unstarted, Start()), owner, {}, find)
        self._run(plan, owner, inputs, find)
        self.plans[STEP] = plan
        self.probes.note(plan.buckets)

    def _prepare(self, owner: Owner, members: list[Member], task: Task) -> Plan:
        self._check_disjoint(members)
        groups, backend = owner.param_groups, self.options.backend
        plan = Plan(
            groups, self.rules, members, backend, task, self._needs_gradients, self.probes.of
        )
        self._keep_state(owner, members)
        plan.attach(groups, owner.state)
        return plan

    @staticmethod
    def _run(plan: Plan, owner: Owner, inputs: Mapping[str, Any], find: Finder) -> None:
        if not plan.run(owner.param_groups, owner.state, inputs, find):
            raise RuntimeError("The parameters changed while their step was being prepared.")

    def _check_disjoint(self, members: list[Member]) -> None:
        tensors = [member.param if self._offload else member.local for member in members]
        layout.check_disjoint(tensors, lambda row: members[row].label())

    def _keep_state(self, owner: Owner, members: list[Member]) -> None:
        entries = conformed(members, owner.state, self._last_seen)
        for param, entry in entries.items():
            live = owner.state.setdefault(param, {})
            live.update(entry)
            for key in live.keys() - entry.keys():  # The arrays of another format.
                del live[key]
        self._last_seen = {p: e for p, e in self._last_seen.items() if p in owner.state}
        self._last_seen |= {param: marks(entry) for param, entry in entries.items()}


def _lazy_members(plan: Plan) -> list[Member]:
    lazy = (b for b in plan.buckets if any(grid.rows is Rows.LISTED for grid in b.blocks))
    return [member for bucket in lazy for member in bucket.members]


def _has_started(member: Member, state: Mapping[Tensor, Entry]) -> bool:
    return all(state[member.param][spec.flag] for spec in member.program.state if spec.flag)
