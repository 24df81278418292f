"""Write results as JSON, and as a Markdown table."""

import importlib.metadata
import json
import platform
import re
import statistics
from pathlib import Path
from typing import Any

import torch


def machine(device: str) -> dict[str, Any]:
    cpuinfo = Path("/proc/cpuinfo")
    model = cpuinfo.exists() and re.search(r"model name\s*: (.*)", cpuinfo.read_text())
    versions = {
        package.name: package.version
        for package in importlib.metadata.distributions()
        if package.name in ("torch", "triton", "numba", "timm", "heavyball", "pytorch_optimizer")
    }
    return {
        "device": torch.cuda.get_device_name() if device == "cuda" else "CPU",
        "cpu": model[1] if model else platform.processor(),
        "threads": torch.get_num_threads(),
        **versions,
    }


def row(cell: dict[str, Any]) -> str:
    times, peer = cell["milliseconds"], cell.get("fastest_peer")
    columns = [cell["rule"], cell["workload"], cell["mode"], f"{times['symstep']['median']:.3g}"]
    columns += [peer, f"{times[peer]['median']:.3g}", f"{cell['speedup']:.2f}x"] if peer else "---"
    columns.append(f"{cell['share_of_roof']:.0%}" if "share_of_roof" in cell else "")
    return f"| {' | '.join(columns)} |"


def write(results: dict[str, Any], folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "results.json").write_text(json.dumps(results, indent=1) + "\n")
    cells = results["cells"]
    lines = [
        f"`{results['command']}`",
        "",
        ", ".join(f"{key}: {value}" for key, value in results["machine"].items()),
        "",
        "| Rule | Workload | Mode | symstep, ms | Fastest peer | Its ms | Speed-up | Of the roof |",
        "|---|---|---|--:|---|--:|--:|--:|",
        *map(row, cells),
        "",
    ]
    for mode in ("eager", "graph"):
        if speedups := [c["speedup"] for c in cells if "speedup" in c and c["mode"] == mode]:
            mean, worst = statistics.geometric_mean(speedups), min(speedups)
            lines += [f"Geometric mean, {mode}: {mean:.2f}x. Worst cell: {worst:.2f}x.", ""]
    for title, figures in results["waits"].items():
        lines += [f"{title}: " + "; ".join(f"{k} {v:.3g}" for k, v in figures.items()), ""]
    failed = sorted({f"{cell['rule']} in {peer}" for cell in cells for peer in cell["failed"]})
    lines += [f"Peers absent: {', '.join(results['absent']) or 'none'}."]
    lines += [f"Peers that failed to run: {', '.join(failed) or 'none'}."]
    lines += [f"FAILED {name}: {reason}" for name, reason in results["failed"].items()]
    lines += [f"Left out for lack of time: {'; '.join(results['left_out']) or 'nothing'}."]
    (folder / "results.md").write_text("\n".join(lines) + "\n")
