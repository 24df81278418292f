"""Caffe's learning-rate policies: the factor on `base_lr` at iteration `i`, counted from 0."""

import math
from bisect import bisect_right
from collections.abc import Callable
from itertools import accumulate
from typing import Any

Schedule = Any
"""Has a solver's `gamma`, `power`, `stepsize`, `stepvalue` and `max_iter`."""


def _multistep(c: Schedule, i: int) -> float:
    """Caffe takes at most one step an iteration, so an entry that is out of order acts late."""
    acts_at = accumulate(c.stepvalue, lambda before, value: max(before + 1, value), initial=-1)
    return c.gamma ** (bisect_right(list(acts_at), i) - 1)


def _sigmoid(c: Schedule, i: int) -> float:
    x = c.gamma * (i - c.stepsize)
    return math.exp(min(x, 0)) / (1 + math.exp(-abs(x)))


def _poly(c: Schedule, i: int) -> float:
    """Past `max_iter` it holds its last value, where Caffe's turns negative or NaN."""
    return math.pow(1 - i / c.max_iter if i < c.max_iter else 0.0, c.power)


POLICIES: dict[str, Callable[[Schedule, int], float]] = {
    "fixed": lambda c, i: 1.0,
    "step": lambda c, i: math.pow(c.gamma, i // c.stepsize),
    "exp": lambda c, i: math.pow(c.gamma, i),
    "inv": lambda c, i: math.pow(1 + c.gamma * i, -c.power),
    "multistep": _multistep,
    "poly": _poly,
    "sigmoid": _sigmoid,
}
