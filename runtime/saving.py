"""Save a live optimizer, and read checkpoints for it. `state/checkpoint.py` has their format."""

from collections.abc import Callable, Mapping
from typing import Any

from torch import Tensor

from . import callers
from .engine import Engine
from .groups import Group, Owner
from .params.bind import BoundParam
from .state import checkpoint
from .state.allocate import ParamState, holds_state
from .state.template import Template, has_loaded_groups
from .views import Views

Entries = dict[Any, ParamState]


class Checkpoints:
    """One optimizer's saving and loading, and the template that a distributed checkpoint fills."""

    def __init__(self, engine: Engine) -> None:
        self._engine, self._keeper = engine, engine.keeper
        self.template: Template | None = None
        self._blank: object = ()
        """The `state` of the last checkpoint that had none."""

    def __reduce__(self) -> tuple[Any, ...]:
        return Checkpoints, (self._engine,)

    def offer_template(self, owner: Owner) -> Template:
        """Give every parameter state for a distributed checkpoint. The run does not change."""
        template = self.template = self.template or Template()
        bound_params, before = self._engine.bound_params(owner), self._keeper.entries(owner.state)
        self._keeper.conform(bound_params, owner.state)
        template.offer(bound_params, before, owner.state | self._keeper.entries(owner.state))
        return template

    def withdraw_template(self, owner: Owner, keeps_loaded: bool = True) -> None:
        """Free what only the template needed. What was loaded into it stays, if it is whole."""
        template, self.template = self.template, None
        if not template:
            return
        entries, unwanted = self._keeper.entries(owner.state), list(template.fresh.values())
        try:
            if keeps_loaded:
                filled = {p: template.filled(p, entries.get(p, {})) for p in template.fresh}
                for bound in (bound for bound in unwanted if holds_state(bound, filled)):
                    checkpoint.check_keys(filled[bound.param], bound, self._engine.rules)
                unwanted = [bound for bound in unwanted if not holds_state(bound, filled)]
        finally:
            for bound in unwanted:
                self._keeper.remove(bound.param, bound.state_keys, owner.state)

    def entries(self, owner: Owner) -> tuple[list[BoundParam], Entries]:
        """The parameters that have state, and all entries, once those fit the present settings."""
        if callers.is_checkpointing():
            self.offer_template(owner)
        self._engine.timeline.join()
        if plan := self._engine.fitting(owner):
            return list(plan.bound_params), self._keeper.entries(owner.state)
        bound_params = self._keeper.holding(self._engine.bound_params(owner), owner.state)
        self._keeper.conform(bound_params, owner.state)
        return bound_params, self._keeper.entries(owner.state)

    def pack(
        self,
        owner: Owner,
        entries: Entries,
        views: Views,
        with_unstepped: Callable[[Entries], Entries],
    ) -> dict[str, Any]:
        """A checkpoint of these entries, the groups, and the user's own additions to `state`."""
        unasked = checkpoint.LATER_KEYS if callers.is_checkpointing() else ()
        groups = [{k: x for k, x in g.items() if k not in unasked} for g in owner.param_groups]
        views.save_in(entries, groups)
        others = {key: x for key, x in owner.state.items() if not isinstance(key, Tensor)}
        packed = checkpoint.pack(with_unstepped(entries) | others, groups)
        if not packed["state"]:
            self._blank = packed["state"]
        return packed

    def read(
        self, owner: Owner, saved: Mapping[str, Any], views: Views
    ) -> tuple[list[Group], Entries, list[BoundParam], Views]:
        """The groups, state, parameters with state and views that the optimizer is to take over."""
        groups = owner.param_groups
        if saved.get("state") is self._blank and has_loaded_groups(saved["param_groups"], groups):
            raise ValueError(
                "A distributed checkpoint was loaded into a state_dict() from before the first "
                "step, which has no state to fill. Load into get_optimizer_state_dict() instead."
            )
        self._engine.timeline.join()
        try:
            groups, state, bound_params = checkpoint.restore(
                saved, groups, self._engine.binder, self.template
            )
            names = {name for bound in bound_params for name in bound.trace.views}
            views = views.after_loading(groups, state, names)
        except ValueError:
            self.withdraw_template(owner, keeps_loaded=False)
            raise
        self._engine.plans.clear()
        self.template = None
        return groups, state, bound_params, views
