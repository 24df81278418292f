"""Choose the seeds that a user leaves open.

Each optimizer needs noise of its own, or rounding is biased when optimizers are rebuilt often.
Replicas need the same noise. No rank may wait for another, and torch's generator is left alone.
"""

import zlib
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator, Sequence
from itertools import count
from typing import Any

import torch
from torch import Tensor

from . import callers
from .groups import Group
from .homes import bits_of, is_dtensor
from .members import Member
from .plain.plain_library import seed_of

_counts: defaultdict[Hashable, Iterator[int]] = defaultdict(count)
"""Of the optimizers that have drawn noise, for each set of ranks that build them together."""


def noise_key(group: Group, member: Member) -> int:
    seed = group["seed"]
    if isinstance(seed, tuple | list):
        seed = seed[member.index] if member.index < len(seed) else 0
    return seed_of(seed, member.position)


def choose(
    groups: Sequence[Group],
    members: Sequence[Member],
    find: Callable[[Tensor], Any],
    is_partitioned: bool,
) -> dict[int, Any]:
    """A seed for each group without one, as soon as any of them needs it."""
    open_groups = {n: group for n, group in enumerate(groups) if group["seed"] is None}
    if not any(member.group in open_groups and member.draws_noise for member in members):
        return {}
    meshes = {m.param.device_mesh for m in members if is_dtensor(m.param)}  # type: ignore[attr-defined]
    if not callers.has_other_ranks():
        seed = next(_counts[None])
        if any(member.trace.uses_noise for member in members):
            seed = zlib.crc32(f"{torch.initial_seed()} {seed}".encode())
    elif meshes or is_partitioned or any(member.is_flattened for member in members):
        seed = next(_counts[frozenset(str(mesh.mesh.tolist()) for mesh in meshes)])
    else:
        # Nothing says which ranks hold this optimizer, or which of its parameters are replicated.
        # But the replicas of a parameter have the same values and the same gradient.
        stepped = {member.param for member in members}
        return {
            n: tuple(_digest(p, find(p)) if p in stepped else 0 for p in group["params"])
            for n, group in open_groups.items()
        }
    return dict.fromkeys(open_groups, seed)


def _digest(*tensors: Tensor | None) -> int:
    """Sums of integers, which do not depend on the order of adding."""
    dense = (x for x in tensors if x is not None and not x.is_sparse)
    sums = [bits.sum(dtype=bits.dtype).item() for bits in map(bits_of, dense)]
    return zlib.crc32(repr(sums).encode())
