"""Run a batch's matrix stages in torch, batched over its tensors, which have one shape."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from symstep.codegen.ir import ELEMENT, LINALG, DType, Node, Ref, Scope, Space
from symstep.codegen.program import Stage
from symstep.rules.language import RuleError
from symstep.rules.language.shapes import SENSITIVE
from symstep.runtime.internals import copy_all
from symstep.runtime.launch.batch import KernelBatch
from symstep.runtime.launch.collectives import gathered

from . import functions, matrix_library
from .call_trials import callee_of, first_misfit


class MatrixLauncher:
    def __init__(self, batch: KernelBatch) -> None:
        self._batch = batch
        self._functions = functions.in_torch(batch.program)
        self._adapter: Any = batch.bound_params[0].adapter
        self._device = self._adapter.local.device
        if 0 not in self._adapter.shape and (misfit := first_misfit(batch.program, self._device)):
            with batch.bound_params[0].blamed(misfit.equation):
                raise RuleError(misfit.problem) from misfit.cause

    @property
    def needs_the_host(self) -> bool:
        """The host takes branches and checks decompositions, and a user's function may too."""
        program = self._batch.program
        stages = [stage for stage in program.kernels if stage.scope is Scope.MATRIX]
        waits = any(x.name.removeprefix(LINALG) in SENSITIVE for s in stages for x in s.body)
        return waits or bool(program.callees) or any(map(_switches, stages))

    @torch.no_grad()
    def launch(self, kernel: int) -> None:
        """Tensors that take the same branches go together. Finding them waits for the device."""
        batch, stage = self._batch, self._batch.program.kernels[kernel]
        (rows,) = np.nonzero(batch.active & (0 not in self._adapter.shape))
        switches = _switches(stage)
        taken = [(batch.column(stage.reads[node]) != 0).tolist() for node in switches]
        cases: dict[tuple[bool, ...], list[int]] = {}
        for row in rows.tolist():
            cases.setdefault(tuple(column[row] for column in taken), []).append(row)
        with torch.autocast(self._device.type, enabled=False):
            for case, alike in cases.items():
                self._run(kernel, stage, dict(zip(switches, case, strict=True)), alike)

    def _run(self, kernel: int, stage: Stage, case: dict[Node, bool], rows: list[int]) -> None:
        batch = self._batch
        skipped = {key for key, predicate in stage.predicates.items() if not case[predicate]}
        if skipped >= stage.writes.keys():
            return
        wanted = {x: p for x, p in stage.reads.items() if x not in case and x not in skipped}
        values: dict[Node, Any] = {x: self._read(x, p, rows) for x, p in wanted.items()}
        if shards := [x for x, ref in wanted.items() if self._sharded_axes(ref)]:
            axes = [self._sharded_axes(wanted[x]) for x in shards]
            wholes = gathered([values[x] for x in shards], axes, self._adapter)
            values.update(zip(shards, wholes, strict=True))
        args = map((values | case).get, stage.reads)
        try:
            results = self._functions[kernel](self._device, batch.program.callees, *args)
        except matrix_library.CallError as error:
            equation = next(
                x.owner for x in stage.body if callee_of(batch.program, x) == error.callee
            )
            with batch.bound_params[rows[error.row]].blamed(equation):
                raise RuleError(f"{error} The step is only partly done.") from error.__cause__
        for ref, result in zip(stage.writes, results, strict=True):
            if ref in skipped:
                continue
            if ref.space is Space.BUFFER:
                copy_all([batch.entries[row][ref.name] for row in rows], list(result))
            elif ref.space is Space.SLOT:
                _put(batch.column(ref), rows, result.flatten().to(batch.device))
            else:
                target = batch.workspace.stacked(ref)
                padding = (1,) * (target.ndim - result.ndim)
                result = result.reshape(len(rows), *padding, *result.shape[1:])
                if axes_cut := self._sharded_axes(ref):
                    whole = ref.domain.shape_for(self._adapter.shape)
                    result = result.expand(-1, *whole)[
                        (slice(None), *self._adapter.window(axes_cut))
                    ]
                _put(target, rows, result)

    def _sharded_axes(self, ref: Ref) -> tuple[int, ...]:
        if ref.space is not Space.SCRATCH:
            return ()
        domain = ref.domain
        return tuple(a for a in self._adapter.sharded if domain == ELEMENT or a in domain.extent)

    def _read(self, node: Node, ref: Ref, rows: list[int]) -> Tensor:
        batch = self._batch
        if ref.space is Space.BUFFER:
            return torch.stack([batch.entries[row][ref.name] for row in rows])
        if ref.space is Space.SCRATCH:
            return _take(batch.workspace.stacked(ref), rows)
        values = _take(batch.column(ref), rows).to(self._device, getattr(torch, node.dtype))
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
        copy_all([stack[row] for row in rows], list(values))
