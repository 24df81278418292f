"""Paddle's ModelAverage."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NoReturn

import torch

from symstep import rules
from symstep.runtime.callers import is_checkpointing
from symstep.runtime.optimizer import Optimizer

_VIEW = "average"


class ModelAverage(Optimizer):
    """An average of the weights over a window of steps, recorded as any torch optimizer steps.

    Evaluate inside `with average.apply():`. Save its `state_dict()` beside the optimizer's. As in
    Paddle, `regularization` and `name` are accepted and unused.
    """

    _needs_gradients = False

    def __init__(
        self,
        optimizer: torch.optim.Optimizer,
        average_window_rate: float,
        min_average_window: int = 10000,
        max_average_window: int = 10000,
        regularization: Any = None,
        name: str | None = None,
        **settings: Any,
    ) -> None:
        if not isinstance(optimizer, torch.optim.Optimizer):
            raise TypeError(f"ModelAverage follows an optimizer, got {type(optimizer).__name__}")
        if min_average_window > max_average_window:
            raise ValueError("`min_average_window` must not be above `max_average_window`.")
        super().__init__(
            [{"params": list(group["params"])} for group in optimizer.param_groups],
            rules.model_average,
            average_window_rate=average_window_rate,
            min_average_window=min_average_window,
            max_average_window=max_average_window,
            **settings,
        )
        self._follow(optimizer)

    @contextmanager
    def apply(self, executor: Any = None, need_restore: bool = True) -> Iterator[None]:
        """Put the averages in place of the weights. Without `need_restore` they stay."""
        if not need_restore:
            self._show(_VIEW)
            yield
            return
        with self.view(_VIEW):
            yield

    def restore(self, executor: Any = None) -> None:
        """Put the training weights back, exactly. It does nothing if they are there already."""
        self._show(None)

    def step(self, *args: Any, **keywords: Any) -> NoReturn:
        """Refused: the average is updated whenever the followed optimizer steps."""
        raise RuntimeError("ModelAverage records by itself, whenever its optimizer steps.")

    def state_dict(self) -> dict[str, Any]:
        self._follow_groups()
        return super().state_dict()

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._follow_groups()
        super().load_state_dict(state_dict)

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"_followed": self._followed}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        if "_followed" in state:  # A copy of an optimizer has none of its hooks.
            self._follow(state["_followed"])

    def _follow(self, optimizer: torch.optim.Optimizer) -> None:
        self._followed = optimizer
        optimizer.register_step_pre_hook(lambda *_: self._views.require_training_weights("step"))
        optimizer.register_step_post_hook(lambda *_: self._record())

    def _record(self) -> None:
        if not is_checkpointing():  # It steps a torch optimizer just to make its state.
            self._follow_groups()
            self._step({}, None)

    def _follow_groups(self) -> None:
        followed = self._followed.param_groups
        for group in followed[len(self.param_groups) :]:
            self.add_param_group({"params": list(group["params"])})
        for own, group in zip(self.param_groups, followed, strict=False):
            own["params"] = group["params"]
