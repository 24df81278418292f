"""`Optimizer`: the interface of `torch.optim`, over a rule's fused kernels."""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch.optim.optimizer import ParamsT

from symstep.codegen.analysis.format_choice import StateFormat
from symstep.codegen.compiler import STEP, require_choice
from symstep.codegen.launch_config import LaunchConfig
from symstep.rules.language import Rule
from symstep.rules.language.keywords import refuse_unknown

from . import callers, cuda, groups
from .description import StepDescription
from .engine import Engine
from .groups import Group
from .internals import hooks
from .launch.gradients import Finder
from .modes import in_backward
from .modes.debug import require_finite_step
from .modes.in_backward import BackwardStepper
from .modes.probes import Probes
from .options import Options
from .params.bind import BoundParam
from .planning.hyperparameters import same_numbers
from .saving import Checkpoints
from .state import checkpoint
from .state.allocate import ParamState, in_float32
from .state.keeper import StateKeeper
from .views import EVALUATION, VIEW_KEY, Views

_COPIED = ("_engine", "_checkpoints", "_views", "_rule_name", "_given", "_settings", "_is_built")


class Optimizer(torch.optim.Optimizer):
    """A `torch.optim.Optimizer` that steps its parameters by a rule, in fused kernels.

    Example:
        optimizer = symstep.Optimizer(model.parameters(), symstep.rules.adamw, lr=3e-4)

    Args:
        params: Tensors, named tensors or groups. A group may set any keyword of the rule, `seed`,
            the formats, or a `rule` of its own.
        rule: What `@symstep.rule` made, or one of `symstep.rules`.
        backend: "triton", "numba" or "torch". "auto" picks the fastest for each device.
        flatten: Move the parameters into flat buffers too, as the state always is.
        seed: For noise and stochastic rounding. With None, each optimizer gets its own when it
            first needs one. It is saved in checkpoints.
        state_format: Such as "bfloat16" or "int8", or a dict from names of state to formats.
        weight_format: For 16-bit weights: "stochastic", "nearest", "split16" or "split8".
        lazy: Leave the rows that a sparse gradient does not list as they are, state included.
        in_backward: Update parameters as their gradients arrive, and free those.
        offload: Keep the state in host memory, and step it there.
        skip_nonfinite: Change nothing on a step where any gradient has a NaN or an infinity.
        debug: Before each step, raise with the equation that would give NaN or infinity. Slow.
        **hyperparameters: The rule's keywords. Numbers may be one-element tensors.
    """

    _needs_gradients = True
    _hides_flags = _hides_step = False
    _passed: Collection[str] | None = None
    """The keywords that the user gave, if a subclass fills in the others."""
    _backward: BackwardStepper | None = None

    def __init__(
        self,
        params: ParamsT,
        rule: Rule,
        *,
        backend: str | LaunchConfig = "auto",
        flatten: bool = False,
        seed: int | None = None,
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
        keeper = StateKeeper(self._hides_flags, self._hides_step)
        self._engine = Engine(options, keeper, self._needs_gradients)
        self._rule_name = groups.register(rule, self._engine.rules)
        refuse_unknown(hyperparameters, dict.fromkeys(self._keywords(rule)), rule.name)
        hyperparameters = groups.without_configs(hyperparameters)
        passed = hyperparameters if self._passed is None else self._passed
        self._given = {k: v for k, v in hyperparameters.items() if k in passed}
        self._settings = {
            "seed": seed,
            "state_format": state_format,
            "weight_format": weight_format,
            "lazy": lazy,
            checkpoint.VERSION_KEY: checkpoint.VERSION,
            VIEW_KEY: "",
        }
        self._views, self._checkpoints = Views(self._engine), Checkpoints(self._engine)
        self._is_built = False
        if not isinstance(params, torch.Tensor):
            params = [
                dict(x) if isinstance(x, Mapping) and type(x) is not dict else x for x in params
            ]  # type: ignore[assignment]
        super().__init__(params, rule.defaults | hyperparameters)
        self._admit(0)
        self._is_built = True

    @property
    def state(self) -> Any:
        """A dict for each parameter that has had a gradient. It may be edited between steps."""
        if callers.is_checkpointing_attribute():
            # With no state to see, it would take a step of its own, and so change the run.
            return (self._checkpoints.template or self._checkpoints.offer_template(self)).state
        return self.__dict__["state"]

    @state.setter
    def state(self, state: Any) -> None:
        self.__dict__["state"] = state

    def add_param_group(self, param_group: Group) -> None:
        """Add a dict of `params` and their own settings. One that is refused leaves no trace."""
        if not isinstance(param_group, dict):
            raise TypeError(f"A parameter group must be a dict, got {type(param_group).__name__}")
        engine, given = self._engine, dict(param_group)
        previous, count = dict(engine.rules), len(self.param_groups)
        try:
            param_group.update(self._completed(param_group))
            if type(param_group["seed"]) is groups.ChosenSeed:
                param_group["seed"] = None
            groups.check_new(param_group, engine.rules, engine.options)
            foreign = groups.MUST_APPLY.keys() - param_group.keys()
            super().add_param_group(param_group)
            for key in foreign:  # torch adds the defaults, which may be of another rule.
                param_group.pop(key, None)
            if self._is_built:
                self._admit(count)
        except BaseException:
            del self.param_groups[count:]
            engine.binder.rules = previous
            param_group.clear()
            param_group.update(given)
            raise

    def step(self, closure: Callable[[], Any] | None = None, **inputs: Any) -> Any:
        """Take one step, and return the closure's loss if there is a closure.

        Parameters without a gradient are skipped. `inputs` are the keywords that the rule marks
        with `step_input()`, of which a closure supplies `loss`.
        """
        if STEP not in self._engine.plans and callers.is_checkpointing():
            return None  # A wrapper has hidden the state from it, and it steps only to make some.
        self._views.require_training_weights("step")
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        self._step(inputs, loss)
        return loss

    @contextmanager
    def accumulating(self) -> Iterator[None]:
        """A context in which, with `in_backward=True`, backward only adds to the gradients."""
        if not self._backward:
            yield
            return
        was_paused, self._backward.is_paused = self._backward.is_paused, True
        try:
            yield
        finally:
            self._backward.is_paused = was_paused

    def probe(self, *labels: str) -> None:
        """Measure some of the rule's named equations on every step from now, for `probed`.

        A label is a name, for its mean, or such as "rms(update)", with `mean`, `rms`, `norm`,
        `total`, `amax` or `amin`. With no labels, measuring stops.
        """
        probes = Probes(labels)
        probes.check({bound.trace for bound in self._engine.bound_params(self)})
        self._engine.probes = probes
        self._engine.plans.clear()

    def probed(self) -> dict[str, float]:
        """The last step's value of each probe for each tensor, under "probe/parameter"."""
        self._engine.timeline.join()
        return self._engine.probes.read(self.param_groups)

    @contextmanager
    def view(self, name: str) -> Iterator[None]:
        """A context in which one of the rule's views, such as "ema", replaces the weights.

        Any exit restores them exactly. If they were changed inside, leaving raises an error and
        keeps both sets: see `leave_view`.
        """
        outer = self._views.current
        try:
            self._show(name)
            yield
            self._show(outer)
        except BaseException:  # Also if leaving was interrupted.
            self._show(outer)
            raise

    def leave_view(self, *, keep_edits: bool) -> None:
        """Leave the present view, and keep or drop the changes made to the weights inside it."""
        require_choice("keep_edits", keep_edits, (False, True))
        self._views.show(self, None, bool(keep_edits))

    def eval(self) -> None:
        """Switch to the weights that a schedule-free rule is evaluated at. Others have none."""
        if EVALUATION in self._views.names(self):
            self._show(EVALUATION)

    def train(self) -> None:
        """Undo `eval`. Training goes on from any weights that were loaded or edited meanwhile."""
        if self._views.current in (EVALUATION, None):
            self._show(None)

    def state_dict(self) -> dict[str, Any]:
        """A checkpoint in torch's layout, of tensors and built-in types only.

        As in torch, the tensors are the live ones: save or copy them before the next step.
        """
        return self._packed(is_decoded=False)

    def float32_state_dict(self) -> dict[str, Any]:
        """As `state_dict`, with compact state decoded, so that `torch.optim` can load it."""
        return self._packed(is_decoded=True)

    @torch.compiler.disable
    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Copy in a checkpoint of the same rule, converting its state to this optimizer's formats.

        One that does not fit raises `ValueError`, and changes nothing.
        """
        # Not by the base class, which would cast the state to the parameters' dtypes.
        state_dict = dict(state_dict)
        for hook in hooks(self, "load_state_dict_pre"):
            state_dict = hook(self, state_dict) or state_dict
        self._complete_groups()
        merged, state, bound_params, views = self._checkpoints.read(self, state_dict, self._views)
        loaded = {"state": defaultdict(dict, state), "param_groups": merged, "_views": views}
        try:
            vars(self).update(loaded)  # All at once, whenever an interrupt comes.
            self._engine.keeper.adopt(bound_params, self.state)
            self._views.finish_loading()
        except BaseException:
            self._views.finish_loading()
            raise
        for hook in hooks(self, "load_state_dict_post"):
            hook(self)

    def describe_step(self) -> StepDescription:
        """What the next step would work on: options, rules, parameters and state. For tools."""
        self._complete_groups()
        engine, bound_params = self._engine, self._engine.bound_params(self)
        return StepDescription(
            engine.options,
            engine.rules,
            self.param_groups,
            bound_params,
            engine.keeper.entries(self.state),
            engine.plans.get(STEP),
            partial(engine.choose_seeds, self, bound_params),
            partial(engine.keeper.put, state=self.state),
        )

    def __getstate__(self) -> dict[str, Any]:
        self._engine.timeline.join()
        return super().__getstate__() | {name: getattr(self, name) for name in _COPIED}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._watch_backward()

    @torch.compiler.disable
    def _step(self, inputs: dict[str, Any], loss: Any) -> None:
        wanted = {name: None for rule in self._engine.rules.values() for name in rule.inputs}
        if loss is not None and "loss" in wanted:
            inputs = {"loss": loss} | inputs
        if inputs.keys() != wanted.keys():
            raise TypeError(f"step() takes the inputs {list(wanted)}, but got {list(inputs)}.")
        if self._backward:
            self._finish_backward(self._backward)
        self._complete_groups()
        if self._engine.options.debug:
            cuda.refuse_capture("debug=True reads values on the host")
            require_finite_step(self, inputs)
        self._checkpoints.withdraw_template(self)
        self._engine.step(self, inputs)
        self._engine.probes.finish_step()
        if self._backward:
            self.zero_grad()

    def _admit(self, first_group: int) -> None:
        self._engine.admit(self, first_group)
        if self._needs_gradients:
            in_backward.release([p for g in self.param_groups[first_group:] for p in g["params"]])
        self._watch_backward()

    def _watch_backward(self) -> None:
        if self._engine.options.in_backward:
            self._backward = self._backward or BackwardStepper(self._step_in_backward)
            self._backward.watch(param for group in self.param_groups for param in group["params"])

    @torch.compiler.disable
    def _step_in_backward(self, find: Finder) -> None:
        self._views.require_training_weights("step in backward")
        self._complete_groups()
        self._checkpoints.withdraw_template(self)
        self._engine.step(self, {}, find)

    def _finish_backward(self, stepper: BackwardStepper) -> None:
        plan = self._engine.plans.get(STEP)
        used = plan.numbers if stepper.finish() and plan else None
        self._complete_groups()
        self._watch_backward()
        plan = self._engine.fitting(self) if used else None
        if plan and used and not same_numbers(plan.numbers, used):
            raise RuntimeError(
                "A hyperparameter changed between backward() and step(), but in_backward=True has "
                "already used its old value. Set it before backward()."
            )

    def _show(self, name: str | None) -> None:
        self._views.show(self, name)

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
        return groups.without_configs(inherited | self._settings | group | {"rule": name})

    def _complete_groups(self) -> None:
        """Some trainers put groups into `param_groups` themselves."""
        for group in self.param_groups:
            if not isinstance(group.get("rule"), str):
                group.update(self._completed(group))

    @torch.compiler.disable
    def _packed(self, is_decoded: bool) -> dict[str, Any]:
        for hook in hooks(self, "state_dict_pre"):
            hook(self)
        self._complete_groups()
        bound_params, entries = self._checkpoints.entries(self)
        is_template = callers.is_checkpointing()
        for bound in bound_params:
            entry = in_float32(bound, entries[bound.param]) if is_decoded else entries[bound.param]
            entries[bound.param] = self._exported(bound, entry, is_template)
        entries = {param: entry for param, entry in entries.items() if entry}
        packed = self._checkpoints.pack(self, entries, self._views, self._with_unstepped)
        for hook in hooks(self, "state_dict_post"):
            packed = hook(self, packed) or packed
        return packed

    def _exported(self, bound: BoundParam, entry: ParamState, is_template: bool) -> ParamState:
        """A parameter's entry as a checkpoint holds it."""
        return entry

    def _with_unstepped(self, entries: dict[Any, ParamState]) -> dict[Any, ParamState]:
        """As in torch, a checkpoint has nothing for the parameters that have had no gradient."""
        return entries

    def _keywords(self, rule: Rule) -> list[str]:
        """The keywords that the constructor takes and the groups keep."""
        return list(rule.settable)
