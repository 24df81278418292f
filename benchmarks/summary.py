"""Join the results of some runs into the performance page's table and chart."""

import argparse
import json
from pathlib import Path
from statistics import geometric_mean
from typing import Any

from matplotlib import pyplot

Cells = dict[tuple[str, str], dict[str, Any]]


def table(cells: Cells, rules: list[str], workloads: list[str]) -> str:
    rows = [["Rule", *workloads, "gpt2: ms", "Of the roof", "Its fastest peer"]]
    rows.append(["---", *["--:"] * (len(workloads) + 2), "---"])
    for rule in rules:
        speedups = [cells.get((rule, name), {}).get("speedup") for name in workloads]
        shown = ["" if not x else f"{x:.2f}" if x >= 1 else f"**{x:.2f}**" for x in speedups]
        large = cells[rule, "gpt2"]
        share = f"{large['share_of_roof']:.0%}" if "share_of_roof" in large else ""
        time = f"{large['milliseconds']['symstep']['median']:.0f}"
        rows.append([rule, *shown, time, share, large.get("fastest_peer", "")])
    return "\n".join(f"| {' | '.join(row)} |" for row in rows)


def chart(cells: Cells, rules: list[str], workloads: list[str], file: Path) -> None:
    figure, axes = pyplot.subplots(figsize=(8, 5), layout="constrained")
    for name, marker in zip(workloads, "osD^v<>PX", strict=False):
        found = [(cells.get((rule, name), {}).get("speedup"), rule) for rule in rules]
        axes.scatter(*zip(*(x for x in found if x[0]), strict=True), marker=marker, label=name)
    axes.axvline(1, color="black", linewidth=1)
    axes.set(xscale="log", xlabel="The fastest peer's time over symstep's")
    axes.set_xticks(ticks := [1, 2, 5, 10, 20], [f"{tick}x" for tick in ticks])
    axes.invert_yaxis()
    axes.grid(color="0.9")
    axes.set_axisbelow(True)
    figure.legend(loc="outside right upper")
    figure.savefig(file, dpi=90)


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.summary", description=__doc__)
    parser.add_argument("folders", type=Path, nargs="+", help="each with a results.json")
    parser.add_argument("--chart", type=Path, required=True)
    parser.add_argument("--mode", choices=["eager", "graph"], default="eager")
    options = parser.parse_args()
    runs = (json.loads((folder / "results.json").read_text()) for folder in options.folders)
    chosen = (cell for run in runs for cell in run["cells"] if cell["mode"] == options.mode)
    cells = {(cell["rule"], cell["workload"]): cell for cell in chosen}
    rules, workloads = (list(dict.fromkeys(column)) for column in zip(*cells, strict=True))
    print(table(cells, rules, workloads), end="\n\n")
    for name in (*workloads, None):
        found = [
            c["speedup"] for (_, w), c in cells.items() if "speedup" in c and name in (w, None)
        ]
        print(f"{name or 'All'}: {geometric_mean(found):.2f}x over {len(found)} cells")
    chart(cells, rules, workloads, options.chart)


if __name__ == "__main__":
    main()
