"""`Optimizer`: torch's contract, kept over a plan of fused kernels."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch.optim.optimizer import ParamsT

from symstep.codegen.compact import StateFormat
from symstep.codegen.compiler import STEP
from symstep.rules.language import Rule
from symstep.rules.language.hyperparameters import refuse_unknown

from . import checkpoint, cuda, groups, views
from .backward import BackwardStepper
from .engine import Engine
from .gradients import Finder
from .groups import Group
from .options import Options
from .probes import Probes
from .settings import same_numbers
from .state import Entry, in_float32


class Optimizer(torch.optim.Optimizer):
    """Step parameters by a rule.

    Args:
        params: Tensors, named tensors or groups. A group may set any keyword of the rule, `seed`,
            the formats, or a `rule` of its own.
        rule: What `@symstep.rule` made, or one of `symstep.rules`.
        backend: "triton", "numba" or "torch". "auto" picks the fastest for each device.
        flatten: Move the parameters into flat buffers too, as the state always is.
        seed: For stochastic rounding. It is saved in checkpoints.
        state_format: "float32", "bfloat16" or "int8", or a dict from names of state to those.
        weight_format: For 16-bit weights: "stochastic", "nearest", "split16" or "split8".
        lazy: Leave the rows that a sparse gradient does not list as they are, state included.
        in_backward: Update parameters as their gradients arrive, and free those.
        offload: Keep the state in host memory, and step it there.
        skip_nonfinite: Change nothing on a step where any gradient has a NaN or an infinity.
        debug: Before each step, raise with the equation that would give NaN or infinity. Slow.
        **hyperparameters: The rule's keywords. Numbers may be one-element tensors.
    """

    _needs_gradients = True
    _backward: BackwardStepper | None = None

    def __init__(
        self,
        params: ParamsT,
        rule: Rule,
        *,
        backend: str = "auto",
        flatten: bool = False,
        seed: int = 0,
        state_format: StateFormat = "float32",
        weight_format: str = "stochastic",
        lazy: bool = False,
        in_backward: bool = False,
        offload: bool = False,
        skip_nonfinite: bool = False,
        debug: bool = False,
        **hyperparameters: Any,
    ) -> None:
        options = Options(backend, flatten, in_backward, offload, skip_nonfinite, debug)
        options.check()
        self._engine = Engine(options, self._needs_gradients)
        self._rule_name = groups.register(rule, self._engine.rules)
        refuse_unknown(hyperparameters, dict.fromkeys(self._keywords(rule)), rule.name)
        self._given = hyperparameters
        self._settings = {
            "seed": seed,
            "state_format": state_format,
            "weight_format": weight_format,
            "lazy": lazy,
            checkpoint.VERSION_KEY: checkpoint.VERSION,
            views.VIEW_KEY: "",
        }
        self._aside = views.Aside()
        self._is_built = False
        super().__init__(params, rule.defaults | hyperparameters)
        self._engine.admit(self, 0)
        self._is_built = True
        self._watch_backward()

    def add_param_group(self, param_group: Group) -> None:
        """Add a group and allocate its state. A group that is refused leaves no trace."""
        if not isinstance(param_group, dict):
            raise TypeError(f"A parameter group must be a dict, got {type(param_group).__name__}")
        engine, given = self._engine, dict(param_group)
        previous, count = dict(engine.rules), len(self.param_groups)
        try:
            param_group.update(self._completed(param_group))
            groups.check_new(param_group, engine.rules, engine.options)
            super().add_param_group(param_group)
            if self._is_built:
                engine.admit(self, count)
                self._watch_backward()
        except BaseException:
            del self.param_groups[count:]
            engine.census.rules = previous
            param_group.clear()
            param_group.update(given)
            raise

    def step(self, closure: Callable[[], Any] | None = None, **inputs: Any) -> Any:
        """Take one step, and return the closure's loss if there is a closure.

        `inputs` are the keywords that a rule marks with `step_input()`. A closure supplies `loss`.
        """
        self._aside.require_training_weights("step")
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        self._step(inputs, loss)
        return loss

    @contextmanager
    def accumulating(self) -> Iterator[None]:
        """With `in_backward`, backward passes in here only add to the gradients."""
        if not self._backward:
            yield
            return
        was_paused, self._backward.is_paused = self._backward.is_paused, True
        try:
            yield
        finally:
            self._backward.is_paused = was_paused

    def probe(self, *labels: str) -> None:
        """Measure these on every step from now: "trust", "rms(update)". With none, stop."""
        probes = Probes(labels)
        probes.check({member.trace for member in self._engine.members(self)})
        self._engine.probes = probes
        self._engine.plans.clear()

    def probed(self) -> dict[str, float]:
        """The last step's value of each probe for each tensor, under "probe/parameter"."""
        self._engine.timeline.join()
        return self._engine.probes.read(self.param_groups)

    @contextmanager
    def view(self, name: str) -> Iterator[None]:
        """Replace the weights by one of the rule's views, and restore them exactly on any exit."""
        outer = self._aside.view
        self._show(name)
        try:
            yield
        finally:
            self._show(outer)

    def eval(self) -> None:
        """Switch to the weights that a schedule-free rule is evaluated at. Others have none."""
        if views.EVALUATION in self._engine.view_names(self):
            self._show(views.EVALUATION)

    def train(self) -> None:
        """Undo `eval`."""
        if self._aside.view in (views.EVALUATION, None):
            self._show(None)

    def state_dict(self) -> dict[str, Any]:
        """Tensors and built-in types only. As in torch, the tensors are the live ones."""
        self._complete_groups()
        self._engine.complete_state(self)
        return self._packed()

    def float32_state_dict(self) -> dict[str, Any]:
        """A checkpoint with compact state decoded, as `torch.optim` needs it."""
        self._complete_groups()
        self._engine.complete_state(self)
        members = self._engine.members(self)
        plain = {member.param: in_float32(member, self.state[member.param]) for member in members}
        live, self.state = self.state, defaultdict(dict, self.state | plain)
        try:
            return self._packed()
        finally:
            self.state = live

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Copy a checkpoint in. One that does not fit is refused, and changes nothing."""
        restored: dict[Any, Entry] = {}
        aside: list[views.Aside] = []

        # The base class would cast the state to the parameters' dtypes, so it is given none. These
        # two run after the user's pre-hooks and before the user's post-hooks.
        def take_state(_: torch.optim.Optimizer, loaded: dict[str, Any]) -> dict[str, Any]:
            merged, state = checkpoint.restore(loaded, self.param_groups, self._engine.census)
            restored.update(state)
            aside.append(self._aside.successor(merged, state))
            pairs = zip(merged, loaded["param_groups"], strict=True)
            return {"state": {}, "param_groups": [m | {"params": s["params"]} for m, s in pairs]}

        def put_state(_: torch.optim.Optimizer) -> None:
            self.state = defaultdict(dict, restored)
            self._engine.adopt(self)
            aside[0].take_over_from(self._aside)
            (self._aside,) = aside

        self._complete_groups()
        self._engine.timeline.join()
        with (
            self.register_load_state_dict_pre_hook(take_state),
            self.register_load_state_dict_post_hook(put_state, prepend=True),
        ):
            super().load_state_dict(state_dict)

    def __getstate__(self) -> dict[str, Any]:
        self._engine.timeline.join()
        own = ("_engine", "_rule_name", "_given", "_settings", "_aside", "_is_built")
        return super().__getstate__() | {name: getattr(self, name) for name in own}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._watch_backward()

    @torch.compiler.disable
    def _step(self, inputs: dict[str, Any], loss: Any) -> None:
        wanted = dict.fromkeys(name for rule in self._engine.rules.values() for name in rule.inputs)
        if loss is not None and "loss" in wanted:
            inputs = {"loss": loss} | inputs
        if inputs.keys() != wanted.keys():
            raise TypeError(f"step() takes the inputs {list(wanted)}, but got {list(inputs)}.")
        self._complete_groups()
        if self._backward:
            self._finish_backward(self._backward)
        if self._engine.options.debug:
            from .plain.blame import require_finite_step

            cuda.refuse_capture("debug=True reads values on the host")
            require_finite_step(self, inputs)
        self._engine.step(self, inputs)
        self._engine.probes.finish_step()
        if self._backward:
            self.zero_grad()

    def _watch_backward(self) -> None:
        if self._engine.options.in_backward:
            self._backward = self._backward or BackwardStepper(self._step_in_backward)
            self._backward.watch(param for group in self.param_groups for param in group["params"])

    @torch.compiler.disable
    def _step_in_backward(self, find: Finder) -> None:
        self._aside.require_training_weights("step in backward")
        self._complete_groups()
        self._engine.step(self, {}, find)

    def _finish_backward(self, backward: BackwardStepper) -> None:
        plan = self._engine.plans.get(STEP)
        used = plan.numbers if backward.finish() and plan else None
        self._watch_backward()
        plan = self._engine.fitting(self, STEP) if used else None
        if plan and used and not same_numbers(plan.numbers, used):
            raise RuntimeError(
                "A hyperparameter changed between backward() and step(), but in_backward=True has "
                "already used its old value. Set it before backward()."
            )

    def _show(self, name: str | None) -> None:
        """Put the training weights back, and then a view over them if one is named."""
        if name and name not in self._engine.view_names(self):
            known = ", ".join(map(repr, self._engine.view_names(self))) or "none"
            raise ValueError(f"There is no view {name!r}. This optimizer's rules have: {known}.")
        self._engine.timeline.join()
        self._aside.leave()
        if name:
            self._aside.enter(name, *self._engine.prepare_view(self, name))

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

    def _packed(self) -> dict[str, Any]:
        with self.register_state_dict_post_hook(lambda _, d: self._export(d), prepend=True):
            return super().state_dict()

    def _export(self, state_dict: dict[str, Any]) -> dict[str, Any]:
        saved_groups = state_dict["param_groups"]
        state = {k: dict(e) if type(e) is dict else e for k, e in state_dict["state"].items()}
        plain_groups = [{k: checkpoint.plain(v) for k, v in g.items()} for g in saved_groups]
        exported = {"state": state, "param_groups": plain_groups}
        self._aside.save_in(exported, self.param_groups)
        return exported

    def _keywords(self, rule: Rule) -> list[str]:
        """The keywords that the constructor takes and the groups keep."""
        return list(rule.settable)
