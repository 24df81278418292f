"""An optimizer's step that autograd records, as with torch's `differentiable=True`."""

from typing import Any

import torch

from symstep.codegen.spelling import Purpose

from . import live, pure


@torch.enable_grad()
def step_differentiably(optimizer: Any) -> None:
    """The parameters change in place. The state is replaced, since the graph needs the old one."""
    jobs = live.jobs_of(optimizer, {})
    for member, job in jobs.items():
        if job.gradient is None:
            continue
        if member.param.is_leaf and member.param.requires_grad:
            raise RuntimeError(
                f"With differentiable=True, {member.label()} cannot be a leaf that requires a "
                "gradient, as autograd would not record its change. Step `p.clone()` instead."
            )
        if member.storage.sparse_dims:
            raise ValueError(f"With differentiable=True, {member.label()} needs a dense gradient.")
        if optimizer.param_groups[member.group]["state_format"] != "float32":
            raise ValueError('With differentiable=True, `state_format` must be "float32".')
        # The graph keeps copies, as the weight is about to change and the gradient may be zeroed.
        jobs[member] = job._replace(weight=job.weight.clone(), gradient=job.gradient.clone())
    results = pure.run(list(jobs.values()), Purpose.DIFFERENTIATING)
    for (member, job), result in zip(jobs.items(), results, strict=True):
        if job.gradient is not None:
            member.param.copy_(result.weight)
        if job.gradient is not None or job.state or job.model_wide:
            optimizer.state[member.param].update(result.state)
