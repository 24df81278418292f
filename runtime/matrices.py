"""Run a bucket's matrix stages in torch, batched over its tensors, which have one shape."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from symstep.codegen.ir import DType, Kind, Node, Op, Place, Scope
from symstep.codegen.program import Stage
from symstep.rules.language import RuleError

from . import matrix_library
from .backends.torch_launcher import functions_of
from .bucket import Bucket


class MatrixLauncher:
    def __init__(self, bucket: Bucket) -> None:
        self._bucket = bucket
        self._functions = functions_of(bucket.program)
        self._device = bucket.members[0].param.device
        self._check_calls()

    @torch.no_grad()
    def launch(self, kernel: int) -> None:
        """Tensors that take the same branches go together. Finding them waits for the device."""
        bucket, stage = self._bucket, self._bucket.program.kernels[kernel]
        (rows,) = np.nonzero(bucket.active & (bucket.members[0].param.numel() > 0))
        switches = [node for node in stage.reads if node.dtype is DType.BOOL]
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
        index: Any = slice(None) if len(rows) == len(bucket.members) else rows
        args = [
            case[node]
            if node in case
            else None
            if node in skipped
            else self._read(node, place, rows, index)
            for node, place in stage.reads.items()
        ]
        results = self._functions[kernel](self._device, bucket.program.callees, *args)
        for place, result in zip(stage.writes, results, strict=True):
            if place in skipped:
                continue
            if place.kind is Kind.BUFFER:
                torch._foreach_copy_([bucket.entries[row][place.key] for row in rows], list(result))
            elif place.kind is Kind.SLOT:
                bucket.slot(place)[index] = result.flatten().to(bucket.device).double()
            else:
                target = bucket.scratch.stacked(place)
                padding = (1,) * (target.ndim - result.ndim)
                result = result.reshape(len(rows), *padding, *result.shape[1:])
                target[index] = result if index is not rows else result.to(target.dtype)

    def _read(self, node: Node, place: Place, rows: list[int], index: Any) -> Tensor:
        bucket = self._bucket
        if place.kind is Kind.BUFFER:
            return torch.stack([bucket.entries[row][place.key] for row in rows])
        if place.kind is Kind.SCRATCH:
            return bucket.scratch.stacked(place)[index]
        values = bucket.slot(place)[index].to(self._device, getattr(torch, node.dtype))
        return values.view(-1, *node.domain.extent)

    def _check_calls(self) -> None:
        """Try each function on shapes alone, so that a wrong `shape=` is met before any write."""
        program, member = self._bucket.program, self._bucket.members[0]
        stages = (stage for stage in program.kernels if stage.scope is Scope.MATRIX)
        for node in (node for stage in stages for node in stage.body):
            if node.op is Op.MATRIX and node.attribute[0] == "call":
                callee = program.callees[dict(node.attribute[1])["callee"]]
                dtype = getattr(torch, node.dtype)
                shapes = (arg.domain.extent for arg in node.args)
                args = [torch.empty(1, *shape, dtype=dtype, device="meta") for shape in shapes]
                with member.blamed(node.owner):
                    try:
                        matrix_library.call(*args, callee=callee)
                    except (RuntimeError, TypeError, IndexError) as error:
                        if "meta" not in str(error).lower():  # Else it needs values to run.
                            raise RuleError(f"`{callee.name}` fails: {error}") from error
