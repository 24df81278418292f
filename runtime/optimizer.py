"""`Optimizer`: torch's contract, kept over a plan of fused kernels."""

from collections import defaultdict
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from symstep.codegen.compiler import require_choice
from symstep.rules.language import Rule
from symstep.rules.language.hyperparameters import refuse_unknown

from . import backends, checkpoint, flat, groups, layout
from .groups import Group, Member
from .plan import Plan
from .state import Entry, conformed


class Optimizer(torch.optim.Optimizer):
    """Step parameters by a rule.

    Args:
        params: Tensors, named tensors or groups. A group may set any keyword of the rule, `seed`,
            the formats, or a `rule` of its own.
        rule: What `@symstep.rule` made, or one of `symstep.rules`.
        backend: "triton", "numba" or "torch". "auto" picks the fastest for each device.
        flatten: Move the parameters into flat buffers too, as the state always is.
        seed: For stochastic rounding. It is saved in checkpoints.
        state_format: "float32". float64 parameters get float64 state.
        weight_format: How 16-bit weights are rounded: "stochastic" or "nearest".
        **hyperparameters: The rule's keywords. Numbers may be one-element tensors.
    """

    def __init__(
        self,
        params: ParamsT,
        rule: Rule,
        *,
        backend: str = "auto",
        flatten: bool = False,
        seed: int = 0,
        state_format: str = "float32",
        weight_format: str = "stochastic",
        **hyperparameters: Any,
    ) -> None:
        self._rules: dict[str, Rule] = {}
        self._rule_name = self._register(rule, self._rules)
        refuse_unknown(hyperparameters, dict.fromkeys(self._keywords(rule)), rule.name)
        require_choice("backend", backend, backends.BACKENDS)
        self._backend, self._flatten, self._given = backend, flatten, hyperparameters
        self._settings = {
            "seed": seed,
            "state_format": state_format,
            "weight_format": weight_format,
            checkpoint.VERSION_KEY: checkpoint.VERSION,
        }
        self._plan: Plan | None = None
        self._last_seen: dict[Tensor, Entry] = {}
        self._is_built = False
        super().__init__(params, rule.defaults | hyperparameters)
        self._admit(0)
        self._is_built = True

    def add_param_group(self, param_group: Group) -> None:
        """Add a group and allocate its state. A group that is refused leaves no trace."""
        if not isinstance(param_group, dict):
            raise TypeError(f"A parameter group must be a dict, got {type(param_group).__name__}")
        rules = dict(self._rules)
        name = param_group.get("rule", self._rule_name)
        name = name if isinstance(name, str) and name in rules else self._register(name, rules)
        inherited = self.defaults
        if name != self._rule_name:
            keywords = rules[name].keywords
            inherited = rules[name].defaults | {
                k: v for k, v in self._given.items() if k in keywords
            }
        group = {"params": None} | inherited | self._settings | param_group | {"rule": name}
        groups.check_new(group, rules)
        super().add_param_group(group)
        previous, self._rules, self._plan = self._rules, rules, None
        if self._is_built:
            try:
                self._admit(len(self.param_groups) - 1)
            except BaseException:
                self.param_groups.pop()
                self._rules = previous
                raise

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Take one step, and return the closure's loss if there is a closure."""
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        self._step()
        return loss

    def state_dict(self) -> dict[str, Any]:
        """Tensors and built-in types only. As in torch, the tensors are the live ones."""
        if not (self._plan and self._plan.fits(self.param_groups, self.state)):
            self._keep_state_for(groups.members_of(self.param_groups, self._rules, self.state))
        with self.register_state_dict_post_hook(lambda _, d: self._export(d), prepend=True):
            return super().state_dict()

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Copy a checkpoint in. One that does not fit is refused, and changes nothing."""
        restored: dict[Any, Entry] = {}

        # The base class would cast the state to the parameters' dtypes, so it is given none. These
        # two run after the user's pre-hooks and before the user's post-hooks.
        def take_state(_: torch.optim.Optimizer, loaded: dict[str, Any]) -> dict[str, Any]:
            merged, state = checkpoint.restore(loaded, self.param_groups, self._rules)
            restored.update(state)
            pairs = zip(merged, loaded["param_groups"], strict=True)
            return {"state": {}, "param_groups": [m | {"params": s["params"]} for m, s in pairs]}

        def put_state(_: torch.optim.Optimizer) -> None:
            self.state = defaultdict(dict, restored)
            self._last_seen = {p: dict(e) for p, e in restored.items() if isinstance(p, Tensor)}

        with (
            self.register_load_state_dict_pre_hook(take_state),
            self.register_load_state_dict_post_hook(put_state, prepend=True),
        ):
            super().load_state_dict(state_dict)

    def __getstate__(self) -> dict[str, Any]:
        own = ("_rules", "_rule_name", "_backend", "_flatten", "_given", "_settings", "_is_built")
        return super().__getstate__() | {name: getattr(self, name) for name in (*own, "_last_seen")}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._plan = None

    @torch.compiler.disable
    def _step(self) -> None:
        if not (self._plan and self._plan.step(self.param_groups, self.state)):
            self._plan = None
            members = groups.members_of(self.param_groups, self._rules, self.state)
            plan = Plan(self.param_groups, self._rules, members, self._backend)
            self._keep_state_for(members)
            plan.attach(self.param_groups, self.state)
            if not plan.step(self.param_groups, self.state):
                raise RuntimeError("The parameters changed while their step was being prepared.")
            self._plan = plan

    def _admit(self, first_group: int) -> None:
        """Check new groups in full, and only then move their parameters and give them state."""
        members = groups.members_of(self.param_groups, self._rules, self.state, first_group)
        params = [member.param for member in members]
        layout.check_disjoint(params, lambda row: members[row].label())
        for device in {param.device for param in params}:
            backends.choose(self._backend, device)
        if self._flatten:
            trained = set(map(id, params))
            for number, group in enumerate(self.param_groups[first_group:], first_group):
                for index, param in enumerate(group["params"]):
                    if param.requires_grad or id(param) in trained:
                        flat.check_movable(param, groups.label(self.param_groups, number, index))
            flat.flatten(params)
        if first_group and any(member.has_model_wide_state for member in members):
            members = groups.members_of(self.param_groups, self._rules, self.state)
        self._keep_state_for(members)

    def _keep_state_for(self, members: list[Member]) -> None:
        entries = conformed(members, self.state, self._last_seen)
        for param, entry in entries.items():
            self.state.setdefault(param, {}).update(entry)
        self._last_seen = {p: e for p, e in self._last_seen.items() if p in self.state} | entries

    def _export(self, state_dict: dict[str, Any]) -> dict[str, Any]:
        saved_groups = state_dict["param_groups"]
        return {
            "state": {k: dict(e) if type(e) is dict else e for k, e in state_dict["state"].items()},
            "param_groups": [{k: checkpoint.plain(v) for k, v in g.items()} for g in saved_groups],
        }

    def _keywords(self, rule: Rule) -> list[str]:
        """The keywords that the constructor takes and the groups keep."""
        return list(rule.keywords)

    @staticmethod
    def _register(rule: Any, rules: dict[str, Rule]) -> str:
        """Groups and checkpoints name their rule, and never hold it."""
        if not isinstance(rule, Rule):
            raise TypeError(f"`rule` must be a Rule, as `@symstep.rule` makes, got {rule!r}")
        if rules.setdefault(rule.name, rule) is not rule:
            raise ValueError(f"This optimizer has two different rules called {rule.name!r}.")
        return rule.name
