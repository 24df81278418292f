"""Run several rules on one problem, each over a sweep of learning rates."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from importlib.util import find_spec
from numbers import Real
from os import PathLike
from typing import TYPE_CHECKING, Any

import torch
from rich import box
from rich.console import Console
from rich.markup import escape
from rich.progress import Progress
from rich.table import Table
from rich.text import Text

from symstep.rules.language import Rule
from symstep.rules.language.rule import require_rule
from symstep.workbench.settings import share_out

from .problems import Problem, problem_from
from .runs import Run, prepare, run

if TYPE_CHECKING:
    from matplotlib.figure import Figure

LEARNING_RATES = (1e-4, 3e-4, 1e-3, 3e-3, 1e-2, 3e-2, 0.1, 0.3, 1.0)


@dataclass(frozen=True, repr=False)
class Comparison:
    """What `compare` found, printed as a table. `runs` has each rule's run at each rate."""

    problem: Problem
    steps: int
    runs: dict[str, list[Run]]

    @property
    def best(self) -> dict[str, Run]:
        """Each rule's run with the lowest final loss, the best rule first."""
        best = [min(runs, key=lambda run: run.final_loss) for runs in self.runs.values()]
        return {run.rule: run for run in sorted(best, key=lambda run: run.final_loss)}

    def plot(self, file: str | PathLike[str] | None = None) -> "Figure":
        """Draw the best runs and the sweep, and save the picture if a file is named."""
        require_matplotlib()
        from .plots import draw

        figure = draw(self.problem, self.runs, self.best)
        if file is not None:
            figure.savefig(file, dpi=150)
        return figure

    def __rich__(self) -> Table:
        first = next(iter(self.best.values())).losses[0]
        title = Text(f"{self.problem.name}: {self.steps} steps from a loss of {first:.4g}")
        table = Table(title=title, box=box.SIMPLE_HEAD, title_justify="left")
        table.add_column("rule", overflow="fold")
        for heading in ("best lr", "final loss", "diverged"):
            table.add_column(heading, justify="right", no_wrap=True)
        table.add_column("notes")
        for label, best in self.best.items():
            runs = self.runs[label]
            table.add_row(
                Text(label),  # Rich would read the brackets in a derived rule's name as markup.
                "-" if best.lr is None or best.diverged else f"{best.lr:g}",
                "-" if best.diverged else f"{best.final_loss:.4g}",
                f"{sum(run.diverged for run in runs)} of {len(runs)}",
                "; ".join(_notes(best, runs)),
            )
        return table

    def __repr__(self) -> str:
        console = Console(width=100, color_system=None, force_jupyter=False)
        with console.capture() as captured:
            console.print(self)
        return captured.get()


def _notes(best: Run, runs: Sequence[Run]) -> Iterable[str]:
    if len(runs) > 1 and (best.diverged or best is runs[0]):
        yield "try a lower lr"
    elif len(runs) > 1 and best is runs[-1]:
        yield "try a higher lr"
    if best.lr is None:
        yield "has no lr"
    if best.left_to_adamw:
        yield f"adamw steps {best.left_to_adamw} of the tensors"


def require_matplotlib() -> None:
    if find_spec("matplotlib") is None:
        raise ModuleNotFoundError("Plots need matplotlib: pip install 'symstep[plots]'")


def compare(
    rules: Iterable[Rule] | Mapping[str, Rule],
    problem: str | Callable[..., Any] = "rosenbrock",
    *,
    lr: float | Iterable[float] = LEARNING_RATES,
    steps: int = 300,
    start: Sequence[float] | None = None,
    seed: int = 0,
    backend: str = "auto",
    progress: bool = True,
    **settings: Any,
) -> Comparison:
    """Run each rule at each learning rate, from the same weights and on the same batches.

    Args:
        rules: Rules, or a mapping from labels to rules.
        problem: "rosenbrock", "beale", "ravine" or "text"; a surface `f(x, y)`; or a function of
            nothing that returns `(parameters, loss)` or `(parameters, loss, evaluate)`.
        lr: The learning rates. A rule that has no keyword `lr` runs once.
        steps: For each run.
        start: Where on a surface to start.
        seed: For torch's generator, which is put back afterwards.
        backend: As for `Optimizer`.
        progress: Show a bar on standard error, if that is a terminal or a notebook.
        **settings: Keywords, each for those rules that have it.
    """
    labelled, chosen, rates = _labelled(rules), problem_from(problem, start), _rates(lr)
    if type(steps) is not int or steps < 1:
        raise ValueError(f"`steps` must be a positive integer, got {steps!r}")
    shares = share_out(settings, list(labelled.values()))
    sweeps = {
        label: [own | {"lr": rate} for rate in rates] if "lr" in rule.settable else [own]
        for (label, rule), own in zip(labelled.items(), shares, strict=True)
    }
    runs: dict[str, list[Run]] = {label: [] for label in labelled}
    console = Console(stderr=True)
    is_shown = progress and (console.is_terminal or console.is_jupyter)
    with (
        torch.random.fork_rng(range(torch.cuda.device_count())),
        torch.enable_grad(),
        Progress(console=console, transient=True, disable=not is_shown) as bar,
    ):
        for label, rule in labelled.items():  # Refuse the last rule before waiting for the first.
            prepare(rule, chosen, sweeps[label][0], backend)
        job = bar.add_task("", total=sum(map(len, sweeps.values())))
        for label, rule in labelled.items():
            for values in sweeps[label]:
                rate = f", lr {values['lr']:g}" if "lr" in values else ""
                bar.update(job, description=escape(label + rate), refresh=True)
                torch.manual_seed(seed)
                runs[label].append(run(label, rule, chosen, values, steps, backend))
                bar.advance(job)
    return Comparison(chosen, steps, runs)


def _labelled(rules: Any) -> dict[str, Rule]:
    if isinstance(rules, Mapping):
        pairs = [(str(label), require_rule(rule)) for label, rule in rules.items()]
    else:
        listed = [rules] if isinstance(rules, Rule | str) else rules
        pairs = [(rule.name, rule) for rule in map(require_rule, listed)]
    labels = [label for label, _ in pairs]
    if not labels:
        raise ValueError("There are no rules to compare.")
    for label in labels:
        if labels.count(label) > 1:
            raise ValueError(f"Two rules are called {label!r}. Give a mapping of labels to rules.")
    return dict(pairs)


def _rates(lr: Any) -> list[float]:
    rates = list(lr) if isinstance(lr, Iterable) else [lr]
    if not rates or not all(isinstance(x, Real) and 0 < float(x) < math.inf for x in rates):
        raise ValueError(f"`lr` is one or more positive numbers, got {lr!r}")
    return sorted(set(map(float, rates)))
