"""Choose the seeds that a user leaves open.

Each optimizer needs noise of its own, or rounding is biased when optimizers are rebuilt often.
Replicas need the same noise. No rank may wait for another, and torch's generator is left alone.
"""

import zlib
from collections.abc import Sequence
from itertools import count

import torch

from symstep.runtime.callers import has_other_ranks
from symstep.runtime.groups import ChosenSeed, Group

from .bind import BoundParam

_optimizers = count()
"""Those that have chosen a seed in this process."""
_SEEDS_USED = "_symstep_seeds_used"
"""An attribute of parameters. A weak reference to one would stop torch from swapping it."""


def choose(groups: Sequence[Group], bound_params: Sequence[BoundParam], is_restart: bool) -> None:
    """Give each group without a seed one, as soon as any of them needs it.

    With `is_restart` the step counts begin again, so a seed that was chosen would repeat its noise.
    """
    seeds = ((n, group["seed"]) for n, group in enumerate(groups))
    wanting = {n for n, seed in seeds if seed is None or (is_restart and type(seed) is ChosenSeed)}
    if not any(bound.group in wanting and bound.draws_noise for bound in bound_params):
        return
    if has_other_ranks():
        # Other ranks may build other optimizers, but not over the parameters that they replicate.
        params = [param for number in wanting for param in groups[number]["params"]]
        seed = max(getattr(param, _SEEDS_USED, 0) for param in params)
        for param in params:
            setattr(param, _SEEDS_USED, seed + 1)
    else:
        seed = next(_optimizers)
        if any(bound.trace.uses_noise for bound in bound_params):
            seed = zlib.crc32(f"{torch.initial_seed()} {seed}".encode())
    for number in wanting:
        groups[number]["seed"] = ChosenSeed(seed)
