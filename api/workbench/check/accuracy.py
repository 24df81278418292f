"""Compare a step with its exact value, and find the equation that first loses its digits."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import lru_cache, partial
from typing import Any, NamedTuple

import torch
from sympy import Basic, Dummy, S, Symbol
from torch import Tensor

from symstep.codegen.ir import DType, Node, Op
from symstep.rules.language import Trace, nodes
from symstep.rules.language.trace import Assignment, StateVariable
from symstep.runtime.backends.torch import pure
from symstep.runtime.backends.torch.pure import Job

from . import exact

TOLERANCE = 1e-3
"""Of a tensor's largest value: fewer than three of float32's seven digits are right."""
_KEPT = "kept for the check"
_ROUNDINGS = 8
"""The spacings by which a weight may be off, however small its change is."""


class Inaccuracy(NamedTuple):
    """An equation that has lost its digits, and its relative error."""

    equation: str
    """The name of its symbol."""
    error: float
    size: float
    """The largest of its exact values."""


class ExactStep:
    """The exact values of the step that the jobs are about to take."""

    def __init__(self, jobs: Sequence[Job]) -> None:
        self._jobs, self._trace = jobs, jobs[0].trace
        self._exact = exact.evaluate(jobs, partial(_as_computed, jobs))
        # Products in 16 bits were asked for. An iteration of them may add up dozens of roundings.
        precisions = {product.args[2].name for product in self._trace.atoms(nodes.Matmul)} - {""}
        spacings = (torch.finfo(getattr(torch, name)).eps for name in precisions)
        self._tolerance = max([TOLERANCE, *(32 * spacing for spacing in spacings)])

    def inaccuracy_in(
        self, results: Sequence[tuple[Tensor, Mapping[str, Any]]]
    ) -> Inaccuracy | None:
        """The first equation that is to blame for a wrong weight or state, if there is one."""
        trace, wrong = self._trace, {}
        for n, (weight, state) in enumerate(results):
            stored = {v.final: state[v.name] for v in trace.state} | {trace.new_weight: weight}
            for symbol, value in stored.items():
                if off := self._compare(symbol, n, value):
                    wrong[symbol] = off
        if not wrong:
            return None
        feeding = set(wrong)
        for a in reversed(trace.assignments):
            feeding |= a.value.free_symbols if a.symbol in feeding else set()
        named = _named_values(self._jobs)
        for symbol in (a.symbol for a in trace.assignments if a.symbol in feeding):
            for n, values in enumerate(named):
                if symbol.name in values and (off := self._compare(symbol, n, values[symbol.name])):
                    return off
            if symbol in wrong:
                break
        return wrong.get(symbol) or next(iter(wrong.values()))

    def _compare(self, symbol: Symbol, n: int, value: Tensor) -> Inaccuracy | None:
        true, value = self._exact[symbol][n], value.detach().cpu().double()
        if value.numel() == true.numel():
            value = value.reshape(true.shape)
        # Infinity and NaN have a search of their own, which knows the arms that were not taken.
        is_known = true.isfinite()
        error = torch.where(is_known, value - true, 0).nan_to_num(torch.inf).abs().max().item()
        size = scale = torch.where(is_known, true, 0).abs().max().item()
        if symbol is self._trace.new_weight:
            old = self._jobs[n].weight.cpu()
            scale = torch.where(is_known, true - old.double(), 0).abs().max().item()
            error -= _ROUNDINGS * torch.finfo(old.dtype).eps * max(size, old.abs().max().item())
        if error <= self._tolerance * scale:
            return None
        return Inaccuracy(symbol.name, error / scale if scale else torch.inf, size)


def _named_values(jobs: Sequence[Job]) -> list[dict[str, Tensor]]:
    """Each equation's value, by the operations that the kernels use."""
    seen: list[dict[int, Any]] = [{} for _ in jobs]
    results = pure.run(jobs, watches=[values.__setitem__ for values in seen])
    named = []
    for result, values in zip(results, seen, strict=True):
        names = reversed(list(result.program.names.items() if result.program else ()))
        found = ((name, values.get(x.serial)) for x, name in names if _is_value(x))
        named.append({name: value for name, value in found if isinstance(value, Tensor)})
    return named


def _is_value(node: Node) -> bool:
    return node.op is not Op.LOAD and (node.dtype.is_float or node.dtype is DType.BOOL)


def _as_computed(jobs: Sequence[Job], value: Basic) -> list[Tensor]:
    """A value as the step computes it, which the exact step takes as an input."""
    keeping = [job._replace(trace=_keeping(job.trace, value)) for job in jobs]
    return [result.state[_KEPT] for result in pure.run(keeping)]


@lru_cache(maxsize=64)
def _keeping(trace: Trace, value: Basic) -> Trace:
    """The trace with one more state, which holds the value."""
    previous, final, is_first = (Dummy(_KEPT) for _ in range(3))
    state = *trace.state, StateVariable(_KEPT, previous, final, S.Zero, is_first)
    assignments = *trace.assignments, Assignment(_KEPT, final, value, trace.location)
    return replace(trace, state=state, assignments=assignments)
