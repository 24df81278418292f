"""Time symstep's steps beside their fastest peers."""

import argparse
import math
import shlex
import sys
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch

from . import report, steps, waits
from .peers import CONTESTS, MATRIX, absent_libraries
from .worker import CallFailed, Worker
from .workloads import WORKLOADS, Workload

Jobs = dict[str, Callable[[], Any]]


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
    add("--end-by", type=float, default=math.inf, help="the Unix time at which to stop")
    add("--hang-limit", type=float, default=math.inf, help="seconds after which a cell has failed")
    add("--waits", choices=["none", "few", "all"], default="few", help="what to time beside steps")
    return parser.parse_args()


def cell_jobs(options: argparse.Namespace, workloads: list[str]) -> Jobs:
    device, budget = options.device, options.seconds
    return {
        f"{rule} on {workload}, {mode}": partial(
            steps.cell, rule, workload, mode, device, budget, workload in options.compile_on
        )
        for workload in workloads
        for rule in options.rules
        for mode in ("eager", "graph")
        if mode == "eager" or (device == "cuda" and CONTESTS[rule].ours.for_capture is not None)
    }


def wait_jobs(options: argparse.Namespace) -> Jobs:
    device, budget = options.device, options.seconds
    many = Workload(WORKLOADS["tiny"].shapes * 10)
    few: Jobs = {
        "First step, s": partial(waits.first_step, device, bool(options.compile_on)),
        "Whole iteration, ms": partial(waits.whole_iteration, device, budget),
    }
    more: Jobs = {
        "Chores on GPT-2 small, ms": partial(waits.chores, WORKLOADS["gpt2"], device),
        "Chores on 10,000 tensors, ms": partial(waits.chores, many, device),
        "1000 scheduled groups, ms": partial(waits.scheduled_groups, device, budget),
        "Options, ms": partial(waits.extras, device, budget),
        "Lazy rows, ms": partial(waits.lazy_rows, device, budget),
        "Peak memory, MB": partial(waits.in_processes, "peak", device, "ordinary", "in_backward"),
        "Under FSDP2, ms": partial(waits.in_processes, "sharded", device, "symstep", "torch"),
    }
    return {"none": {}, "few": few, "all": few | more}[options.waits]


def main() -> int:
    options = parse()
    # Every rule comes before any second workload, in case time runs short.
    first, *later = options.workloads
    other_waits = wait_jobs(options)
    jobs = cell_jobs(options, [first]) | other_waits | cell_jobs(options, later)
    results: dict[str, Any] = {
        "command": f"python -m benchmarks {shlex.join(sys.argv[1:])}",
        "machine": report.machine(options.device),
        "absent": absent_libraries(),
        "cells": [],
        "waits": {},
        "failed": {},
        "left_out": list(jobs),
    }
    print(f"Peers absent: {', '.join(results['absent']) or 'none'}", flush=True)
    worker = Worker()
    for name, job in jobs.items():
        report.write(results, options.out)
        left = options.end_by - time.time()
        try:
            found = worker.call(job, max(0, min(left, options.hang_limit)))
        except (CallFailed, TimeoutError) as error:
            if isinstance(error, TimeoutError) and left < options.hang_limit:
                break
            results["failed"][name] = str(error)
            print(f"FAILED {name}: {error}", flush=True)
        else:
            if name in other_waits:
                results["waits"][name] = found
            else:
                results["cells"].append(found)
                print(report.row(found), flush=True)
        results["left_out"].remove(name)
    report.write(results, options.out)
    if status := worker.close():
        sys.exit(f"FAILED: the measuring process ended with status {status}")
    return 1 if results["failed"] else 0


if __name__ == "__main__":
    sys.exit(main())
