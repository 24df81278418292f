"""Arrays that last for one step: what a stage leaves for a stage over another domain."""

from collections.abc import Sequence
from math import prod

import torch
from torch import Tensor

from symstep.codegen.dialects import Dialect
from symstep.codegen.ir import Kind, Place
from symstep.codegen.program import Exchange, Program

from . import layout
from .members import Member

_ALIGNMENT = 64


class Scratch:
    """The layout of one bucket's scratch. `share_memory` gives it memory."""

    def __init__(self, program: Program, members: Sequence[Member], dialect: Dialect) -> None:
        self._members = members
        self.parts: dict[Place, list[int]] = {}
        self.offsets: dict[Place, list[int]] = {}
        self.nbytes = 0
        self.memory: Tensor = torch.empty(0)
        for place in program.places(Kind.SCRATCH):
            self.parts[place] = [_parts(program, place, member, dialect) for member in members]
            self.offsets[place] = []
            for member, parts in zip(members, self.parts[place], strict=True):
                self.offsets[place].append(self.nbytes)
                self.nbytes += _padded(
                    parts * prod(self._shape(place, member)) * place.key.dtype.size
                )
        waits = [n for n, stage in enumerate(program.stages) if isinstance(stage, Exchange)]
        before = program.stages[: max(waits, default=0)]
        self.outlasts_a_wait = any(program.writers[place] in before for place in self.offsets)

    def of(self, place: Place, row: int) -> Tensor:
        """One tensor's parts, along a first axis."""
        shape = self._shape(place, self._members[row])
        return self._view(place, row, self.parts[place][row], prod(shape))

    def stacked(self, place: Place) -> Tensor:
        """The arrays of all tensors along a first axis, if they have one shape."""
        size = place.key.dtype.size
        step = _padded(prod(self._shape(place, self._members[0])) * size) // size
        return self._view(place, 0, len(self._members), step)

    def _view(self, place: Place, row: int, count: int, step: int) -> Tensor:
        member = self._members[row]
        shape = self._shape(place, member)
        strides = layout.strides_for(shape, member.storage.order)
        typed = self.memory[self.offsets[place][row] :].view(getattr(torch, place.key.dtype))
        return typed.as_strided((count, *shape), (step, *strides))

    @staticmethod
    def _shape(place: Place, member: Member) -> tuple[int, ...]:
        return place.key.domain.shape_for(member.local.shape)


def share_memory(scratches: Sequence[tuple[Scratch, torch.device]]) -> None:
    """Buckets run one after another and use the same memory, unless one waits in the middle."""
    pools: dict[tuple[torch.device, object], list[Scratch]] = {}
    for scratch, device in scratches:
        if scratch.offsets:
            pools.setdefault((device, scratch.outlasts_a_wait and scratch), []).append(scratch)
    for (device, _), users in pools.items():
        with torch.inference_mode(False):
            size = max(user.nbytes for user in users)
            memory = torch.zeros(size, dtype=torch.uint8, device=device)
        for user in users:
            user.memory = memory


def _padded(nbytes: int) -> int:
    return nbytes + -nbytes % _ALIGNMENT


def _parts(program: Program, place: Place, member: Member, dialect: Dialect) -> int:
    grid = program.writers[place].grid
    if not (grid and place.key.fold):
        return 1
    span = grid.span(place.key.domain)
    dims = enumerate(zip(grid.sizes(member.local.shape), dialect.tile(grid), strict=True))
    return max(1, prod(-(-size // extent) for dim, (size, extent) in dims if dim not in span))
