"""Read a live optimizer's next step, as jobs for the pure functions."""

import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from torch import Tensor

from .. import layout
from ..homes import as_real, is_dtensor
from ..members import Member
from ..state import in_float32
from .plain_library import seed_of
from .pure import Job, with_inputs


def _whole(value: Any) -> Any:
    """As one plain tensor of reals, whichever home it has."""
    value = value.full_tensor() if is_dtensor(value) else value
    return as_real(value) if isinstance(value, Tensor) else value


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
        engine = optimizer._engine
        members, entries = engine.members(optimizer), engine.keeper.entries(optimizer.state)
        engine.choose_seeds(optimizer, members)
        for member in members:
            param, state = member.param, entries.get(member.param, {})
            state = in_float32(member, state) if member.storage.encodings else state
            weight, state = _whole(param), {key: _whole(value) for key, value in state.items()}
            if (grad := param.grad) is not None:
                grad = _whole(grad.to_dense() if grad.is_sparse else grad)
                layout.check_gradient(grad, weight, member.label)
            key = seed_of(groups[member.group]["seed"], member.position)
            wide = member.storage.wide_state
            jobs[member] = Job(member.trace, weight, grad, state, numbers[member.group], key, wide)
    return jobs
