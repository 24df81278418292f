"""Contests in which every step is replayed from a CUDA graph."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch

from .peers import Candidate, Contest


class Replay:
    """Replays a candidate's step, which reads the gradients that it was captured with.

    The first call takes two steps: the ordinary one that a capture needs, and a replay.
    """

    def __init__(self, candidate: Candidate, optimizer: Any) -> None:
        self.step, self._groups = candidate.wrap(optimizer), optimizer.param_groups
        self._graph: torch.cuda.CUDAGraph | None = None

    def __call__(self) -> None:
        if self._graph is None:
            self.step()
            self._gradients = [p.grad for group in self._groups for p in group["params"]]
            self._graph = torch.cuda.CUDAGraph()
            with torch.cuda.graph(self._graph):
                self.step()
        self._graph.replay()


def in_graphs(contest: Contest) -> Contest:
    """The same contest, among the candidates that can be captured."""

    def captured(candidates: Sequence[Candidate]) -> list[Candidate]:
        return [
            replace(one, settings=one.settings | one.for_capture, wrap=partial(Replay, one))
            for one in candidates
            if one.for_capture is not None
        ]

    (ours,) = captured([contest.ours])
    return replace(
        contest, ours=ours, peers=captured(contest.peers), references=captured(contest.references)
    )
