"""An optimizer's step that autograd records, as with torch's `differentiable=True`."""

from typing import Any

import torch

from symstep.codegen.emit.spelling import Purpose
from symstep.codegen.formats.encodings import RESIDUALS
from symstep.runtime.backends.torch import pure

from . import live


@torch.enable_grad()
def step_differentiably(optimizer: Any) -> None:
    """The parameters change in place. The state is replaced, since the graph needs the old one."""
    for name in ("in_backward", "offload", "skip_nonfinite"):
        if getattr(optimizer._engine.options, name):
            raise ValueError(f"differentiable=True cannot be combined with {name}=True.")
    jobs = live.jobs_of(optimizer, {})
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
        if bound.signature.encodings or bound.signature.weight_format in RESIDUALS:
            raise ValueError("differentiable=True cannot be combined with a compact format.")
        # The graph keeps copies, as the weight is about to change and the gradient may be zeroed.
        jobs[bound] = job._replace(weight=job.weight.clone(), gradient=job.gradient.clone())
    results = pure.run(list(jobs.values()), Purpose.DIFFERENTIATING)
    for (bound, job), result in zip(jobs.items(), results, strict=True):
        if job.gradient is not None:
            bound.param.copy_(result.weight)
        if job.gradient is not None or job.state or job.model_wide:
            optimizer._engine.keeper.put(bound, result.state, optimizer.state)
