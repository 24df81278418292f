"""Replacements for `torch.optim`'s classes. Signatures and validation are taken from torch."""

import inspect
from contextlib import nullcontext
from inspect import Parameter
from typing import Any, ClassVar

import torch
from torch.optim.optimizer import ParamsT

from symstep import rules
from symstep.codegen.encodings import CODES, SCALES
from symstep.codegen.lowering import FLAG_SUFFIX
from symstep.rules.language import Rule
from symstep.rules.language.trace import STEP_KEY
from symstep.runtime.plain import live
from symstep.runtime.plain.differentiable import step_differentiably

from .face import Face

_IMPLEMENTATION_HINTS = ("foreach", "fused", "capturable")


class DropIn(Face):
    """Stands in for a torch optimizer, and exchanges checkpoints with it."""

    twin: ClassVar[Any]

    @classmethod
    def _parameters(cls) -> list[Parameter]:
        return list(inspect.signature(cls.twin).parameters.values())[1:]

    def _build(self, params: ParamsT, values: dict[str, Any], shared: dict[str, Any]) -> None:
        hints = {name: values.pop(name) for name in _IMPLEMENTATION_HINTS if name in values}
        defaults = self.twin([torch.zeros(1, 1, device="cpu")], **values).defaults | hints
        self._twin_keywords = list(defaults)
        with live.quietly() if defaults.get("differentiable") else nullcontext():
            super()._build(params, defaults, shared)
        self._wait_for_first_step()

    def _step(self, inputs: dict[str, Any], loss: Any) -> None:
        # As in torch, the constructor's choice holds for all groups.
        if not self.defaults.get("differentiable"):
            return super()._step(inputs, loss)
        if inputs:
            raise TypeError(f"step() takes no inputs, but got {list(inputs)}.")
        self._complete_groups()
        return step_differentiably(self)

    def state_dict(self) -> dict[str, Any]:
        state_dict = super().state_dict()
        self._wait_for_first_step()
        return state_dict

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        super().load_state_dict(state_dict)
        self._wait_for_first_step()

    def _wait_for_first_step(self) -> None:
        """Show no state while a checkpoint would hold none.

        `torch.distributed.checkpoint` then takes a step to get its template, as it does for torch.
        """
        entries = (entry for entry in self.state.values() if isinstance(entry, dict))
        if all(_unstarted(entry) and not entry[STEP_KEY] for entry in entries):
            self.state.clear()

    def _keywords(self, rule: Rule) -> list[str]:
        return self._twin_keywords

    def _export(self, state_dict: dict[str, Any]) -> dict[str, Any]:
        """torch has no flags: there, a parameter whose state has not started has no entry."""
        state_dict = super()._export(state_dict)
        for key, entry in list(state_dict["state"].items()):
            if (unstarted := _unstarted(entry)) and not entry[STEP_KEY]:
                del state_dict["state"][key]
            compact = tuple(name + suffix for name in unstarted for suffix in (CODES, SCALES))
            for name in list(entry):
                if name in unstarted or name.endswith(FLAG_SUFFIX) or name.startswith(compact):
                    del entry[name]
        return state_dict


def _unstarted(entry: dict[str, Any]) -> list[str]:
    flags = (name for name in entry if name.endswith(FLAG_SUFFIX))
    return [flag.removesuffix(FLAG_SUFFIX) for flag in flags if not entry[flag]]


class SGD(DropIn):
    rule, twin = rules.sgd, torch.optim.SGD


class ASGD(DropIn):
    rule, twin = rules.asgd, torch.optim.ASGD


class Adam(DropIn):
    rule, twin = rules.adam, torch.optim.Adam


class AdamW(DropIn):
    rule, twin = rules.adamw, torch.optim.AdamW


class Adamax(DropIn):
    rule, twin = rules.adamax, torch.optim.Adamax


class NAdam(DropIn):
    rule, twin = rules.nadam, torch.optim.NAdam


class RAdam(DropIn):
    rule, twin = rules.radam, torch.optim.RAdam


class Adagrad(DropIn):
    rule, twin = rules.adagrad, torch.optim.Adagrad

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        """torch's Adagrad fills its sums when it is built, and expects them in any checkpoint."""
        super().add_param_group(param_group)
        if self._is_built:
            self._wait_for_first_step()

    def _wait_for_first_step(self) -> None:
        for group in self.param_groups:
            start = group["initial_accumulator_value"]
            for entry in filter(None, map(self.state.get, group["params"])):
                if "sum" in entry and _unstarted(entry):
                    entry["sum"].fill_(start * (1 + 1j) if entry["sum"].is_complex() else start)
                    entry["sum" + FLAG_SUFFIX].fill_(1)


class Adadelta(DropIn):
    rule, twin = rules.adadelta, torch.optim.Adadelta


class RMSprop(DropIn):
    rule, twin = rules.rmsprop, torch.optim.RMSprop


class Rprop(DropIn):
    rule, twin = rules.rprop, torch.optim.Rprop


class SparseAdam(DropIn):
    """Adam on the rows that a sparse gradient lists. A dense gradient lists them all."""

    rule, twin = rules.adam_early_eps, torch.optim.SparseAdam
    _shared_defaults: ClassVar = {"lazy": True}


class Adafactor(DropIn):
    rule, twin = rules.adafactor, torch.optim.Adafactor


class Muon(DropIn):
    """torch's Muon, which also takes filters and stacks of matrices.

    `three_axes` says what a parameter with three axes is: "stack" or "filter".
    """

    rule, twin = rules.muon, torch.optim.Muon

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
