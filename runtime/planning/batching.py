"""Sort bound parameters into batches that can share their kernels."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from math import prod
from typing import Any

from symstep.codegen.analysis import model_wide
from symstep.codegen.compiler import compile_program
from symstep.codegen.launch_config import LaunchConfig
from symstep.codegen.tasks import Probe, Step, Task
from symstep.rules.language import Trace
from symstep.runtime.backends import choice
from symstep.runtime.groups import Group
from symstep.runtime.launch import sparse
from symstep.runtime.launch.batch import KernelBatch
from symstep.runtime.params.bind import BoundParam

from . import facts

LARGEST_MATRIX_BATCH = {"cpu": 2**19, "other": 2**24}
"""In elements. It bounds the temporaries of matrix stages, which a CPU should keep in its cache."""


def batches_for(
    groups: Sequence[Group],
    bound_params: Sequence[BoundParam],
    backend: str | LaunchConfig,
    task: Task,
    probes_of: Callable[[Trace], tuple[Probe, ...]],
) -> Iterator[KernelBatch]:
    owed = model_wide.contributions({bound.trace: bound.program for bound in bound_params})
    alike: dict[tuple[Any, ...], list[BoundParam]] = {}
    for bound in bound_params:
        trace, signature, device = bound.trace, bound.signature, bound.local.device
        name = choice.choose(backend, device).backend
        if signature.sparse_dims and isinstance(task, Step):
            is_lazy = groups[bound.group]["lazy"]
            signature = sparse.choose_rows(bound, is_lazy, owed[trace], probes_of(trace), name)
        # torch indexes a tensor logically, whatever its layout.
        if name == "torch" and not signature.sharded:
            signature = replace(signature, permuted_dims=0)
        alike.setdefault((trace, signature, device, bound.adapter.kind), []).append(bound)
    for (trace, signature, device, _), found in alike.items():
        own = task
        if isinstance(task, Step):
            own = replace(task, contributions=owed[trace], probes=probes_of(trace))
        program, size = compile_program(trace, signature, own), len(found)
        if trace.uses_matrices:
            most = LARGEST_MATRIX_BATCH["cpu" if device.type == "cpu" else "other"]
            size = max(1, most // max(1, prod(found[0].adapter.shape)))
        for start in range(0, len(found), size):
            batch = KernelBatch(
                program, found[start : start + size], choice.choose(backend, device)
            )
            facts.fill(batch, groups)
            yield batch
