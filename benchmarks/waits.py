"""The other things that a user waits for: the first step, and a whole iteration."""

import os
import subprocess
import sys
import tempfile
from functools import partial

import torch

import symstep

from .timing import interleaved

_FIRST_STEP = """
import time, torch
params = [torch.randn(32, 32, device={device!r}, requires_grad=True) for _ in range({tensors})]
for p in params:
    p.grad = torch.randn_like(p)
torch.optim.SGD(params).step()  # Leaves out torch's own imports and start-up.
start = time.perf_counter()
{setup}
optimizer_step()
params[-1].sum().item()
print(time.perf_counter() - start)
"""
_NEW_RULE = """
import symstep, sympy
@symstep.rule
def new(w, g, s, *, lr=1e-3, betas=(0.9, 0.99)):
    s.m = betas[0] * s.m + (1 - betas[0]) * g
    s.v = betas[1] * s.v + (1 - betas[1]) * (g - s.m) ** 2
    s.u = s.m / (sympy.sqrt(s.v / (1 - betas[1] ** s.t)) + 1e-8)
    return w - lr * s.u / sympy.Max(1, symstep.rms(s.u))
optimizer_step = symstep.Optimizer(params, new).step
"""
_COMPILED = "optimizer_step = torch.compile(torch.optim.AdamW(params).step)"


def first_step(device: str, with_compiled: bool) -> dict[str, float]:
    """Seconds from `import symstep` to the end of a new rule's first step, in a new process."""
    with tempfile.TemporaryDirectory() as folder:
        caches = ("SYMSTEP_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR")
        environment = os.environ | dict.fromkeys(caches, folder)

        def run(setup: str) -> float:
            script = _FIRST_STEP.format(device=device, tensors=148, setup=setup)
            return float(subprocess.check_output([sys.executable, "-c", script], env=environment))

        found = {"empty cache": run(_NEW_RULE), "warm cache": run(_NEW_RULE)}
        return found | ({"torch.compile of AdamW": run(_COMPILED)} if with_compiled else {})


def whole_iteration(device: str, budget: float) -> dict[str, float]:
    """Milliseconds for `zero_grad`, backward and a step, so that no cost hides in backward."""

    def iterate(model: torch.nn.Module, optimizer: torch.optim.Optimizer) -> None:
        optimizer.zero_grad()
        model(torch.ones(8, 1024, device=device)).square().mean().backward()
        optimizer.step()

    makers = {
        "symstep": symstep.optim.AdamW,
        "symstep, flatten=True": partial(symstep.optim.AdamW, flatten=True),
        "torch fused": partial(torch.optim.AdamW, fused=True),
    }
    actions = {}
    for label, make in makers.items():
        model = torch.nn.Sequential(*(torch.nn.Linear(1024, 1024) for _ in range(12))).to(device)
        actions[label] = partial(iterate, model, make(model.parameters(), lr=1e-5))
    return {label: t.median for label, t in interleaved(actions, device, budget).items()}
