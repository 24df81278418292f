"""The training weights, set aside while a view stands in their place."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from .groups import Group
from .homes import is_dtensor

EVALUATION = "eval"
WEIGHT_KEY = "training_weight"
"""Where a checkpoint taken inside a view keeps each parameter's training weight."""
VIEW_KEY = "saved_in_view"
"""Every group has it, since a distributed checkpoint reads only the keys that it finds there."""


class Aside:
    """With weights but no `view`, they came from a checkpoint, and the model's may yet follow."""

    def __init__(
        self, view: str | None = None, weights: dict[Tensor, Tensor] | None = None
    ) -> None:
        self.view, self.weights = view, weights or {}
        self._versions: list[int] = []

    def enter(self, view: str, params: Sequence[Tensor], write: Callable[[], None]) -> None:
        self.view, self.weights = view, {param: param.detach().clone() for param in params}
        write()
        _forget_gathered(params)
        self._versions = [param._version for param in params]

    def leave(self) -> None:
        self._put_back()
        self.view, self.weights = None, {}

    def require_training_weights(self, action: str) -> None:
        if self.view:
            way = "Call train()" if self.view == EVALUATION else "Leave it"
            raise RuntimeError(f"Cannot {action} inside the view {self.view!r}. {way} first.")
        if self.weights:
            if not all(torch.equal(p, w.to(p.device)) for p, w in self.weights.items()):
                raise RuntimeError(
                    "The checkpoint was taken inside a view, so the model's weights that came with "
                    "it are not the training weights. Call train() after loading both."
                )
            self.weights = {}

    def save_in(self, checkpoint: dict[str, Any], groups: Sequence[Group]) -> None:
        for saved, live in zip(checkpoint["param_groups"], groups, strict=True):
            saved[VIEW_KEY] = self.view or ""
            for key, param in zip(saved["params"], live["params"], strict=True):
                if param in self.weights:
                    checkpoint["state"][key][WEIGHT_KEY] = self.weights[param]

    def successor(self, groups: Sequence[Group], state: Mapping[Any, Any]) -> "Aside":
        """What a checkpoint has set aside, taken out of its groups and state."""
        entries = ((p, entry) for p, entry in state.items() if isinstance(p, Tensor))
        found = {p: entry.pop(WEIGHT_KEY) for p, entry in entries if WEIGHT_KEY in entry}
        for param, weight in found.items():
            if not isinstance(weight, Tensor) or weight.shape != param.shape:
                raise ValueError(f"The checkpoint's `{WEIGHT_KEY}` lacks its parameter's shape.")
        if not found and self.view not in (None, EVALUATION):
            self.require_training_weights("load a checkpoint of training weights")
        saved_in = groups[0].get(VIEW_KEY) if groups else None
        if saved_in and not found:
            raise ValueError(
                f"The checkpoint was taken inside the view {saved_in!r}, and its training weights "
                "were not read. Enter that view before asking for the state to load into."
            )
        for group in groups:
            group[VIEW_KEY] = ""
        view = EVALUATION if saved_in == EVALUATION else None
        return Aside(view, {param: weight.to(param.dtype) for param, weight in found.items()})

    def take_over_from(self, earlier: "Aside") -> None:
        """Weights that the user has loaded over the earlier view are left as they are."""
        if not self.weights and earlier._versions == [p._version for p in earlier.weights]:
            earlier.leave()
        if not self.view:
            self._put_back()

    @torch.no_grad()
    def _put_back(self) -> None:
        for param, weight in self.weights.items():
            param.copy_(weight)
        _forget_gathered(self.weights)


def _forget_gathered(params: Iterable[Tensor]) -> None:
    """After a forward pass with no backward, FSDP2 keeps the weights that it gathered."""
    if any(map(is_dtensor, params)):
        from .shards import reshard_modules

        reshard_modules()
