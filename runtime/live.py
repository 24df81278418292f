"""Read a live optimizer's next step, as jobs for the pure functions."""

import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from torch import Tensor

from .members import Member, members_of
from .plain_library import seed_of
from .pure import Job, with_inputs


def values_of(optimizer: Any, param: Tensor) -> tuple[Tensor, dict[str, Any]]:
    """A parameter's weight and state as plain values, whatever format they are stored in."""
    return param, dict(optimizer.state.get(param, {}))


@contextmanager
def quietly() -> Iterator[None]:
    """Parameters that are not leaves, and rates that require gradients, are expected here."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", r"The \.grad attribute of a Tensor that is not a leaf")
        warnings.filterwarnings("ignore", "Converting a tensor with requires_grad=True")
        yield


def jobs_of(optimizer: Any, inputs: Mapping[str, Any]) -> dict[Member, Job]:
    """The jobs hold the live tensors. Sparse gradients are made dense."""
    groups, rules = optimizer.param_groups, optimizer._engine.rules
    numbers = [with_inputs(rules[g["rule"]].bind(g).numbers, inputs) for g in groups]
    jobs = {}
    with quietly():
        for member in members_of(groups, rules, optimizer.state):
            weight, state = values_of(optimizer, member.param)
            grad = member.param.grad
            if grad is not None:
                member.takes(grad)
                grad = grad.to_dense() if grad.is_sparse else grad
            key = seed_of(groups[member.group]["seed"], member.position)
            wide = member.storage.wide_state
            jobs[member] = Job(member.trace, weight, grad, state, numbers[member.group], key, wide)
    return jobs
