"""Statistics of a rule's named equations, reduced inside its own kernels."""

import re
from collections.abc import Iterable, Sequence
from typing import Any

import torch

from symstep.codegen.tasks import Probe
from symstep.rules.language import Trace, amax, amin, mean, norm, rms, total
from symstep.rules.language.errors import suggestion
from symstep.runtime.groups import Group
from symstep.runtime.launch.batch import KernelBatch

STATISTICS = {function.__name__: function for function in (mean, rms, norm, total, amax, amin)}


class Probes:
    """An optimizer's probes, by label: "rms(update)", or a name alone for its mean."""

    def __init__(self, labels: Iterable[Any] = ()) -> None:
        self._wanted = {label: _parse(label) for label in labels}
        self._moved: dict[KernelBatch, Any] = {}
        self._is_finished = False

    def __reduce__(self) -> tuple[Any, ...]:
        return Probes, (list(self._wanted),)

    def note(self, batches: Sequence[KernelBatch]) -> None:
        """Add the tensors of a launch. In backward, and with offload, a step has several."""
        if self._wanted:
            moved = {} if self._is_finished else self._moved
            self._moved = moved | {b: moved.get(b, False) | b.active for b in batches}
            self._is_finished = False

    def finish_step(self) -> None:
        self._is_finished = True

    def check(self, traces: Iterable[Trace]) -> None:
        known = {name for trace in traces for name in _symbols(trace)}
        for _, name in self._wanted.values():
            if known and name not in known:  # A lazy module has no equations yet.
                hint = suggestion(name, known) or f" There are: {', '.join(sorted(known))}."
                raise ValueError(f"No equation is called `{name}`.{hint}")

    def of(self, trace: Trace) -> tuple[Probe, ...]:
        symbols = _symbols(trace) if self._wanted else {}
        return tuple(
            Probe(label, STATISTICS[statistic](symbols[name]))
            for label, (statistic, name) in self._wanted.items()
            if name in symbols
        )

    def read(self, groups: Sequence[Group]) -> dict[str, float]:
        """Waits for the device, once for each batch."""
        given = (g.get("param_names") or [None] * len(g["params"]) for g in groups)
        params = (param for group in groups for param in group["params"])
        names = dict(zip(params, (name for some in given for name in some), strict=True))
        found = []
        for batch, moved in self._moved.items():
            if probes := self.of(batch.bound_params[0].trace):
                rows = torch.stack([batch.column(probe.ref) for probe in probes], 1).tolist()
                found += [
                    (bound.position, f"{probe.label}/{names[bound.param] or bound.position}", x)
                    for bound, row, is_active in zip(batch.bound_params, rows, moved, strict=True)
                    for probe, x in zip(probes, row, strict=True)
                    if is_active
                ]
        return {key: value for _, key, value in sorted(found)}


def _parse(label: Any) -> tuple[str, str]:
    match = isinstance(label, str) and re.fullmatch(
        r"\s*(?:(\w+)\s*\(\s*(\w+)\s*\)|(\w+))\s*", label
    )
    if not match or (match[1] or "mean") not in STATISTICS:
        raise ValueError(
            f"A probe is an equation's name, alone or inside one of {', '.join(STATISTICS)}, as in "
            f"'rms(update)'. Got {label!r}."
        )
    return match[1] or "mean", match[2] or match[3]


def _symbols(trace: Trace) -> dict[str, Any]:
    """A name that is assigned twice means its last value."""
    return {"w": trace.weight, "g": trace.gradient} | {a.name: a.symbol for a in trace.assignments}
