"""The other things that a user waits for: each function gives a few labelled figures."""

import os
import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path
from typing import Any

import torch

import symstep

from .timing import interleaved, seconds
from .workloads import WORKLOADS, Workload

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
    return _medians(actions, device, budget)


def chores(workload: Workload, device: str) -> dict[str, float]:
    """Milliseconds for all that surrounds the steps of AdamW. The kernels are compiled already."""
    params = _with_gradients(workload, device)
    symstep.optim.AdamW(params[:1]).step()

    def timed(label: str, package: Any) -> dict[str, float]:
        made: list[Any] = []
        actions = {
            "construction": lambda: made.append(package.AdamW(params, fused=True)),
            "first step": lambda: made[0].step(),
            "state_dict": lambda: made.append(made[0].state_dict()),
            "loading": lambda: made[0].load_state_dict(made[1]),
        }
        return {f"{name}, {label}": 1e3 * seconds(act, device) for name, act in actions.items()}

    return timed("symstep", symstep.optim) | timed("torch fused", torch.optim)


def scheduled_groups(device: str, budget: float) -> dict[str, float]:
    """Milliseconds for a step and a scheduler's step, with 10,000 tensors in 1000 groups."""
    workload = Workload(WORKLOADS["tiny"].shapes * 10, tensors_per_group=10)
    params, actions = _with_gradients(workload, device), {}
    for label, package in (("symstep", symstep.optim), ("torch fused", torch.optim)):
        optimizer = package.AdamW(workload.groups(params), fused=True)
        scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.999)
        actions[label] = lambda o=optimizer, s=scheduler: (o.step(), s.step())
    return _medians(actions, device, budget)


def extras(device: str, budget: float) -> dict[str, float]:
    """Milliseconds on GPT-2 small, for AdamW with an option, and for a view, in and out."""
    params = _with_gradients(WORKLOADS["gpt2"], device)
    plain, probed = (symstep.optim.AdamW(params) for _ in range(2))
    probed.probe("rms(update)")
    averaged = symstep.Optimizer(params, symstep.rules.ema(symstep.rules.sgd))
    averaged.step()

    def view() -> None:
        with averaged.view("ema"):
            pass

    skipping = symstep.optim.AdamW(params, skip_nonfinite=True)
    actions = {"plain": plain.step, "one probe": probed.step, "skip_nonfinite": skipping.step}
    return _medians(actions | {"a view": view}, device, budget)


def lazy_rows(device: str, budget: float, rows: int = 5_000_000) -> dict[str, float]:
    """Milliseconds for 4096 random rows of a table that is 32 wide."""
    table = torch.zeros(rows, 32, device=device, requires_grad=True)

    def look_up() -> None:
        table.grad, listed = None, torch.randint(rows, (4096,), device=device)
        torch.nn.functional.embedding(listed, table, sparse=True).sin().sum().backward()

    packages = {"symstep": symstep.optim, "torch": torch.optim}
    actions = {label: package.SparseAdam([table]).step for label, package in packages.items()}
    return _medians(actions, device, budget, look_up)


def in_processes(name: str, device: str, *variants: str) -> dict[str, float]:
    """The number that one of the programs in `processes.py` prints, for each variant."""
    # glibc otherwise keeps freed gradients mapped, and hides them from the peak.
    environment = os.environ | {"MALLOC_MMAP_THRESHOLD_": "65536"} if name == "peak" else None
    command = [sys.executable, "-m", "benchmarks.processes", name, device]
    run = partial(subprocess.check_output, env=environment, cwd=Path(__file__).parent.parent)
    return {variant: float(run([*command, variant])) for variant in variants}


def _with_gradients(workload: Workload, device: str) -> list[torch.Tensor]:
    params = [x.requires_grad_() for x in workload.tensors(device, torch.float32, 0.02)]
    for param, gradient in zip(params, workload.tensors(device, torch.float32, 1e-3), strict=True):
        param.grad = gradient
    return params


def _medians(actions: dict[str, Any], *settings: Any) -> dict[str, float]:
    return {label: timing.median for label, timing in interleaved(actions, *settings).items()}
