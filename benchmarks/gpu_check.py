"""Install this checkout offline, run the device tests on a GPU, then the benchmark.

Needs symstep's dependencies, setuptools, pytest and pytest-xdist. Both parts begin with every kind
of kernel, and leave out what does not fit in eight minutes.
"""

import argparse
import contextlib
import json
import math
import os
import re
import shlex
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
# Seconds from the start. A test that begins last and hangs is still stopped by its own limit.
LAST_TEST_BEGINS, TESTS_END, LAST_CELL_ENDS, END = 190, 300, 450, 470
HANG = 100

KINDS = ["adamw", "lamb", "adafactor", "adamw-bf16", "adamw-int8", "sparse-adam", "muon"]
"""A rule for each kind of kernel."""
OTHERS = ["recipe", "sgd", "rmsprop", "nadam", "lion", "lion-bf16", "ftrl", "prodigy", "adam-atan2"]
WORKLOADS = ["gpt2", "lora", "tiny", "resnet50", "groups", "1b", "odd"]
"""`odd` is last, since rules with matrices compile for each of its shapes."""


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("out", type=Path, help="the folder for logs and results")
    add("--rehearse", action="store_true", help="run a sample of it on the CPU")
    add("--small", action="store_true", help="time a tiny workload, and leave out the slow tests")
    add("--no-limits", action="store_true", help="let everything take as long as it needs")
    add("--workers", type=int, default=min(12, os.cpu_count() or 1), help="processes for tests")
    add("-k", default="", help="run only the tests that match, as in pytest")
    return parser.parse_args()


def test_command(options: argparse.Namespace, start: float) -> list[str]:
    command = ["-m", "pytest", "-q", "-rfEs", "--durations=10", "--continue-on-collection-errors"]
    command += ["-p", "benchmarks.check_plugin", f"--numprocesses={options.workers}"]
    command += ["--maxschedchunk=1", "--max-worker-restart=1000"]
    command += ["-m", "on_device and not slow" if options.small else "on_device"]
    if not options.no_limits:
        command += [f"--begin-by={start + LAST_TEST_BEGINS:.0f}", f"--hang-limit={HANG}"]
    if options.rehearse:
        return [*command, "tests/api/test_parity.py", "-k", "in_float64 and AdamW"]
    return [*command, "--device=cuda", "-k", options.k]


def benchmark_command(options: argparse.Namespace, start: float) -> list[str]:
    command = ["-m", "benchmarks", "--out", str(options.out), "--seconds=0.3"]
    if not options.no_limits:
        command += [f"--end-by={start + LAST_CELL_ENDS:.0f}", f"--hang-limit={HANG}"]
    if options.rehearse:
        return [*command, "--device=cpu", "--rules", "adamw", "--workloads", "smoke"]
    command += ["--device=cuda", "--rules", *KINDS, *OTHERS, "--workloads"]
    return command + (["smoke", "--waits=none"] if options.small else WORKLOADS)


def run(command: list[str], log: Path, environment: dict[str, str], deadline: float) -> bool:
    print(f"python {shlex.join(command)}", flush=True)
    with log.open("w") as file:
        process = subprocess.Popen(
            [sys.executable, *command],
            cwd=ROOT,
            env=environment,
            stdout=file,
            stderr=subprocess.STDOUT,
            start_new_session=True,
        )
        try:
            process.wait(None if deadline == math.inf else deadline - time.time())
        except subprocess.TimeoutExpired:
            file.write("\nStopped at the time limit.\n")
        finally:  # Its children would otherwise keep the GPU busy.
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
    print(*log.read_text(errors="replace").splitlines()[-40:], sep="\n", flush=True)
    return process.wait() == 0


def report_tests(log: Path, passed: bool) -> None:
    text = log.read_text(errors="replace").strip()
    late = sum(map(int, re.findall(r"SKIPPED \[(\d+)\].*lack of time", text)))
    tally = text.rpartition("\n")[2]
    print(f"Tests {'passed' if passed else 'FAILED'}: {tally}; {late} skipped for lack of time.")


def report_benchmark(file: Path, ended_well: bool, required: list[str]) -> bool:
    results = json.loads(file.read_text()) if file.exists() else {}
    cells, failed, late = (results.get(key, []) for key in ("cells", "failed", "left_out"))
    missing = [rule for rule in required if all(cell["rule"] != rule for cell in cells)]
    passed = ended_well and not missing
    print(
        f"Benchmark {'done' if passed else 'FAILED'}: {len(cells)} cells; "
        f"{len(late)} left out for lack of time; failed: {'; '.join(failed) or 'none'}; "
        f"kinds of kernel not timed: {', '.join(missing) or 'none'}."
    )
    return passed


def main() -> int:
    options, start = parse(), time.time()
    out = options.out = options.out.resolve()
    out.mkdir(parents=True, exist_ok=True)
    (out / "results.json").unlink(missing_ok=True)
    tests_end, end = (math.inf if options.no_limits else start + n for n in (TESTS_END, END))

    with tempfile.TemporaryDirectory() as scratch:
        source, site = Path(scratch, "source"), Path(scratch, "site")
        shutil.copytree(ROOT, source, ignore=shutil.ignore_patterns(".*", "build", "*.egg-info"))
        paths = os.pathsep.join(filter(None, [str(site), os.environ.get("PYTHONPATH")]))
        environment = os.environ | {"PYTHONPATH": paths, "SYMSTEP_CACHE_DIR": scratch}
        environment.pop("TRITON_INTERPRET", None)
        install = ["-m", "pip", "install", "-q", "--no-index", "--no-deps", "--no-build-isolation"]
        install += ["--target", str(site), str(source)]
        device = "cpu" if options.rehearse else "cuda"
        probe = (
            f"import symstep.optim, torch; print(symstep.__file__, torch.ones(1).to({device!r}))"
        )
        if not (
            run(install, out / "install.log", environment, tests_end)
            and run(["-c", probe], out / "import.log", environment, tests_end)
        ):
            return 1
        tested = run(test_command(options, start), out / "tests.log", environment, tests_end)
        timed = run(benchmark_command(options, start), out / "benchmark.log", environment, end)
    report_tests(out / "tests.log", tested)
    timed = report_benchmark(out / "results.json", timed, [] if options.rehearse else KINDS)
    return 0 if tested and timed else 1


if __name__ == "__main__":
    sys.exit(main())
