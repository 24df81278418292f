"""Prepare and launch an optimizer's steps, with a new plan whenever the last no longer fits."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

from torch import Tensor

from symstep.codegen.compiler import STEP
from symstep.codegen.lower.inverse import training_weight
from symstep.codegen.signature import Rows
from symstep.codegen.tasks import Start, Step, Task, View
from symstep.rules.language import Rule

from . import callers, cuda
from .backends import choice
from .groups import Owner
from .launch.gradients import Finder, grad_of
from .modes.offload import Offload
from .modes.probes import Probes
from .options import Options
from .params import flat, layout, refusals, seeds
from .params.bind import Binder, BoundParam, GradientKind
from .planning.batching import batches_for
from .planning.plan import LaunchPlan, Prepared
from .state.keeper import StateKeeper


class Engine:
    """Keeps one optimizer's launch plans, one for each task.

    A plan is out of `plans` while it is used, so an exception leaves none half updated.
    """

    def __init__(self, options: Options, keeper: StateKeeper, needs_gradients: bool) -> None:
        self.options, self.keeper, self.probes = options, keeper, Probes()
        positions = {param: n for n, param in enumerate(callers.params_of_zero())}
        self.binder = Binder(takes_frozen=not needs_gradients, positions=positions)
        self.plans: dict[Task, LaunchPlan] = {}
        self.timeline = cuda.Timeline()
        self._captured: list[LaunchPlan] = []
        """A graph may be replayed after its plan was replaced, and must find that plan's memory."""
        self._needs_gradients, self._is_partitioned = needs_gradients, bool(positions)
        self._offload = Offload() if options.offload else None
        if self._offload:
            self.binder.adapter_for = self._offload.adapter_for

    def __getstate__(self) -> dict[str, Any]:
        """Addresses mean nothing in a copy."""
        return vars(self) | {"plans": {}, "_captured": []}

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
            params = [bound.param for bound in bound_params]
            del bound_params  # The real view of a complex parameter would count as its alias.
            flat.flatten(owner.param_groups, first_group, params)

    def choose_seeds(self, owner: Owner, bound_params: list[BoundParam]) -> None:
        is_restart = not self.keeper.holding(bound_params, owner.state)
        seeds.choose(owner.param_groups, bound_params, is_restart)

    def fitting(self, owner: Owner, task: Task = STEP) -> LaunchPlan | None:
        """The task's last plan, if it still fits."""
        plan = self.plans.pop(task, None)
        if not (plan and plan.fits(owner)):
            return None
        self.plans[task] = plan
        return plan

    def step(self, owner: Owner, inputs: Mapping[str, Any], find: Finder = grad_of) -> None:
        """Prepare and launch: once, or with offload once for each bucket."""
        if not self._offload:
            self.launch(self.prepare(owner, inputs, find))
            return
        self.timeline.join()  # Before the weights are fetched.
        plan = self.fitting(owner)
        bound_params = plan.bound_params if plan else self.bound_params(owner)
        needs_all = any(bound.program.why_not_in_parts for bound in bound_params)
        self._offload.run(
            bound_params,
            find if self._needs_gradients else None,
            lambda in_bucket: self.launch(self.prepare(owner, inputs, in_bucket)),
            at_once=needs_all or self.options.skip_nonfinite,
        )

    def prepare(self, owner: Owner, inputs: Mapping[str, Any], find: Finder) -> list[Prepared]:
        """Check, replan if need be, read the gradients and fill the tables. No kernel runs.

        The last item is the step. An earlier one starts state in rows that the step would skip.
        """
        self.timeline.join()
        plan = self.plans.pop(STEP, None)
        if plan and (prepared := plan.prepare(owner, inputs, find)):
            return [prepared]
        plan, starts = self._plan_step(owner, find), []
        if unstarted := self._unstarted_lazy(plan):
            starts = [_prepared(self._plan(owner, unstarted, unstarted, Start()), owner, {}, find)]
        return [*starts, _prepared(plan, owner, inputs, find)]

    def launch(self, step: list[Prepared]) -> None:
        """Run the kernels of what `prepare` has just returned."""
        for plan, gradients in step:
            plan.launch(gradients)
        plan = step[-1].plan
        if cuda.is_capturing():
            self._captured.append(plan)
        self.plans[STEP] = plan
        self.probes.note(plan.batches)

    def plan_view(self, owner: Owner, view: View) -> tuple[list[Tensor], Callable[[], None]]:
        """The parameters that have the view, and what writes it over those with state."""
        cuda.refuse_capture("it enters a view, of which a replay would not tell the optimizer")
        if self._is_partitioned:
            raise ValueError(
                "Under ZeroRedundancyOptimizer a view would cover only this rank's part."
            )
        if not (plan := self.fitting(owner, view)):
            having = [bound for bound in self.bound_params(owner) if view.name in bound.trace.views]
            if view.is_inverse:
                having = [x for x in having if training_weight(x.trace, view.name) is not None]
            plan = self._plan(owner, having, self.keeper.holding(having, owner.state), view)

        def write(find: Finder = grad_of) -> None:
            self.plans.pop(view, None)
            plan.launch(_prepared(plan, owner, {}, find).gradients)
            self.plans[view] = plan

        if self._offload:
            return plan.candidates, partial(self._offload.run, plan.bound_params, None, write)
        return plan.candidates, write

    def _plan_step(self, owner: Owner, find: Finder) -> LaunchPlan:
        cuda.refuse_capture("take an ordinary step first, and again after a load or other change")
        self.plans.clear()
        params = {param for group in owner.param_groups for param in group["params"]}
        self.keeper.forget_all_but(params.union(owner.state))
        kinds = {p: kind for p, kind in self.binder.last_gradients.items() if p in params}
        found = ((param, grad) for param in params if (grad := find(param)) is not None)
        self.binder.last_gradients = kinds | {param: GradientKind.of(x) for param, x in found}
        candidates = self.bound_params(owner)
        due = self._due(owner, candidates) if self._needs_gradients else candidates
        self.choose_seeds(owner, due)
        return self._plan(owner, candidates, due, Step(skips_nonfinite=self.options.skip_nonfinite))

    def _due(self, owner: Owner, candidates: list[BoundParam]) -> list[BoundParam]:
        """As in torch, a parameter gets its state with its first gradient."""
        due = {bound for bound in candidates if bound.param.grad is not None}
        due.update(self.keeper.holding([x for x in candidates if x not in due], owner.state))
        # Model-wide state moves on while all of its rule's parameters rest, so one must hold it.
        holders = {x.trace.name: x for x in candidates if due and x.has_model_wide_state}
        due |= {holders[name] for name in holders.keys() - {bound.trace.name for bound in due}}
        return [bound for bound in candidates if bound in due]

    @staticmethod
    def _unstarted_lazy(plan: LaunchPlan) -> list[BoundParam]:
        """Those of which a step visits only some rows, and whose state has not started."""
        return [
            bound
            for batch in plan.batches
            if any(tiling.rows is Rows.LISTED for tiling in batch.blocks)
            for bound, entry in zip(batch.bound_params, batch.entries, strict=True)
            if not all(entry[spec.flag] for spec in bound.program.state if spec.flag)
        ]

    def _plan(
        self, owner: Owner, candidates: list[BoundParam], due: list[BoundParam], task: Task
    ) -> LaunchPlan:
        """A plan over the due parameters. They get their state only once it has compiled."""
        self._check_disjoint(due)
        groups, backend = owner.param_groups, self.options.backend
        batches = list(batches_for(groups, due, backend, task, self.probes.of))
        plan = LaunchPlan(groups, self.rules, due, batches, task, self._needs_gradients)
        plan.attach(owner, self.keeper.conform(due, owner.state), candidates)
        return plan

    def _check_disjoint(self, bound_params: list[BoundParam]) -> None:
        tensors = [bound.param if self._offload else bound.local for bound in bound_params]
        layout.check_disjoint(tensors, lambda row: bound_params[row].label())


def _prepared(plan: LaunchPlan, owner: Owner, inputs: Mapping[str, Any], find: Finder) -> Prepared:
    """For a plan that has just been built or found to fit."""
    if prepared := plan.prepare(owner, inputs, find):
        return prepared
    raise RuntimeError("The parameters changed while their step was being prepared.")
