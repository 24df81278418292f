"""An optimizer's step that autograd records, as with torch's `differentiable=True`."""

from typing import Any

import torch

from symstep.codegen.formats import WEIGHT_FORMATS
from symstep.runtime.backends.torch import pure

from . import live


@torch.enable_grad()
def step_differentiably(optimizer: Any) -> None:
    """The parameters change in place. The state is replaced, since the graph needs the old one."""
    step = live.describe(optimizer)
    for name in ("in_backward", "offload", "skip_nonfinite"):
        if getattr(step.options, name):
            raise ValueError(f"differentiable=True cannot be combined with {name}=True.")
    jobs = live.jobs_of(step, {})
    for bound, job in jobs.items():
        if job.gradient is None:
            continue
        if bound.param.is_leaf and bound.param.requires_grad:
            raise RuntimeError(
                f"With differentiable=True, {bound.label()} cannot be a leaf that requires a "
                "gradient, as autograd would not record its change. Step `p.clone()` instead."
            )
        if bound.param.grad.is_sparse or bound.adapter.kind:  # type: ignore[union-attr]
            raise ValueError(
                f"With differentiable=True, {bound.label()} must be plain and real, with a dense "
                "gradient."
            )
        if bound.signature.encodings or WEIGHT_FORMATS[bound.signature.weight_format].residual:
            raise ValueError("differentiable=True cannot be combined with a compact format.")
        # The graph keeps copies, as the weight is about to change and the gradient may be zeroed.
        jobs[bound] = job._replace(weight=job.weight.clone(), gradient=job.gradient.clone())
    results = pure.run(list(jobs.values()), is_differentiated=True)
    for (bound, job), result in zip(jobs.items(), results, strict=True):
        if job.gradient is not None:
            bound.param.copy_(result.weight)
        if job.gradient is not None or job.state or job.model_wide:
            step.put_state(bound, result.state)
