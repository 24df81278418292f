"""Keeps an optimizer's plans and state in step with its groups."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor

from symstep.codegen.compiler import STEP
from symstep.codegen.inverse import training_weight
from symstep.codegen.storage import Rows
from symstep.codegen.tasks import Start, Step, Task, View
from symstep.rules.language import Rule

from . import backends, callers, checkpoint, cuda, flat, layout, refusals, seeds
from .gradients import Finder
from .homes import ComplexHome
from .keeper import StateKeeper
from .members import Census, GradientKind, Member
from .offload import Offload
from .options import Options
from .plan import Plan
from .probes import Probes
from .state import Entry, holds_state
from .template import Template
from .watch import grad_of

Owner = torch.optim.Optimizer
"""Has the groups and the state. Loading replaces both, so they are never kept here."""


class Engine:
    """A plan is out of `plans` while it is used, so an exception leaves none half updated."""

    def __init__(self, options: Options, keeper: StateKeeper, needs_gradients: bool) -> None:
        self.options, self.keeper, self.probes = options, keeper, Probes()
        self.census = Census(takes_frozen=not needs_gradients)
        self.plans: dict[Task, Plan] = {}
        self.timeline = cuda.Timeline()
        self.template: Template | None = None
        self._captured: list[Plan] = []
        """A graph may be replayed after its plan was replaced, and must find that plan's memory."""
        self._needs_gradients = needs_gradients
        self._offload = Offload() if options.offload else None
        if self._offload:
            self.census.home_of = self._offload.home_of
        wrapper = callers.zero_redundancy_optimizer()
        self._is_partitioned = wrapper is not None and wrapper.world_size > 1
        if self._is_partitioned:
            self.census.positions = {param: n for n, param in enumerate(wrapper._all_params)}

    def __getstate__(self) -> dict[str, Any]:
        """Addresses and version counts mean nothing in a copy."""
        return vars(self) | {"plans": {}, "_captured": [], "template": None}

    @property
    def rules(self) -> dict[str, Rule]:
        return self.census.rules

    def members(self, owner: Owner, first_group: int = 0) -> list[Member]:
        """All parameters that may come to be stepped, checked in full."""
        self.census.is_flattened |= callers.is_under_deepspeed()
        members = self.census.members(owner.param_groups, owner.state, first_group)
        refusals.check(members, self.rules, self.options, self._is_partitioned)
        self.timeline.join({member.param.device for member in members})
        return members

    def admit(self, owner: Owner, first_group: int) -> None:
        """Check new groups in full, and only then move their parameters."""
        members = self.members(owner, first_group)
        self._check_disjoint(members)
        for device in {member.local.device for member in members}:
            backends.choose(self.options.backend, device)
        if self.options.flatten:
            for home in (m.home for m in members if isinstance(m.home, ComplexHome)):
                del home.local  # It would count as an alias of its parameter.
            flat.flatten(owner.param_groups, first_group, [member.param for member in members])

    def stateful(self, owner: Owner) -> list[Member]:
        """The members that have state, once that fits the present settings."""
        self.timeline.join()
        if plan := self.fitting(owner, STEP):
            return list(plan.members)
        entries = self.keeper.entries(owner.state)
        members = [member for member in self.members(owner) if holds_state(member, entries)]
        self.keeper.conform(members, owner.state)
        return members

    def offer_template(self, owner: Owner) -> Template:
        """Give every parameter state for a distributed checkpoint. The run does not change."""
        template = self.template = self.template or Template()
        members, before = self.members(owner), self.keeper.entries(owner.state)
        self.keeper.conform(members, owner.state)
        template.offer(members, before, owner.state | self.keeper.entries(owner.state))
        return template

    def withdraw_template(self, owner: Owner, keeps_loaded: bool = True) -> None:
        """Free what only the template needed. What was loaded into it stays, if it is whole."""
        template, self.template = self.template, None
        if not template:
            return
        entries, unwanted = self.keeper.entries(owner.state), template.fresh
        try:
            if keeps_loaded:
                filled = {p: template.filled(p, entries.get(p, {})) for p in template.fresh}
                loaded = [m for m in template.fresh.values() if holds_state(m, filled)]
                for member in loaded:
                    checkpoint.check_keys(filled[member.param], member, self.rules)
                unwanted = {p: m for p, m in unwanted.items() if not holds_state(m, filled)}
        finally:
            for param, member in unwanted.items():
                self.keeper.remove(param, member.state_keys, owner.state)

    def choose_seeds(self, owner: Owner, members: list[Member]) -> None:
        entries = self.keeper.entries(owner.state)
        is_restart = not any(holds_state(member, entries) for member in members)
        seeds.choose(owner.param_groups, members, is_restart)

    def step(self, owner: Owner, inputs: Mapping[str, Any], find: Finder = grad_of) -> None:
        self.timeline.join()
        if self.template:
            self.withdraw_template(owner)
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
        traces = plan.traces if plan else [member.trace for member in self.members(owner)]
        return list(dict.fromkeys(name for trace in traces for name in trace.views))

    def prepare_view(self, owner: Owner, view: View) -> tuple[list[Tensor], Callable[[], None]]:
        """The parameters that have the view, and what writes it over those with state."""
        cuda.refuse_capture("it enters a view, of which a replay would not tell the optimizer")
        if self._is_partitioned:
            raise ValueError(
                "Under ZeroRedundancyOptimizer a view would cover only this rank's part."
            )
        if not (plan := self.fitting(owner, view)):
            having = [member for member in self.members(owner) if view.name in member.trace.views]
            if view.is_inverse:
                having = [m for m in having if training_weight(m.trace, view.name) is not None]
            entries = self.keeper.entries(owner.state)
            members = [member for member in having if holds_state(member, entries)]
            plan = self._prepare(owner, having, members, view)
        work = partial(self._run, plan, owner, {})
        write = partial(work, grad_of)
        if self._offload:
            write = partial(self._offload.run, [m.home for m in plan.members], None, work)
        return plan.candidates, write

    def fitting(self, owner: Owner, task: Task) -> Plan | None:
        plan = self.plans.pop(task, None)
        if not (plan and plan.fits(owner.param_groups, owner.state)):
            return None
        self.plans[task] = plan
        return plan

    def _step(self, owner: Owner, inputs: Mapping[str, Any], find: Finder) -> None:
        plan = self.plans.pop(STEP, None)
        if not (plan and plan.run(owner.param_groups, owner.state, inputs, find)):
            plan = self._prepare_step(owner, find)
            self._run(plan, owner, inputs, find)
        elif cuda.is_capturing():
            self._captured.append(plan)
        self.plans[STEP] = plan
        self.probes.note(plan.buckets)

    def _prepare_step(self, owner: Owner, find: Finder) -> Plan:
        cuda.refuse_capture("take an ordinary step first, and again after a load or other change")
        self.plans.clear()
        params = {param for group in owner.param_groups for param in group["params"]}
        self.keeper.forget_all_but(params.union(owner.state))
        kinds = {p: kind for p, kind in self.census.last_gradients.items() if p in params}
        found = ((param, grad) for param in params if (grad := find(param)) is not None)
        self.census.last_gradients = kinds | {param: GradientKind.of(x) for param, x in found}
        candidates = self.members(owner)
        members = self._due(owner, candidates)
        self.choose_seeds(owner, members)
        step = Step(skips_nonfinite=self.options.skip_nonfinite)
        plan = self._prepare(owner, candidates, members, step)
        entries = self.keeper.entries(owner.state)
        if unstarted := [m for m in _lazy_members(plan) if not _has_started(m, entries)]:
            self._run(self._prepare(owner, unstarted, unstarted, Start()), owner, {}, find)
        return plan

    def _due(self, owner: Owner, candidates: list[Member]) -> list[Member]:
        """As in torch, a parameter gets its state with its first gradient."""
        entries = self.keeper.entries(owner.state)
        due = {m for m in candidates if holds_state(m, entries) or m.param.grad is not None}
        # Model-wide state moves on while all of its rule's parameters rest, so one must hold it.
        holders = {m.trace.name: m for m in candidates if due and m.has_model_wide_state}
        due |= {holders[name] for name in holders.keys() - {m.trace.name for m in due}}
        return [member for member in candidates if member in due or not self._needs_gradients]

    def _prepare(
        self, owner: Owner, candidates: list[Member], members: list[Member], task: Task
    ) -> Plan:
        self._check_disjoint(members)
        groups, backend = owner.param_groups, self.options.backend
        plan = Plan(
            groups, self.rules, members, backend, task, self._needs_gradients, self.probes.of
        )
        plan.attach(groups, owner.state, self.keeper.conform(members, owner.state), candidates)
        return plan

    def _run(self, plan: Plan, owner: Owner, inputs: Mapping[str, Any], find: Finder) -> None:
        self.plans.pop(plan.task, None)
        if not plan.run(owner.param_groups, owner.state, inputs, find):
            raise RuntimeError("The parameters changed while their step was being prepared.")
        if isinstance(plan.task, View):
            self.plans[plan.task] = plan

    def _check_disjoint(self, members: list[Member]) -> None:
        tensors = [member.param if self._offload else member.local for member in members]
        layout.check_disjoint(tensors, lambda row: members[row].label())


def _lazy_members(plan: Plan) -> list[Member]:
    lazy = (b for b in plan.buckets if any(grid.rows is Rows.LISTED for grid in b.blocks))
    return [member for bucket in lazy for member in bucket.members]


def _has_started(member: Member, entries: Mapping[Tensor, Entry]) -> bool:
    return all(entries[member.param][spec.flag] for spec in member.program.state if spec.flag)
