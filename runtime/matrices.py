"""Run a bucket's matrix stages in torch, batched over its tensors, which have one shape."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from symstep.codegen.ir import ELEMENT, DType, Kind, Node, Place, Scope
from symstep.codegen.program import Stage
from symstep.rules.language import RuleError

from . import kernels, matrix_library
from .bucket import Bucket
from .call_trials import callee_of, first_misfit
from .collectives import gathered


class MatrixLauncher:
    def __init__(self, bucket: Bucket) -> None:
        self._bucket = bucket
        self._functions = kernels.in_torch(bucket.program)
        self._home: Any = bucket.members[0].home
        self._device = self._home.local.device
        if 0 not in self._home.shape and (misfit := first_misfit(bucket.program, self._device)):
            with bucket.members[0].blamed(misfit.equation):
                raise RuleError(misfit.problem) from misfit.cause

    @property
    def needs_the_host(self) -> bool:
        """A branch is taken by the host, and nothing is known of what a user's function does."""
        program = self._bucket.program
        stages = (stage for stage in program.kernels if stage.scope is Scope.MATRIX)
        return bool(program.callees) or any(map(_switches, stages))

    @torch.no_grad()
    def launch(self, kernel: int) -> None:
        """Tensors that take the same branches go together. Finding them waits for the device."""
        bucket, stage = self._bucket, self._bucket.program.kernels[kernel]
        (rows,) = np.nonzero(bucket.active & (0 not in self._home.shape))
        switches = _switches(stage)
        taken = [(bucket.slot(stage.reads[node]) != 0).tolist() for node in switches]
        batches: dict[tuple[bool, ...], list[int]] = {}
        for row in rows.tolist():
            batches.setdefault(tuple(column[row] for column in taken), []).append(row)
        with torch.autocast(self._device.type, enabled=False):
            for case, batch in batches.items():
                self._run(kernel, stage, dict(zip(switches, case, strict=True)), batch)

    def _run(self, kernel: int, stage: Stage, case: dict[Node, bool], rows: list[int]) -> None:
        bucket = self._bucket
        skipped = {key for key, guard in stage.guards.items() if not case[guard]}
        if skipped >= stage.writes.keys():
            return
        wanted = {x: p for x, p in stage.reads.items() if x not in case and x not in skipped}
        values: dict[Node, Any] = {x: self._read(x, p, rows) for x, p in wanted.items()}
        if shards := [x for x, place in wanted.items() if self._sharded_axes(place)]:
            axes = [self._sharded_axes(wanted[x]) for x in shards]
            wholes = gathered([values[x] for x in shards], axes, self._home)
            values.update(zip(shards, wholes, strict=True))
        args = map((values | case).get, stage.reads)
        try:
            results = self._functions[kernel](self._device, bucket.program.callees, *args)
        except matrix_library.CallError as error:
            equation = next(
                x.owner for x in stage.body if callee_of(bucket.program, x) == error.callee
            )
            with bucket.members[rows[error.row]].blamed(equation):
                raise RuleError(f"{error} The step is only partly done.") from error.__cause__
        for place, result in zip(stage.writes, results, strict=True):
            if place in skipped:
                continue
            if place.kind is Kind.BUFFER:
                torch._foreach_copy_([bucket.entries[row][place.key] for row in rows], list(result))
            elif place.kind is Kind.SLOT:
                _put(bucket.slot(place), rows, result.flatten().to(bucket.device))
            else:
                target = bucket.scratch.stacked(place)
                padding = (1,) * (target.ndim - result.ndim)
                result = result.reshape(len(rows), *padding, *result.shape[1:])
                if axes_cut := self._sharded_axes(place):
                    whole = place.key.domain.shape_for(self._home.shape)
                    result = result.expand(-1, *whole)[(slice(None), *self._home.window(axes_cut))]
                _put(target, rows, result)

    def _sharded_axes(self, place: Place) -> tuple[int, ...]:
        if place.kind is not Kind.SCRATCH:
            return ()
        domain = place.key.domain
        return tuple(a for a in self._home.sharded if domain == ELEMENT or a in domain.extent)

    def _read(self, node: Node, place: Place, rows: list[int]) -> Tensor:
        bucket = self._bucket
        if place.kind is Kind.BUFFER:
            return torch.stack([bucket.entries[row][place.key] for row in rows])
        if place.kind is Kind.SCRATCH:
            return _take(bucket.scratch.stacked(place), rows)
        values = _take(bucket.slot(place), rows).to(self._device, getattr(torch, node.dtype))
        return values.view(-1, *node.domain.extent)


def _switches(stage: Stage) -> list[Node]:
    return [node for node in stage.reads if node.dtype is DType.BOOL]


def _take(stack: Tensor, rows: list[int]) -> Tensor:
    """Not `stack[rows]`, which would send the list to the device, and wait for it."""
    return stack if len(rows) == len(stack) else torch.stack([stack[row] for row in rows])


def _put(stack: Tensor, rows: list[int], values: Tensor) -> None:
    if len(rows) == len(stack):
        stack.copy_(values)
    else:
        torch._foreach_copy_([stack[row] for row in rows], list(values))
