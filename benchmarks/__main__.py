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
from .workloads import WORKLOADS, Workload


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
    add("--waits", choices=["none", "few", "all"], default="few", help="what to time beside steps")
    return parser.parse_args()


def few_waits(options: argparse.Namespace) -> dict[str, dict[str, float]]:
    return {
        "First step, s": waits.first_step(options.device, bool(options.compile_on)),
        "Whole iteration, ms": waits.whole_iteration(options.device, options.seconds),
    }


def more_waits(options: argparse.Namespace) -> dict[str, dict[str, float]]:
    device, budget = options.device, options.seconds
    many = Workload(WORKLOADS["tiny"].shapes * 10)
    modes, packages = ("ordinary", "in_backward"), ("symstep", "torch")
    return {
        "Chores on GPT-2 small, ms": waits.chores(WORKLOADS["gpt2"], device),
        "Chores on 10,000 tensors, ms": waits.chores(many, device),
        "1000 scheduled groups, ms": waits.scheduled_groups(device, budget),
        "Options, ms": waits.extras(device, budget),
        "Lazy rows, ms": waits.lazy_rows(device, budget),
        "Peak memory, MB": {mode: waits.in_a_process("peak", device, mode) for mode in modes},
        "Under FSDP2, ms": {name: waits.in_a_process("sharded", device, name) for name in packages},
    }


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
    if options.waits != "none":
        results["waits"] = few_waits(options) | (
            more_waits(options) if options.waits == "all" else {}
        )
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
