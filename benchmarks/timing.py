"""Time candidates in turn, so that each sees the same machine."""

import statistics
import time
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch


class Timing(NamedTuple):
    """Percentiles, in milliseconds."""

    p20: float
    median: float
    p80: float


def seconds(action: Callable[[], Any], device: str) -> float:
    wait = torch.cuda.synchronize if device == "cuda" else lambda: None
    wait()
    start = time.perf_counter()
    action()
    wait()
    return time.perf_counter() - start


def interleaved(
    actions: Mapping[str, Callable[[], Any]],
    device: str,
    budget: float,
    prepare: Callable[[], Any] = lambda: None,
) -> dict[str, Timing]:
    """After a round of warm-up, run at least five rounds, and more until the budget is spent."""
    samples: dict[str, list[float]] = {label: [] for label in actions}
    deadline, rounds = time.perf_counter() + budget, 0
    while rounds < 6 or (time.perf_counter() < deadline and rounds < 200):
        for label, action in actions.items():
            prepare()
            samples[label].append(1e3 * seconds(action, device))
        rounds += 1
    cuts = {k: statistics.quantiles(v[1:], n=10, method="inclusive") for k, v in samples.items()}
    return {label: Timing(deciles[1], deciles[4], deciles[7]) for label, deciles in cuts.items()}
