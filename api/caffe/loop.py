"""Caffe's training loop: when it tests, displays and takes snapshots."""

import os
import random
from collections import defaultdict, deque
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from rich.console import Console
from rich.progress import Progress

from .config import SolverConfig
from .snapshots import Snapshots


class Event(NamedTuple):
    """A test, a display or a snapshot that `Solver.solve` made after `iter` steps."""

    event: str
    """One of "test", "display" and "snapshot"."""
    iter: int
    values: dict[str, Any]
    """A test's `net` and mean outputs, a display's `loss` and `lr`, or a snapshot's `path`."""

    def __str__(self) -> str:
        shown = (f"{k} {v:.6g}" if type(v) is float else f"{k} {v}" for k, v in self.values.items())
        return f"Iteration {self.iter}, {self.event}: {', '.join(shown)}"


def steps_taken(solver: torch.optim.Optimizer) -> int:
    return int(solver.param_groups[0].get("iter", 0)) if solver.param_groups else 0


class Loop:
    """One call of `Solver.solve`."""

    def __init__(
        self,
        solver: torch.optim.Optimizer,
        config: SolverConfig,
        device: torch.device,
        model: torch.nn.Module,
        loss: Callable[[int], torch.Tensor],
        tests: Sequence[Callable[[int], Any]],
        *,
        resume: bool | str | os.PathLike[str] = False,
        saved: Mapping[str, Any] | None = None,
        on_event: Callable[[Event], None] | None = None,
        progress: bool = True,
    ) -> None:
        self._config, self._device = config, device
        if len(tests) != len(config.test_iter):
            raise ValueError(
                f"The solver gives `test_iter` {len(config.test_iter)} times, so it needs as many "
                f"test functions, not {len(tests)}."
            )
        self._solver, self._model, self._loss, self._tests = solver, model, loss, tests
        self._resume, self._on_event = resume, on_event
        self._snapshots = Snapshots(config, {**(saved or {}), "model": model, "solver": solver})
        self._console = Console(highlight=False, markup=False, quiet=not progress)
        self._window: deque[Any] = deque(maxlen=config.average_loss)
        self._events: list[Event] = []

    @property
    def _iter(self) -> int:
        return steps_taken(self._solver)

    def run(self) -> list[Event]:
        config = self._config
        self._prepare()
        with Progress(console=self._console, disable=self._console.quiet) as progress:
            task = progress.add_task("Solving", total=config.max_iter, completed=self._iter)
            while self._iter < config.max_iter:
                self._iterate()
                progress.advance(task)
        if config.snapshot_after_train and not self._is_due(config.snapshot):
            self._snapshot()
        if self._is_due(config.display):
            with torch.no_grad():
                self._window.append(self._loss(self._iter * config.iter_size))
            self._display()
        if self._is_due(config.test_interval):
            self._test()
        return self._events

    def _prepare(self) -> None:
        config, device = self._config, self._device
        if config.snapshot or config.snapshot_after_train:
            self._snapshots.check_writable()
        if config.solver_mode == "GPU" and device.type == "cpu":
            self._console.print("solver_mode is GPU, but there is none. Training on the CPU.")
        self._model.to(device)
        path = self._snapshots.latest() if self._resume is True else self._resume
        if path:
            self._window.extend(self._snapshots.load(path))
            self._console.print(f"Resuming from {path}")
        elif config.random_seed >= 0 and not self._iter:
            for seed in (torch.manual_seed, random.seed, np.random.seed):
                seed(config.random_seed)

    def _iterate(self) -> None:
        config, solver = self._config, self._solver
        if self._is_due(config.test_interval) and (self._iter or config.test_initialization):
            self._test()
        solver.zero_grad()
        total: Any = 0.0
        for n in range(config.iter_size):
            loss = self._loss(self._iter * config.iter_size + n)
            loss.backward()
            total += loss.detach().float()
        self._window.append(total / config.iter_size)
        if self._is_due(config.display):
            self._display()
        solver.step()
        if self._is_due(config.snapshot):
            self._snapshot()

    def _is_due(self, interval: int) -> bool:
        return interval != 0 and self._iter % interval == 0

    def _display(self) -> None:
        loss = sum(map(float, self._window)) / len(self._window)
        self._report("display", {"loss": loss, "lr": float(self._solver.param_groups[0]["lr"])})

    def _snapshot(self) -> None:
        path = self._snapshots.save(self._iter, list(map(float, self._window)))
        self._report("snapshot", {"path": str(path)})

    @torch.no_grad()
    def _test(self) -> None:
        modes = [(module, module.training) for module in self._model.modules()]
        self._model.eval()
        try:
            for net, (test, passes) in enumerate(
                zip(self._tests, self._config.test_iter, strict=True)
            ):
                means: dict[str, float] = defaultdict(float)
                for outputs in map(test, range(passes)):
                    named = outputs if isinstance(outputs, Mapping) else {"output": outputs}
                    for name, value in named.items():
                        if name == "net" or torch.as_tensor(value).numel() != 1:
                            raise ValueError(
                                f"A test's outputs are single numbers, and none is called 'net'. "
                                f"Got {name!r}: {value!r}."
                            )
                        means[name] += float(value) / passes
                self._report("test", {"net": net, **means})
        finally:
            for module, mode in modes:
                module.training = mode

    def _report(self, kind: str, values: dict[str, Any]) -> None:
        self._events.append(event := Event(kind, self._iter, values))
        self._console.print(str(event), soft_wrap=True)
        if self._on_event:
            self._on_event(event)
