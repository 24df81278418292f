"""Draw a comparison. pyplot is left alone, so no display is needed and no figure is leaked."""

from collections.abc import Mapping, Sequence
from itertools import cycle, product
from typing import Any

import numpy as np
import torch
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from .problems import Problem, Surface
from .runs import Run

Styles = Mapping[str, dict[str, Any]]

_GRID = 120
_DECADES = 12
"""Below this far under the first loss, a run that has converged would flatten all the others."""


def draw(problem: Problem, runs: Mapping[str, Sequence[Run]], best: Mapping[str, Run]) -> Figure:
    """Trajectories on a surface, loss curves, and the final loss at each learning rate."""
    colours = [colormaps["tab10"](n) for n in range(10)]
    looks = cycle(product(("-", "--", ":"), colours))
    styles: Styles = {
        label: {"color": colour, "linestyle": dashes}
        for label, (dashes, colour) in zip(runs, looks, strict=False)
    }
    has_sweep = any(len(sweep) > 1 for sweep in runs.values())
    count = 1 + isinstance(problem, Surface) + has_sweep
    figure = Figure(figsize=(max(6, 4.6 * count), 4.6), layout="constrained")
    panels = list(figure.subplots(1, count, squeeze=False)[0])
    if isinstance(problem, Surface):
        _trajectories(panels.pop(0), problem, best, styles)
    _curves(panels[0], best, styles)
    if has_sweep:
        _sweep(panels[1], runs, best, styles)
    for axes in panels:
        axes.grid(alpha=0.25)
        axes.spines[["top", "right"]].set_visible(False)
    figure.suptitle(problem.name, fontweight="bold", parse_math=False)
    legend = figure.legend(
        [Line2D([], [], **styles[label]) for label in best],
        list(map(_caption, best.values())),
        loc="outside lower center",
        ncols=min(len(best), 2 * count if max(map(len, best)) < 21 else count),
        frameon=False,
    )
    for text in legend.get_texts():
        text.set_parse_math(False)
    return figure


def _caption(run: Run) -> str:
    if run.diverged:
        return f"{run.rule} (diverged)"
    return run.rule if run.lr is None else f"{run.rule} (lr {run.lr:g})"


def _trajectories(axes: Axes, surface: Surface, best: Mapping[str, Run], styles: Styles) -> None:
    marks = [surface.start, surface.minimum or surface.start]
    points = np.array(marks + [p for run in best.values() if not run.diverged for p in run.path])
    # A brief excursion may leave the frame, so that it does not shrink everything else.
    low = np.minimum(np.quantile(points, 0.002, axis=0), np.min(marks, axis=0))
    high = np.maximum(np.quantile(points, 0.998, axis=0), np.max(marks, axis=0))
    span = (high - low).max() or 1.0
    margin = np.maximum(0.12 * span, (0.6 * span - (high - low)) / 2)
    x, y = np.meshgrid(*np.linspace(low - margin, high + margin, _GRID).T)
    heights = _heights(surface, x, y)
    # Levels at quantiles show a valley's floor as well as its walls, whatever the scale.
    finite = heights[np.isfinite(heights)]
    levels = np.unique(np.quantile(finite if finite.size else 0, np.linspace(0, 1, 16) ** 2))
    if len(levels) > 1:
        shades = colormaps["Greys"](np.linspace(0.36, 0.02, len(levels) - 1))
        axes.contourf(x, y, heights, levels, colors=shades)
        axes.contour(x, y, heights, levels, colors="white", linewidths=0.4, linestyles="solid")
    for label, run in reversed(list(best.items())):
        path = np.array(run.path)
        axes.plot(*path.T, linewidth=1.3, alpha=0.9, **styles[label])
        if not run.diverged:
            axes.plot(*path[-1], "o", color=styles[label]["color"], mec="white", zorder=4)
    axes.plot(*surface.start, "s", color="black", mec="white", zorder=5)
    if surface.minimum:
        axes.plot(*surface.minimum, "*", color="black", mec="white", markersize=16, zorder=3)
    axes.set(xlim=(x.min(), x.max()), ylim=(y.min(), y.max()), xlabel="x", ylabel="y")
    axes.set_title("Path from the square, at the best rate")


def _heights(surface: Surface, x: Any, y: Any) -> Any:
    xs, ys = torch.tensor(x).flatten(), torch.tensor(y).flatten()
    try:
        heights = torch.vmap(surface.function)(xs, ys)
    except RuntimeError:  # The function branches on a value.
        heights = torch.stack([surface.function(a, b) for a, b in zip(xs, ys, strict=True)])
    return heights.detach().reshape(x.shape).numpy()


def _curves(axes: Axes, best: Mapping[str, Run], styles: Styles) -> None:
    floor = _scale(axes, list(best.values()), [x for run in best.values() for x in run.losses])
    if floor > 0:  # A lucky step through the minimum must not stretch the axis either.
        floor = max(floor, min(min(run.losses[0], run.losses[-1]) for run in best.values()) / 30)
    for label, run in reversed(list(best.items())):
        losses = np.maximum(run.losses, floor)
        axes.plot(run.steps, losses, linewidth=1.4, **styles[label])
        if run.diverged:
            axes.plot(run.steps[-1], losses[-1], "x", color=styles[label]["color"])
    axes.set(xlabel="step", ylabel="loss", title="Loss at the best rate")


def _sweep(
    axes: Axes, runs: Mapping[str, Sequence[Run]], best: Mapping[str, Run], styles: Styles
) -> None:
    first = next(iter(best.values())).losses[0]
    finals = [run.final_loss for sweep in runs.values() for run in sweep if not run.diverged]
    floor = _scale(axes, list(best.values()), [first, *(min(x, first) for x in finals)])
    for row, (label, sweep) in enumerate(runs.items()):
        losses = [np.nan if r.final_loss > first else max(r.final_loss, floor) for r in sweep]
        if sweep[0].lr is None:
            axes.axhline(losses[0], linewidth=1.4, **styles[label])
            continue
        rates, colour = np.array([run.lr for run in sweep]), styles[label]["color"]
        axes.plot(rates, losses, marker="o", markersize=3.5, linewidth=1.4, **styles[label])
        failed = rates[np.isnan(losses)]
        top = np.full(len(failed), 0.98 - 0.1 * row / len(runs))
        axes.plot(failed, top, "x", color=colour, transform=axes.get_xaxis_transform())
    axes.axhline(first, color="grey", linewidth=0.8, linestyle=":")
    axes.set_ymargin(0.16)
    axes.set(xscale="log", xlabel="learning rate", ylabel="final loss")
    tried = sorted({run.lr for sweep in runs.values() for run in sweep if run.lr})
    ticks = tried[:: 1 + len(tried) // 7]
    axes.set_xticks(ticks, [f"{rate:g}" for rate in ticks])
    axes.set_xticks(tried, [""] * len(tried), minor=True)
    axes.set_xlim(tried[0] / 1.5, tried[-1] * 1.5)
    axes.set_title("Sweep (\N{MULTIPLICATION SIGN}: ends above its start)")


def _scale(axes: Axes, runs: Sequence[Run], losses: Sequence[float]) -> float:
    """Use a logarithmic axis where it helps, and return the least loss that is drawn."""
    first = runs[0].losses[0]
    if first <= 0 or min(losses) < 0 or max(losses) < 10 * min(losses):
        return -np.inf
    axes.set_yscale("log")
    return first * 10.0**-_DECADES
