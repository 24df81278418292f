"""Time symstep's steps beside their fastest peers."""

import argparse
import gc
import itertools
import math
import shlex
import sys
import time
from pathlib import Path
from typing import Any

import torch

from . import report, steps, waits
from .peers import CONTESTS, MATRIX, absent_libraries
from .workloads import WORKLOADS


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__)
    add = parser.add_argument
    add("--out", type=Path, required=True, help="the folder for results.json and results.md")
    add("--device", choices=["cpu", "cuda"], default="cuda" if torch.cuda.is_available() else "cpu")
    add("--rules", nargs="*", choices=CONTESTS, default=list(MATRIX))
    usual = [name for name in WORKLOADS if name not in ("1b", "smoke")]
    add("--workloads", nargs="+", choices=WORKLOADS, default=usual)
    add(
        "--compile-on",
        nargs="*",
        choices=WORKLOADS,
        default=[],
        help="the workloads on which compiled peers run too; each takes a minute or more a cell",
    )
    add("--seconds", type=float, default=3.0, help="to spend timing each cell")
    add("--deadline", type=float, default=math.inf, help="seconds after which no cell is begun")
    add("--no-waits", action="store_true", help="skip the first step and the whole iteration")
    return parser.parse_args()


def main() -> None:
    options = parse()
    device, deadline = options.device, time.monotonic() + options.deadline
    results: dict[str, Any] = {
        "command": f"python -m benchmarks {shlex.join(sys.argv[1:])}",
        "machine": report.machine(device),
        "absent": absent_libraries(),
        "cells": [],
        "waits": {},
        "left_out": [],
    }
    print(f"Peers absent: {', '.join(results['absent']) or 'none'}", flush=True)
    if not options.no_waits:
        results["waits"] = {
            "First step, s": waits.first_step(device, bool(options.compile_on)),
            "Whole iteration, ms": waits.whole_iteration(device, options.seconds),
        }
    for rule, workload in itertools.product(options.rules, options.workloads):
        if time.monotonic() > deadline:
            results["left_out"].append(f"{rule} on {workload}")
            continue
        peers = [
            peer
            for peer in CONTESTS[rule].peers
            if peer.library not in results["absent"]
            and (device == "cuda" or not peer.gpu_only)
            and (workload in options.compile_on or not peer.is_compiled)
        ]
        cell = steps.measure(CONTESTS[rule], WORKLOADS[workload], peers, device, options.seconds)
        results["cells"].append({"rule": rule, "workload": workload} | cell)
        print(report.row(results["cells"][-1]), flush=True)
        report.write(results, options.out)
        gc.collect()
    report.write(results, options.out)


main()
