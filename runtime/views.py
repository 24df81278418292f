"""Views: other weights that stand in for the training weights, which are saved meanwhile."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from enum import Enum, auto
from typing import Any, NamedTuple

import torch
from torch import Tensor

from symstep.codegen.tasks import View
from symstep.rules.language.trace import TRAINING_WEIGHT_KEY

from .engine import Engine
from .groups import Group, Owner
from .internals import fsdp2_modules
from .params.adapters import bits_of, is_dtensor, local_of

EVALUATION = "eval"
VIEW_KEY = "saved_in_view"
"""Every group has it, since a distributed checkpoint reads only the keys that it finds there."""

Weights = dict[Tensor, Tensor]
_ROW = 1021
"""Odd, so that the same change to every element of a row cannot wrap around to none."""


class _Phase(Enum):
    SHOWN = auto()
    """The parameters hold the view."""
    WRITING = auto()
    """The parameters hold nothing worth keeping, and may be half written."""
    LOADED = auto()
    """A checkpoint's training weights are in place, but its model may yet be loaded over them."""


class _Saved(NamedTuple):
    """The training weights, while a view replaces them. An interrupt finds this record whole."""

    phase: _Phase
    view: str
    weights: Weights
    checksums: Weights | None = None
    """Of the view as this optimizer last wrote it."""
    is_loaded: bool = False
    """If set, `weights` are a checkpoint's, and the model may hold that checkpoint's view."""


class Views:
    """Enters and leaves the views of one optimizer."""

    def __init__(self, engine: Engine, saved: _Saved | None = None) -> None:
        self._engine, self._saved = engine, saved

    @property
    def current(self) -> str | None:
        return self._saved.view if self._saved and self._saved.phase is _Phase.SHOWN else None

    def names(self, owner: Owner) -> list[str]:
        plan = self._engine.fitting(owner)
        traces = plan.traces if plan else [x.trace for x in self._engine.bound_params(owner)]
        return list(dict.fromkeys(name for trace in traces for name in trace.views))

    def show(self, owner: Owner, name: str | None, keep_edits: bool | None = None) -> None:
        """Go to a view, or with None to the training weights."""
        try:
            self.settle()
            if name and name == self.current:
                return
            if name and name not in (names := self.names(owner)):
                known = ", ".join(map(repr, names)) or "none"
                raise ValueError(
                    f"There is no view {name!r}. This optimizer's rules have: {known}."
                )
            self._engine.timeline.join()
            self._leave(owner, keep_edits)
            if name:
                self._enter(owner, name)
        except BaseException:
            self.settle()
            raise

    def settle(self) -> None:
        """Finish putting the training weights back, if that is under way."""
        if self._saved and self._saved.phase is _Phase.WRITING:
            _write(self._saved.weights)
            self._saved = None

    def require_training_weights(self, action: str) -> None:
        if not self._saved:
            return
        if self.current:
            way = "Call train()" if self.current == EVALUATION else "Leave it"
            raise RuntimeError(f"Cannot {action} inside the view {self.current!r}. {way} first.")
        if self._saved.phase is _Phase.LOADED and _unlike(self._saved.weights):
            raise RuntimeError(
                "The checkpoint was taken inside a view, so the model's weights that came with "
                "it are not the training weights. Call train() after loading both."
            )
        self.settle()
        self._saved = None

    def save_in(self, entries: Mapping[Any, Any], groups: Sequence[Group]) -> None:
        self.settle()
        for group in groups:
            group[VIEW_KEY] = self.current or ""
        for param, weight in self._saved.weights.items() if self._saved else ():
            if param in entries:
                entries[param][TRAINING_WEIGHT_KEY] = weight

    def after_loading(
        self, groups: Sequence[Group], state: Mapping[Any, Any], names: Iterable[str]
    ) -> "Views":
        """What a checkpoint has saved, taken out of its groups and state. Nothing is written.

        `names` are the views of the parameters that it has state for.
        """
        self.settle()
        key, saved_in = TRAINING_WEIGHT_KEY, groups[0][VIEW_KEY] if groups else ""
        entries = ((p, e) for p, e in state.items() if isinstance(p, Tensor) and type(e) is dict)
        found = {p: entry.pop(key) for p, entry in entries if key in entry}
        for param, weight in found.items():
            if not isinstance(weight, Tensor) or weight.shape != param.shape:
                raise ValueError(f"The checkpoint's `{key}` lacks its parameter's shape.")
        if saved_in in names and not found:
            raise ValueError(
                f"The checkpoint was taken inside the view {saved_in!r}, and its training weights "
                "were not read. Enter that view before asking for the state to load into."
            )
        for group in groups:
            group[VIEW_KEY] = ""
        if found or saved_in:
            phase = _Phase.SHOWN if saved_in == EVALUATION else _Phase.WRITING
            weights = {param: weight.to(param.dtype) for param, weight in found.items()}
            checksums = self._saved.checksums if self._saved else None
            return Views(self._engine, _Saved(phase, saved_in, weights, checksums, True))
        if self.current not in (None, EVALUATION):
            self.require_training_weights("load a checkpoint of training weights")
        if not (self._saved and self._saved.checksums) or self._saved.is_loaded:
            return Views(self._engine)
        # Weights that were loaded over the earlier view belong to this checkpoint.
        edited = _edited(self._saved.checksums)
        rest = {p: weight for p, weight in self._saved.weights.items() if p not in edited}
        return Views(self._engine, _Saved(_Phase.WRITING, "", rest))

    def finish_loading(self) -> None:
        if (saved := self._saved) and saved.phase is _Phase.WRITING and saved.view:
            _write(saved.weights)
            self._saved = saved._replace(phase=_Phase.LOADED)
        self.settle()

    def _enter(self, owner: Owner, name: str) -> None:
        params, write = self._engine.plan_view(owner, View(name))
        self._saved = saved = _Saved(_Phase.WRITING, name, _copies(params))
        write()
        _forget_gathered(params)
        checksums = {param: _checksum(param) for param in params}
        self._saved = saved._replace(phase=_Phase.SHOWN, checksums=checksums)

    def _leave(self, owner: Owner, keep_edits: bool | None) -> None:
        if not (saved := self._saved):
            return
        weights = saved.weights
        if keep_edits is not False and (edited := self._edits(owner, saved)):
            kept = self._invert_view(owner, edited) if saved.view == EVALUATION else None
            if kept is None and not keep_edits:
                raise RuntimeError(
                    f"The weights were changed inside the view {saved.view!r}, and the optimizer "
                    "still holds the training weights. Call leave_view(keep_edits=True) to train "
                    "on from the changed ones, or leave_view(keep_edits=False) to drop them."
                )
            weights = {p: weight for p, weight in weights.items() if p not in edited} | (kept or {})
        self._saved = _Saved(_Phase.WRITING, "", weights)
        self.settle()

    def _edits(self, owner: Owner, saved: _Saved) -> set[Tensor]:
        view, checksums = View(saved.view), saved.checksums or {}
        if not saved.is_loaded:
            # One that took another's place and state in here, as in pruning, holds the view too.
            swapped = {p for p in owner.state if isinstance(p, Tensor)} - saved.weights.keys()
            swapped &= set(self._engine.plan_view(owner, view)[0] if swapped else ())
            return _edited(checksums) | {param for param in swapped if owner.state[param]}
        if changed := _unlike(saved.weights) - (checksums.keys() - _edited(checksums)):
            changed &= _unlike(_tried(self._engine.plan_view(owner, view)[1], saved.weights))
        return changed

    def _invert_view(self, owner: Owner, edited: set[Tensor]) -> Weights | None:
        """The training weights that would give the edited view, or None if it has no inverse."""
        params, write = self._engine.plan_view(owner, View(EVALUATION, is_inverse=True))
        if not edited <= set(params):
            return None
        found = _tried(write, _copies(params))
        lost = _anywhere({p: (found[p].isfinite() < p.isfinite()) for p in params if p in edited})
        return None if lost else {param: found[param] for param in edited}


