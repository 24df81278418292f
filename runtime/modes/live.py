"""Read a live optimizer's next step, as jobs for the pure functions."""

import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from torch import Tensor

from symstep.runtime.backends.torch.library import seed_of
from symstep.runtime.backends.torch.pure import Job, with_inputs
from symstep.runtime.description import StepDescription
from symstep.runtime.params import layout
from symstep.runtime.params.adapters import as_real, is_dtensor
from symstep.runtime.params.bind import BoundParam
from symstep.runtime.state.allocate import in_float32


def _whole(value: Any) -> Any:
    """As one plain tensor of reals, whichever adapter it has."""
    value = value.full_tensor() if is_dtensor(value) else value
    return as_real(value) if isinstance(value, Tensor) else value


@contextmanager
def quietly() -> Iterator[None]:
    """Parameters that are not leaves, and rates that require gradients, are expected here."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", r"The \.grad attribute of a Tensor that is not a leaf")
        warnings.filterwarnings("ignore", "Converting a tensor with requires_grad=True")
        yield


def describe(optimizer: Any) -> StepDescription:
    with quietly():
        step: StepDescription = optimizer.describe_step()
    return step


def jobs_of(step: StepDescription, inputs: Mapping[str, Any]) -> dict[BoundParam, Job]:
    """The jobs hold the live tensors. Sparse gradients are made dense."""
    groups, jobs = step.groups, {}
    numbers = [with_inputs(step.rules[g["rule"]].bind(g).numbers, inputs) for g in groups]
    step.choose_seeds()
    with quietly():
        for bound in step.bound_params:
            param, state = bound.param, step.state.get(bound.param, {})
            state = in_float32(bound, state) if bound.signature.encodings else state
            weight, state = _whole(param), {key: _whole(value) for key, value in state.items()}
            if (grad := param.grad) is not None:
                grad = _whole(grad.to_dense() if grad.is_sparse else grad)
                layout.check_gradient(grad, weight, bound.label)
            key = seed_of(groups[bound.group]["seed"], bound.position)
            wide = bound.signature.wide_state
            jobs[bound] = Job(bound.trace, weight, grad, state, numbers[bound.group], key, wide)
    return jobs
