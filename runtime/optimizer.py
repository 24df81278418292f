"""`Optimizer`: torch's contract, kept over a plan of fused kernels."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch.optim.optimizer import ParamsT

from symstep.codegen.compiler import require_choice
from symstep.rules.language import Rule
from symstep.rules.language.hyperparameters import refuse_unknown

from . import backends, checkpoint, groups, views
from .engine import Engine
from .groups import Group
from .state import Entry

EVALUATION_VIEW = "eval"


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
        lazy: Leave the rows that a sparse gradient does not list as they are, state included.
        **hyperparameters: The rule's keywords. Numbers may be one-element tensors.
    """

    _needs_gradients = True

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
        lazy: bool = False,
        **hyperparameters: Any,
    ) -> None:
        require_choice("backend", backend, backends.BACKENDS)
        self._engine = Engine(backend, flatten, self._needs_gradients)
        self._rule_name = groups.register(rule, self._engine.rules)
        refuse_unknown(hyperparameters, dict.fromkeys(self._keywords(rule)), rule.name)
        self._given = hyperparameters
        self._settings = {
            "seed": seed,
            "state_format": state_format,
            "weight_format": weight_format,
            "lazy": lazy,
            checkpoint.VERSION_KEY: checkpoint.VERSION,
        }
        self._aside: views.SetAside | None = None
        self._is_built = False
        super().__init__(params, rule.defaults | hyperparameters)
        self._engine.admit(self, 0)
        self._is_built = True

    def add_param_group(self, param_group: Group) -> None:
        """Add a group and allocate its state. A group that is refused leaves no trace."""
        if not isinstance(param_group, dict):
            raise TypeError(f"A parameter group must be a dict, got {type(param_group).__name__}")
        engine, given = self._engine, dict(param_group)
        previous, count = dict(engine.rules), len(self.param_groups)
        try:
            param_group.update(self._completed(param_group))
            groups.check_new(param_group, engine.rules)
            super().add_param_group(param_group)
            if self._is_built:
                engine.admit(self, count)
        except BaseException:
            del self.param_groups[count:]
            engine.rules = previous
            param_group.clear()
            param_group.update(given)
            raise

    def step(self, closure: Callable[[], Any] | None = None, **inputs: Any) -> Any:
        """Take one step, and return the closure's loss if there is a closure.

        `inputs` are the keywords that a rule marks with `step_input()`. A closure supplies `loss`.
        """
        self._require_training_weights("step")
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        self._step(inputs, loss)
        return loss

    @contextmanager
    def view(self, name: str) -> Iterator[None]:
        """Replace the weights by one of the rule's views, and restore them exactly on any exit."""
        outer = self._aside.view if self._aside else None
        self._show(name)
        try:
            yield
        finally:
            self._show(outer)

    def eval(self) -> None:
        """Switch to the weights that a schedule-free rule is evaluated at. Others have none."""
        if self._engine.has_view(self, EVALUATION_VIEW):
            self._show(EVALUATION_VIEW)

    def train(self) -> None:
        """Undo `eval`."""
        if self._aside and self._aside.view in (EVALUATION_VIEW, None):
            self._show(None)

    def state_dict(self) -> dict[str, Any]:
        """Tensors and built-in types only. As in torch, the tensors are the live ones."""
        self._complete_groups()
        self._engine.complete_state(self)
        with self.register_state_dict_post_hook(lambda _, d: self._export(d), prepend=True):
            return super().state_dict()

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Copy a checkpoint in. One that does not fit is refused, and changes nothing."""
        restored: dict[Any, Entry] = {}
        aside: list[views.SetAside | None] = []

        # The base class would cast the state to the parameters' dtypes, so it is given none. These
        # two run after the user's pre-hooks and before the user's post-hooks.
        def take_state(_: torch.optim.Optimizer, loaded: dict[str, Any]) -> dict[str, Any]:
            merged, state = checkpoint.restore(loaded, self.param_groups, self._engine.rules)
            restored.update(state)
            aside.append(views.take_from(state))
            if self._aside and self._aside.view and not aside[0]:
                self._require_training_weights("load a checkpoint of training weights")
            pairs = zip(merged, loaded["param_groups"], strict=True)
            return {"state": {}, "param_groups": [m | {"params": s["params"]} for m, s in pairs]}

        def put_state(_: torch.optim.Optimizer) -> None:
            self.state = defaultdict(dict, restored)
            self._engine.adopt(self)
            (self._aside,) = aside
            if self._aside:
                self._aside.put_back()

        self._complete_groups()
        with (
            self.register_load_state_dict_pre_hook(take_state),
            self.register_load_state_dict_post_hook(put_state, prepend=True),
        ):
            super().load_state_dict(state_dict)

    def __getstate__(self) -> dict[str, Any]:
        own = ("_engine", "_rule_name", "_given", "_settings", "_aside", "_is_built")
        return super().__getstate__() | {name: getattr(self, name) for name in own}

    @torch.compiler.disable
    def _step(self, inputs: dict[str, Any], loss: Any) -> None:
        wanted = dict.fromkeys(name for rule in self._engine.rules.values() for name in rule.inputs)
        if loss is not None and "loss" in wanted:
            inputs = {"loss": loss} | inputs
        if inputs.keys() != wanted.keys():
            raise TypeError(f"step() takes the inputs {list(wanted)}, but got {list(inputs)}.")
        if not self._engine.step_as_planned(self, inputs):
            self._complete_groups()
            self._engine.step_afresh(self, inputs)

    def _show(self, name: str | None) -> None:
        """Put the training weights back, and then a view over them if one is named."""
        if name and not self._engine.has_view(self, name):
            known = ", ".join(map(repr, self._engine.view_names(self))) or "none"
            raise ValueError(f"There is no view {name!r}. This optimizer's rules have: {known}.")
        if self._aside:
            self._aside.put_back()
        self._aside = None
        if name:
            params, write = self._engine.prepare_view(self, name)
            self._aside = views.SetAside(name, {p: p.detach().clone() for p in params})
            write()

    def _require_training_weights(self, action: str) -> None:
        if self._aside and self._aside.view:
            way = "Call train()" if self._aside.view == EVALUATION_VIEW else "Leave it"
            raise RuntimeError(
                f"Cannot {action} inside the view {self._aside.view!r}. {way} first."
            )
        if self._aside and not self._aside.is_in_place():
            raise RuntimeError(
                "The checkpoint was taken inside a view, so the model's weights that came with it "
                "are not the training weights. Call train() after loading both."
            )
        self._aside = None

    def _completed(self, group: Group) -> Group:
        """The group with every key that it lacks. Groups name their rule, and never hold it."""
        rules = self._engine.rules
        name = group.get("rule", self._rule_name)
        if isinstance(name, str) and name not in rules and checkpoint.VERSION_KEY in group:
            name = self._rule_name  # The group comes from another optimizer.
        name = name if isinstance(name, str) and name in rules else groups.register(name, rules)
        inherited = self.defaults
        if name != self._rule_name:
            given = {k: v for k, v in self._given.items() if k in rules[name].keywords}
            inherited = rules[name].defaults | given
        return inherited | self._settings | group | {"rule": name}

    def _complete_groups(self) -> None:
        """Some trainers put groups into `param_groups` themselves."""
        for group in self.param_groups:
            if not isinstance(group.get("rule"), str):
                group.update(self._completed(group))

    def _export(self, state_dict: dict[str, Any]) -> dict[str, Any]:
        saved_groups = state_dict["param_groups"]
        state = {k: dict(e) if type(e) is dict else e for k, e in state_dict["state"].items()}
        if self._aside:
            for saved, live in zip(saved_groups, self.param_groups, strict=True):
                for key, param in zip(saved["params"], live["params"], strict=True):
                    if param in self._aside.weights:
                        state[key][views.KEY] = self._aside.weights[param]
        plain_groups = [{k: checkpoint.plain(v) for k, v in g.items()} for g in saved_groups]
        return {"state": state, "param_groups": plain_groups}

    def _keywords(self, rule: Rule) -> list[str]:
        """The keywords that the constructor takes and the groups keep."""
        return list(rule.settable)