def _copies(params: Iterable[Tensor]) -> Weights:
    return {param: param.detach().clone() for param in params}


@torch.no_grad()
def _write(weights: Weights) -> None:
    for param, weight in weights.items():
        if param.shape == weight.shape:
            param.copy_(weight)
        else:
            param.data = weight
    _forget_gathered(weights)


def _tried(write: Callable[[], None], start: Weights) -> Weights:
    """What `write` makes of some weights. The parameters end as they began."""
    held = _copies(start)
    try:
        _write(start)
        write()
        results = _copies(start)
        _write(held)
    except BaseException:
        _write(held)
        raise
    return results


def _checksum(param: Tensor) -> Tensor:
    """Sums of the bits along rows and columns. A version count would miss edits through `.data`."""
    bits = bits_of(local_of(param)).reshape(-1)
    whole = len(bits) - len(bits) % _ROW
    rows = bits[:whole].view(-1, _ROW)
    sums = (rows.sum(axis, dtype=bits.dtype) for axis in (0, 1) if whole)
    return torch.cat([*sums, bits[whole:]])


def _edited(checksums: Weights) -> set[Tensor]:
    return _anywhere({p: _differ(_checksum(p), known) for p, known in checksums.items()})


def _unlike(weights: Weights) -> set[Tensor]:
    pairs = ((p, bits_of(local_of(p)), bits_of(local_of(x))) for p, x in weights.items())
    return _anywhere({param: _differ(a, b) for param, a, b in pairs})


def _differ(a: Tensor, b: Tensor) -> bool:
    return a.dtype is not b.dtype or not torch.equal(a, b.to(a.device))


def _anywhere(verdicts: Mapping[Tensor, Any]) -> set[Tensor]:
    """The parameters for which something holds on any of their shards."""
    found = {
        p: bool(local_of(x).any()) if isinstance(x, Tensor) else x for p, x in verdicts.items()
    }
    if any(map(is_dtensor, found)):
        from .params.dtensor import on_any_rank

        found = on_any_rank(found)
    return {param for param, holds in found.items() if holds}


def _forget_gathered(params: Iterable[Tensor]) -> None:
    """After a forward pass with no backward, FSDP2 keeps the weights that it gathered."""
    if any(map(is_dtensor, params)):
        for module in fsdp2_modules():  # A parameter does not know its own. This harms no other.
            module.reshard()
