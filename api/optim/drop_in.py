"""Replacements for `torch.optim`'s classes. Signatures and validation are taken from torch."""

import inspect
from inspect import Parameter
from typing import Any, ClassVar

import torch
from torch.optim.optimizer import ParamsT

from symstep import rules
from symstep.codegen.lowering import FLAG_SUFFIX
from symstep.rules.language import Rule
from symstep.rules.language.tracer import STEP_KEY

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
        defaults = self.twin([torch.zeros(1, device="cpu")], **values).defaults | hints
        if defaults["differentiable"]:
            raise ValueError("differentiable=True is not supported: the kernels work in place.")
        self._twin_keywords = list(defaults)
        super()._build(params, defaults, shared)

    def _keywords(self, rule: Rule) -> list[str]:
        return self._twin_keywords

    def _export(self, state_dict: dict[str, Any]) -> dict[str, Any]:
        """torch has no flags: there, a parameter whose state has not started has no entry."""
        state_dict = super()._export(state_dict)
        for key, entry in list(state_dict["state"].items()):
            flags = [name for name in entry if name.endswith(FLAG_SUFFIX)]
            for flag in flags:
                if not entry.pop(flag):
                    del entry[flag.removesuffix(FLAG_SUFFIX)]
                    if not entry[STEP_KEY]:
                        del state_dict["state"][key]
                        break
        return state_dict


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

    def _keep_state_for(self, members: Any) -> None:
        """torch's Adagrad fills its sums when it is built, and expects them in any checkpoint."""
        for member in members:
            entry = self.state.setdefault(member.param, {})
            entry.setdefault("sum", self.param_groups[member.group]["initial_accumulator_value"])
        super()._keep_state_for(members)


class Adadelta(DropIn):
    rule, twin = rules.adadelta, torch.optim.Adadelta


class RMSprop(DropIn):
    rule, twin = rules.rmsprop, torch.optim.RMSprop


class Rprop(DropIn):
    rule, twin = rules.rprop, torch.optim.Rprop
