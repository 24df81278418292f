"""Replacements for `torch.optim`'s classes. Signatures and validation are taken from torch."""

import inspect
from contextlib import nullcontext
from inspect import Parameter
from typing import Any, ClassVar

import torch
from torch.nn.parameter import is_lazy
from torch.optim.optimizer import ParamsT

from symstep import rules
from symstep.rules.language import Rule
from symstep.rules.language.trace import STEP_KEY
from symstep.runtime.modes import live
from symstep.runtime.modes.differentiable import step_differentiably
from symstep.runtime.params.bind import BoundParam
from symstep.runtime.state.allocate import ParamState

from .rule_optimizer import RuleOptimizer

_IMPLEMENTATION_HINTS = ("foreach", "fused", "capturable")


class DropIn(RuleOptimizer):
    """A replacement for a torch optimizer. Each loads the other's checkpoints."""

    torch_class: ClassVar[Any]
    _hides_flags = True
    _about_arguments = "It takes the arguments of torch's class, and then `symstep.Optimizer`'s."

    @classmethod
    def _parameters(cls) -> list[Parameter]:
        return list(inspect.signature(cls.torch_class).parameters.values())[1:]

    def _build(self, params: ParamsT, values: dict[str, Any], shared: dict[str, Any]) -> None:
        hints = {name: values.pop(name) for name in _IMPLEMENTATION_HINTS if name in values}
        defaults = self.torch_class([torch.zeros(1, 1, device="cpu")], **values).defaults | hints
        self._torch_keywords = list(defaults)
        with live.quietly() if defaults.get("differentiable") else nullcontext():
            super()._build(params, defaults, shared)

    def _step(self, inputs: dict[str, Any], loss: Any) -> None:
        # As in torch, the constructor's choice holds for all groups.
        if not self.defaults.get("differentiable"):
            return super()._step(inputs, loss)
        if inputs:
            raise TypeError(f"step() takes no inputs, but got {list(inputs)}.")
        self._complete_groups()
        return step_differentiably(self)

    def _keywords(self, rule: Rule) -> list[str]:
        return self._torch_keywords

    def _exported(self, bound: BoundParam, entry: ParamState, is_template: bool) -> ParamState:
        """The state as torch saves it: with no flags, and without what has not started."""
        flagged = {spec.flag: spec for spec in bound.program.state if spec.flag}
        unstarted = [spec for flag, spec in flagged.items() if not entry[flag]]
        absent = {part.ref.name for spec in unstarted for part in spec.parts}
        if unstarted and not entry[STEP_KEY]:
            absent = set() if is_template else set(bound.state_keys)
        return {key: x for key, x in entry.items() if key not in absent and key not in flagged}


class SGD(DropIn):
    rule, torch_class = rules.sgd, torch.optim.SGD
    _hides_step = True


class ASGD(DropIn):
    rule, torch_class = rules.asgd, torch.optim.ASGD


class Adam(DropIn):
    rule, torch_class = rules.adam, torch.optim.Adam


class AdamW(DropIn):
    rule, torch_class = rules.adamw, torch.optim.AdamW


class Adamax(DropIn):
    rule, torch_class = rules.adamax, torch.optim.Adamax


class NAdam(DropIn):
    rule, torch_class = rules.nadam, torch.optim.NAdam


class RAdam(DropIn):
    rule, torch_class = rules.radam, torch.optim.RAdam


class Adagrad(DropIn):
    rule, torch_class = rules.adagrad, torch.optim.Adagrad

    def _with_unstepped(self, entries: dict[Any, ParamState]) -> dict[Any, ParamState]:
        """torch's Adagrad fills its sums when it is built, and expects them in any checkpoint."""
        for group in (group for group in self.param_groups if group["rule"] == self.rule.name):
            start = group["initial_accumulator_value"]
            for p in group["params"]:
                if p.requires_grad and not is_lazy(p) and STEP_KEY not in entries.get(p, {}):
                    sums = torch.full_like(p, start * (1 + 1j) if p.is_complex() else start)
                    entries[p] = {STEP_KEY: torch.tensor(0.0), "sum": sums} | entries.get(p, {})
        return entries


class Adadelta(DropIn):
    rule, torch_class = rules.adadelta, torch.optim.Adadelta


class RMSprop(DropIn):
    rule, torch_class = rules.rmsprop, torch.optim.RMSprop


class Rprop(DropIn):
    rule, torch_class = rules.rprop, torch.optim.Rprop


class SparseAdam(DropIn):
    """Adam on the rows that a sparse gradient lists. A dense gradient lists them all."""

    rule, torch_class = rules.adam_early_eps, torch.optim.SparseAdam
    _shared_defaults: ClassVar = {"lazy": True}


class Adafactor(DropIn):
    rule, torch_class = rules.adafactor, torch.optim.Adafactor


class Muon(DropIn):
    """torch's Muon, which also takes filters and stacks of matrices.

    `three_axes` says what a parameter with three axes is: "stack" or "filter".
    """

    rule, torch_class = rules.muon, torch.optim.Muon
    _hides_step = True

    @classmethod
    def _parameters(cls) -> list[Parameter]:
        return [
            *super()._parameters(),
            Parameter("three_axes", Parameter.KEYWORD_ONLY, default=None),
        ]

    def _build(self, params: ParamsT, values: dict[str, Any], shared: dict[str, Any]) -> None:
        own = {"three_axes": values.pop("three_axes")}
        super()._build(params, values, shared | own)

    def _keywords(self, rule: Rule) -> list[str]:
        return [*super()._keywords(rule), "three_axes"]
