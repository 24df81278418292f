"""The training weights, set aside while a view stands in their place."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

KEY = "training_weight"
"""Where a checkpoint taken inside a view keeps each parameter's training weight."""
EVALUATION = "eval"
MODE_KEY = "in_eval_mode"
"""Set in the groups of a checkpoint that was taken between `eval()` and `train()`."""


@dataclass
class SetAside:
    view: str | None
    """None if the weights came from a checkpoint, and the model's may yet be loaded over them."""
    weights: dict[Tensor, Tensor]
    versions: list[int] = field(default_factory=list)

    def note_versions(self) -> None:
        self.versions = [param._version for param in self.weights]

    def put_back_unless_reloaded(self) -> None:
        if self.versions == [param._version for param in self.weights]:
            self.put_back()

    @torch.no_grad()
    def put_back(self) -> None:
        for param, weight in self.weights.items():
            param.copy_(weight)

    def is_in_place(self) -> bool:
        return all(torch.equal(p, w.to(p.device)) for p, w in self.weights.items())


def take_from(state: Mapping[Any, Any]) -> SetAside | None:
    """Take the training weights out of a checkpoint's state, if it has them."""
    found = {p: e.pop(KEY) for p, e in state.items() if isinstance(p, Tensor) and KEY in e}
    for param, weight in found.items():
        if not isinstance(weight, Tensor) or weight.shape != param.shape:
            raise ValueError(f"The checkpoint's `{KEY}` does not have its parameter's shape.")
    return SetAside(None, {p: w.to(p.dtype) for p, w in found.items()}) if found else None
