"""Run one rule at one learning rate on one problem."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from symstep.rules import adamw
from symstep.rules.language import Rule, RuleError
from symstep.runtime.optimizer import Optimizer

from .problems import Instance, Problem, Surface

_EVALUATIONS = 40
"""How often a model in training is evaluated. A surface is evaluated at every step."""
_BLOW_UP = 1e6
"""A loss this many times the first has diverged, though it may take long to overflow."""


@dataclass
class Run:
    """One rule at one rate. `losses[i]`, and on a surface `path[i]`, follow `steps[i]` steps."""

    rule: str
    lr: float | None
    steps: list[int] = field(default_factory=list)
    losses: list[float] = field(default_factory=list)
    path: list[tuple[float, float]] = field(default_factory=list)
    diverged: bool = False
    left_to_adamw: int = 0
    """How many tensors the rule refused for their shapes."""

    @property
    def final_loss(self) -> float:
        return math.inf if self.diverged else self.losses[-1]


def prepare(
    rule: Rule, problem: Problem, settings: Mapping[str, Any], backend: str
) -> tuple[Instance, Optimizer]:
    """A fresh instance and its optimizer. Tensors that a rule for matrices refuses go to AdamW."""
    for name in sorted(set(rule.inputs) - {"loss"}):
        raise ValueError(f"Rule {rule.name!r} needs `{name}` at each step; only `loss` is known.")
    if isinstance(problem, Surface):
        instance = problem.instance((2,) if _accepts(rule, (2,), settings) else (1, 2))
    else:
        instance = problem.instance()
    taken = [p for p in instance.params if _accepts(rule, p.shape, settings)] or instance.params
    groups: list[dict[str, Any]] = [{"params": taken, **settings}]
    if rest := [p for p in instance.params if not any(p is other for other in taken)]:
        groups.append({"params": rest, "rule": adamw})
    return instance, Optimizer(groups, rule, backend=backend, seed=0)


def _accepts(rule: Rule, shape: tuple[int, ...], settings: Mapping[str, Any]) -> bool:
    try:
        rule.trace(shape, **settings)
    except RuleError as error:
        if error.depends_on_shape:
            return False
        raise
    return True


def run(
    label: str, rule: Rule, problem: Problem, settings: Mapping[str, Any], steps: int, backend: str
) -> Run:
    instance, optimizer = prepare(rule, problem, settings, backend)
    others = sum(len(group["params"]) for group in optimizer.param_groups[1:])
    result = Run(label, settings.get("lr"), left_to_adamw=others)
    is_surface = isinstance(problem, Surface)
    every = 1 if is_surface else max(1, steps // _EVALUATIONS)
    for step in range(steps + 1):
        if step % every == 0 or step == steps:
            if step:  # Before the first step, a view's state has no value yet.
                optimizer.eval()
            loss = _number(instance.evaluate())
            point = instance.params[0].flatten().tolist() if is_surface else []
            optimizer.train()
            if not step and not math.isfinite(loss):
                raise ValueError(f"The loss of `{problem.name}` is {loss} before the first step.")
            if step and not abs(loss) < _BLOW_UP * (1 + abs(result.losses[0])):
                result.diverged = True
                break
            result.steps.append(step)
            result.losses.append(loss)
            result.path += [(point[0], point[1])] if point else []
        if step < steps and not _step(instance, optimizer):
            result.diverged = True
            break
    return result


def _step(instance: Instance, optimizer: Optimizer) -> bool:
    optimizer.zero_grad()
    loss = instance.loss()
    if not math.isfinite(_number(loss)):
        return False
    if not isinstance(loss, Tensor) or not loss.requires_grad:
        raise TypeError("The loss has no gradient. Compute it from the parameters, with torch.")
    loss.backward()
    try:
        optimizer.step(loss.detach)  # A closure gives the loss to the rules that take it.
    except torch.linalg.LinAlgError:  # type: ignore[attr-defined]
        return False  # A factorisation has met values that overflowed.
    return True


def _number(loss: Any) -> float:
    if isinstance(loss, Tensor) and loss.numel() == 1:
        return loss.item()
    if not isinstance(loss, int | float):
        shown = f"shape {tuple(loss.shape)}" if isinstance(loss, Tensor) else repr(loss)
        raise TypeError(f"A loss is one number, got {shown}.")
    return loss
