"""Keeps an optimizer's plans and state in step with its groups."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor

from symstep.codegen.compiler import STEP
from symstep.codegen.lower.inverse import training_weight
from symstep.codegen.signature import Rows
from symstep.codegen.tasks import Start, Step, Task, View
from symstep.rules.language import Rule

from . import callers, cuda
from .backends import choice
from .launch.gradients import Finder
from .modes.offload import Offload
from .modes.probes import Probes
from .options import Options
from .params import flat, layout, refusals, seeds
from .params.adapters import ComplexAdapter
from .params.bind import Binder, BoundParam, GradientKind
from .params.validity import grad_of
from .plan import LaunchPlan
from .state import checkpoint
from .state.allocate import ParamState, holds_state
from .state.keeper import StateKeeper
from .state.template import Template

Owner = torch.optim.Optimizer
"""Has the groups and the state. Loading replaces both, so they are never kept here."""


class Engine:
    """A plan is out of `plans` while it is used, so an exception leaves none half updated."""

    def __init__(self, options: Options, keeper: StateKeeper, needs_gradients: bool) -> None:
        self.options, self.keeper, self.probes = options, keeper, Probes()
        self.binder = Binder(takes_frozen=not needs_gradients)
        self.plans: dict[Task, LaunchPlan] = {}
        self.timeline = cuda.Timeline()
        self.template: Template | None = None
        self._captured: list[LaunchPlan] = []
        """A graph may be replayed after its plan was replaced, and must find that plan's memory."""
        self._needs_gradients = needs_gradients
        self._offload = Offload() if options.offload else None
        if self._offload:
            self.binder.adapter_for = self._offload.adapter_for
        wrapper = callers.zero_redundancy_optimizer()
        self._is_partitioned = wrapper is not None and wrapper.world_size > 1
        if self._is_partitioned:
            self.binder.positions = {param: n for n, param in enumerate(wrapper._all_params)}

    def __getstate__(self) -> dict[str, Any]:
        """Addresses and version counts mean nothing in a copy."""
        return vars(self) | {"plans": {}, "_captured": [], "template": None}

    @property
    def rules(self) -> dict[str, Rule]:
        return self.binder.rules

    def bound_params(self, owner: Owner, first_group: int = 0) -> list[BoundParam]:
        """All parameters that may come to be stepped, checked in full."""
        self.binder.is_flattened |= callers.is_under_deepspeed()
        bound_params = self.binder.bound_params(owner.param_groups, owner.state, first_group)
        refusals.check(bound_params, self.rules, self.options, self._is_partitioned)
        self.timeline.join({bound.param.device for bound in bound_params})
        return bound_params

    def admit(self, owner: Owner, first_group: int) -> None:
        """Check new groups in full, and only then move their parameters."""
        bound_params = self.bound_params(owner, first_group)
        self._check_disjoint(bound_params)
        for device in {bound.local.device for bound in bound_params}:
            choice.choose(self.options.backend, device)
        if self.options.flatten:
            for adapter in (
                m.adapter for m in bound_params if isinstance(m.adapter, ComplexAdapter)
            ):
                del adapter.local  # It would count as an alias of its parameter.
            flat.flatten(owner.param_groups, first_group, [bound.param for bound in bound_params])

    def stateful(self, owner: Owner) -> list[BoundParam]:
        """The bound parameters that have state, once that fits the present settings."""
        self.timeline.join()
        if plan := self.fitting(owner, STEP):
            return list(plan.bound_params)
        entries = self.keeper.entries(owner.state)
        bound_params = [bound for bound in self.bound_params(owner) if holds_state(bound, entries)]
        self.keeper.conform(bound_params, owner.state)
        return bound_params

    def offer_template(self, owner: Owner) -> Template:
        """Give every parameter state for a distributed checkpoint. The run does not change."""
        template = self.template = self.template or Template()
        bound_params, before = self.bound_params(owner), self.keeper.entries(owner.state)
        self.keeper.conform(bound_params, owner.state)
        template.offer(bound_params, before, owner.state | self.keeper.entries(owner.state))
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
                for bound in loaded:
                    checkpoint.check_keys(filled[bound.param], bound, self.rules)
                unwanted = {p: m for p, m in unwanted.items() if not holds_state(m, filled)}
        finally:
            for param, bound in unwanted.items():
                self.keeper.remove(param, bound.state_keys, owner.state)

    def choose_seeds(self, owner: Owner, bound_params: list[BoundParam]) -> None:
        entries = self.keeper.entries(owner.state)
        is_restart = not any(holds_state(bound, entries) for bound in bound_params)
        seeds.choose(owner.param_groups, bound_params, is_restart)

    def step(self, owner: Owner, inputs: Mapping[str, Any], find: Finder = grad_of) -> None:
        self.timeline.join()
        if self.template:
            self.withdraw_template(owner)
        if not self._offload:
            self._step(owner, inputs, find)
            return
        plan = self.fitting(owner, STEP)
        bound_params = plan.bound_params if plan else self.bound_params(owner)
        at_once = self.options.skip_nonfinite or any(
            m.program.why_not_in_parts for m in bound_params
        )
        adapters, work = (
            [bound.adapter for bound in bound_params],
            partial(self._step, owner, inputs),
        )
        self._offload.run(adapters, find if self._needs_gradients else None, work, at_once)

    def view_names(self, owner: Owner) -> list[str]:
        plan = self.fitting(owner, STEP)
        traces = plan.traces if plan else [bound.trace for bound in self.bound_params(owner)]
        return list(dict.fromkeys(name for trace in traces for name in trace.views))

    def prepare_view(self, owner: Owner, view: View) -> tuple[list[Tensor], Callable[[], None]]:
        """The parameters that have the view, and what writes it over those with state."""
        cuda.refuse_capture("it enters a view, of which a replay would not tell the optimizer")
        if self._is_partitioned:
            raise ValueError(
                "Under ZeroRedundancyOptimizer a view would cover only this rank's part."
            )
        if not (plan := self.fitting(owner, view)):
            having = [bound for bound in self.bound_params(owner) if view.name in bound.trace.views]
            if view.is_inverse:
                having = [m for m in having if training_weight(m.trace, view.name) is not None]
            entries = self.keeper.entries(owner.state)
            bound_params = [bound for bound in having if holds_state(bound, entries)]
            plan = self._prepare(owner, having, bound_params, view)
        work = partial(self._run, plan, owner, {})
        write = partial(work, grad_of)
        if self._offload:
            write = partial(self._offload.run, [m.adapter for m in plan.bound_params], None, work)
        return plan.candidates, write

    def fitting(self, owner: Owner, task: Task) -> LaunchPlan | None:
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
        self.probes.note(plan.batches)

    def _prepare_step(self, owner: Owner, find: Finder) -> LaunchPlan:
        cuda.refuse_capture("take an ordinary step first, and again after a load or other change")
        self.plans.clear()
        params = {param for group in owner.param_groups for param in group["params"]}
        self.keeper.forget_all_but(params.union(owner.state))
        kinds = {p: kind for p, kind in self.binder.last_gradients.items() if p in params}
        found = ((param, grad) for param in params if (grad := find(param)) is not None)
        self.binder.last_gradients = kinds | {param: GradientKind.of(x) for param, x in found}
        candidates = self.bound_params(owner)
        bound_params = self._due(owner, candidates)
        self.choose_seeds(owner, bound_params)
        step = Step(skips_nonfinite=self.options.skip_nonfinite)
        plan = self._prepare(owner, candidates, bound_params, step)
        entries = self.keeper.entries(owner.state)
        if unstarted := [m for m in _lazy_bound_params(plan) if not _has_started(m, entries)]:
            self._run(self._prepare(owner, unstarted, unstarted, Start()), owner, {}, find)
        return plan

    def _due(self, owner: Owner, candidates: list[BoundParam]) -> list[BoundParam]:
        """As in torch, a parameter gets its state with its first gradient."""
        entries = self.keeper.entries(owner.state)
        due = {m for m in candidates if holds_state(m, entries) or m.param.grad is not None}
        # Model-wide state moves on while all of its rule's parameters rest, so one must hold it.
        holders = {m.trace.name: m for m in candidates if due and m.has_model_wide_state}
        due |= {holders[name] for name in holders.keys() - {m.trace.name for m in due}}
        return [bound for bound in candidates if bound in due or not self._needs_gradients]

    def _prepare(
        self, owner: Owner, candidates: list[BoundParam], bound_params: list[BoundParam], task: Task
    ) -> LaunchPlan:
        self._check_disjoint(bound_params)
        groups, backend = owner.param_groups, self.options.backend
        plan = LaunchPlan(
            groups, self.rules, bound_params, backend, task, self._needs_gradients, self.probes.of
        )
        plan.attach(groups, owner.state, self.keeper.conform(bound_params, owner.state), candidates)
        return plan

    def _run(self, plan: LaunchPlan, owner: Owner, inputs: Mapping[str, Any], find: Finder) -> None:
        self.plans.pop(plan.task, None)
        if not plan.run(owner.param_groups, owner.state, inputs, find):
            raise RuntimeError("The parameters changed while their step was being prepared.")
        if isinstance(plan.task, View):
            self.plans[plan.task] = plan

    def _check_disjoint(self, bound_params: list[BoundParam]) -> None:
        tensors = [bound.param if self._offload else bound.local for bound in bound_params]
        layout.check_disjoint(tensors, lambda row: bound_params[row].label())


def _lazy_bound_params(plan: LaunchPlan) -> list[BoundParam]:
    lazy = (b for b in plan.batches if any(tiling.rows is Rows.LISTED for tiling in b.blocks))
    return [bound for batch in lazy for bound in batch.bound_params]


def _has_started(bound: BoundParam, entries: Mapping[Tensor, ParamState]) -> bool:
    return all(entries[bound.param][spec.flag] for spec in bound.program.state if spec.flag)
