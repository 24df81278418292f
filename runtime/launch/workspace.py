"""Scratch memory: the arrays that one stage leaves for a later one within a step."""

from collections.abc import Sequence
from math import prod

import torch
from torch import Tensor

from symstep.codegen.ir import Ref, Space
from symstep.codegen.launch_config import LaunchConfig
from symstep.codegen.program import Exchange, Program
from symstep.runtime.params import layout
from symstep.runtime.params.bind import BoundParam

_ALIGNMENT = 64


class Workspace:
    """The layout of one batch's scratch. `share_memory` gives it memory."""

    def __init__(
        self, program: Program, bound_params: Sequence[BoundParam], config: LaunchConfig
    ) -> None:
        self._bound_params = bound_params
        self.parts: dict[Ref, list[int]] = {}
        self.offsets: dict[Ref, list[int]] = {}
        self.nbytes = 0
        self.memory: Tensor = torch.empty(0)
        for ref in program.refs(Space.SCRATCH):
            self.parts[ref] = [_parts(program, ref, bound, config) for bound in bound_params]
            self.offsets[ref] = []
            for bound, parts in zip(bound_params, self.parts[ref], strict=True):
                self.offsets[ref].append(self.nbytes)
                self.nbytes += _padded(parts * prod(self._shape(ref, bound)) * ref.dtype.size)
        waits = [n for n, stage in enumerate(program.stages) if isinstance(stage, Exchange)]
        before = program.stages[: max(waits, default=0)]
        self.outlasts_a_wait = any(program.writers[ref] in before for ref in self.offsets)

    def of(self, ref: Ref, row: int) -> Tensor:
        """One tensor's parts, along a first axis."""
        shape = self._shape(ref, self._bound_params[row])
        return self._view(ref, row, self.parts[ref][row], prod(shape))

    def stacked(self, ref: Ref) -> Tensor:
        """The arrays of all tensors along a first axis, if they have one shape."""
        size = ref.dtype.size
        step = _padded(prod(self._shape(ref, self._bound_params[0])) * size) // size
        return self._view(ref, 0, len(self._bound_params), step)

    def _view(self, ref: Ref, row: int, count: int, step: int) -> Tensor:
        bound = self._bound_params[row]
        shape = self._shape(ref, bound)
        strides = layout.strides_for(shape, bound.signature.order)
        typed = self.memory[self.offsets[ref][row] :].view(getattr(torch, ref.dtype))
        return typed.as_strided((count, *shape), (step, *strides))

    @staticmethod
    def _shape(ref: Ref, bound: BoundParam) -> tuple[int, ...]:
        return ref.domain.shape_for(bound.local.shape)


def share_memory(workspaces: Sequence[tuple[Workspace, torch.device]]) -> None:
    """Batches run one after another and use the same memory, unless one waits in the middle."""
    pools: dict[tuple[torch.device, object], list[Workspace]] = {}
    for workspace, device in workspaces:
        if workspace.offsets:
            owner = workspace if workspace.outlasts_a_wait else None
            pools.setdefault((device, owner), []).append(workspace)
    for (device, _), users in pools.items():
        with torch.inference_mode(False):
            size = max(user.nbytes for user in users)
            memory = torch.zeros(size, dtype=torch.uint8, device=device)
        for user in users:
            user.memory = memory


def _padded(nbytes: int) -> int:
    return nbytes + -nbytes % _ALIGNMENT


def _parts(program: Program, ref: Ref, bound: BoundParam, config: LaunchConfig) -> int:
    """A reduction leaves an array for each tile along the dimensions that it folds."""
    tiling = program.writers[ref].tiling
    if not (tiling and ref.fold):
        return 1
    sizes, tile = tiling.sizes(bound.local.shape), config.tile(tiling)
    return max(1, prod(-(-sizes[dim] // tile[dim]) for dim in tiling.folded(ref.domain)))
