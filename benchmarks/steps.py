"""One cell of the matrix: a rule on a workload, beside its peers and the memory roof."""

import gc
from dataclasses import replace
from typing import Any

import torch

from .graphs import Replay, in_graphs
from .peers import CONTESTS, Candidate, Contest, Step, absent_libraries
from .timing import interleaved
from .workloads import WORKLOADS, Workload

ROOF_BYTES = 2**30
LARGE = 10**8
"""The elements from which a workload is well past the caches, and is set against the roof."""


def cell(
    rule: str, workload: str, mode: str, device: str, budget: float, with_compiled: bool
) -> dict[str, Any]:
    """In one mode, `eager` or `graph`, for all candidates: a graph saves each its host time."""
    gc.collect()  # The previous cell's optimizers.
    contest, absent = CONTESTS[rule], absent_libraries()
    peers = [
        peer
        for peer in contest.peers
        if peer.library not in absent and (with_compiled or not peer.is_compiled)
    ]
    contest = replace(contest, peers=peers)
    contest = in_graphs(contest) if mode == "graph" else contest
    names = {"rule": rule, "workload": workload, "mode": mode}
    return names | _measure(contest, WORKLOADS[workload], device, budget)


def _measure(contest: Contest, workload: Workload, device: str, budget: float) -> dict[str, Any]:
    torch.manual_seed(0)
    dtype, workload = contest.dtype, workload.matrices() if contest.needs_matrices else workload
    start, gradients = (workload.tensors(device, dtype, scale) for scale in (0.02, 1e-3))
    if contest.is_sparse:
        gradients = list(map(_some_rows, gradients))
    params = [tensor.clone().requires_grad_() for tensor in start]

    def fresh_gradients() -> None:
        for param in params:
            param.grad = None
        for param, gradient in zip(params, gradients, strict=True):
            param.grad = gradient.clone()

    def first_step(candidate: Candidate) -> tuple[Step, torch.Tensor]:
        """All candidates share the parameters, and each starts from the same values."""
        with torch.no_grad():
            torch._foreach_copy_(params, start)
        step = candidate.build(workload.groups(params), contest.settings)
        fresh_gradients()
        step()
        moves = [(p.detach() - s).flatten()[:4096] for p, s in zip(params, start, strict=True)]
        return step, torch.cat(moves).double()

    ours, our_move = first_step(contest.ours)
    steps, failed, checked = {"symstep": ours}, {}, []
    for peer in contest.peers:
        try:
            steps[peer.label], move = first_step(peer)
        except Exception as error:  # A peer that cannot run here is reported, and left out.
            failed[peer.label] = f"{type(error).__name__}: {str(error)[:100]}"
            continue
        if peer.is_exact and dtype.itemsize >= 4:
            # A move can be a few ulps of a weight, and two orders of rounding differ by one.
            ulp = torch.finfo(dtype).eps * 0.02 * len(move) ** 0.5
            if (move - our_move).norm() > 1e-3 * move.norm() + ulp:
                raise AssertionError(f"symstep and {peer.label} take different steps")
            checked.append(peer.label)

    actions = steps | {other.label: first_step(other)[0] for other in contest.references}
    if workload.numel >= LARGE and not contest.needs_matrices:
        source, target = (torch.ones(ROOF_BYTES // 4, device=device) for _ in range(2))
        actions["roof"] = lambda: target.copy_(source) if device == "cuda" else source.mul_(1.0001)
    timings = interleaved(actions, device, budget, fresh_gradients)
    result: dict[str, Any] = {"checked_against": checked, "failed": failed}
    if roof := timings.pop("roof", None):
        least = _bytes_moved(ours) / (2 * ROOF_BYTES) * roof.median
        result["share_of_roof"] = least / timings["symstep"].median
    result["milliseconds"] = {label: timing._asdict() for label, timing in timings.items()}
    if rivals := {label: timings[label].median for label in steps if label != "symstep"}:
        result["fastest_peer"] = min(rivals, key=rivals.__getitem__)
        result["speedup"] = min(rivals.values()) / timings["symstep"].median
    return result


def _some_rows(dense: torch.Tensor) -> torch.Tensor:
    """A sparse gradient as an embedding gives it: a sixteenth of the rows, with repeats."""
    rows = torch.randint(len(dense), (len(dense) // 16 + 1,), device=dense.device)
    return torch.sparse_coo_tensor(rows[None], dense[rows], dense.shape, check_invariants=False)


def _bytes_moved(step: Any) -> float:
    step = step.step if isinstance(step, Replay) else step
    return sum(
        batch.program.bytes_per_element * bound.param.numel()
        for batch in step.__self__.describe_step().plan.batches
        for bound in batch.bound_params
    )
