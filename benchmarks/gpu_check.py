"""Install this checkout offline, run the parity tests on a GPU, then the benchmark.

Needs symstep's dependencies, setuptools and pytest. Finishes within eight minutes, leaving out the
benchmark cells that do not fit.
"""

import argparse
import importlib.util
import os
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
LIMIT = 470
TEST_LIMIT = 300
LAST_CELL = 40
"""All in seconds."""


def run(command: list[str], log: Path, environment: dict[str, str], seconds: float) -> bool:
    print(f"python {' '.join(command)}", flush=True)
    with log.open("w") as file:
        try:
            status = subprocess.run(
                [sys.executable, *command],
                cwd=ROOT,
                env=environment,
                stdout=file,
                stderr=subprocess.STDOUT,
                timeout=seconds,
            ).returncode
        except subprocess.TimeoutExpired:
            status = -1
            file.write(f"\nStopped after {seconds:.0f} s.\n")
    print(*log.read_text().splitlines()[-40:], sep="\n", flush=True)
    return status == 0


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("out", type=Path, help="the folder for logs and results")
    parser.add_argument("--rehearse", action="store_true", help="run a sample of it on the CPU")
    options = parser.parse_args()
    out, deadline = options.out.resolve(), time.monotonic() + LIMIT
    out.mkdir(parents=True, exist_ok=True)
    device = "cpu" if options.rehearse else "cuda"

    tests = ["-m", "pytest", "-q", "-rfEs", "-m", "on_device", "--device", device]
    benchmark = ["-m", "benchmarks", "--device", device, "--out", str(out), "--seconds", "0.3"]
    if options.rehearse:
        tests += ["tests/test_parity.py", "-k", "test_follows_torch_in_float64 and AdamW"]
        benchmark += ["--rules", "adamw", "--workloads", "smoke"]
    else:
        if importlib.util.find_spec("xdist"):
            tests += ["-n", str(min(8, os.cpu_count() or 1))]
        benchmark += ["--workloads", "gpt2", "resnet50", "lora", "tiny", "groups", "odd", "1b"]

    with tempfile.TemporaryDirectory() as scratch:
        source, site = Path(scratch, "source"), Path(scratch, "site")
        shutil.copytree(ROOT, source, ignore=shutil.ignore_patterns(".*", "build", "*.egg-info"))
        paths = os.pathsep.join(filter(None, [str(site), os.environ.get("PYTHONPATH")]))
        environment = os.environ | {"PYTHONPATH": paths, "SYMSTEP_CACHE_DIR": scratch}
        environment.pop("TRITON_INTERPRET", None)
        install = ["-m", "pip", "install", "-q", "--no-index", "--no-deps", "--no-build-isolation"]
        probe = (
            f"import symstep.optim, torch; print(symstep.__file__, torch.ones(1).to({device!r}))"
        )
        if not (
            run(
                [*install, "--target", str(site), str(source)], out / "install.log", environment, 60
            )
            and run(["-c", probe], out / "import.log", environment, 60)
        ):
            return 1
        passed = run(tests, out / "tests.log", environment, TEST_LIMIT)
        left = deadline - time.monotonic()
        benchmark += ["--deadline", f"{left - LAST_CELL:.0f}"]
        timed = run(benchmark, out / "benchmark.log", environment, left)
    print(f"Tests {'passed' if passed else 'FAILED'}; benchmark {'done' if timed else 'FAILED'}.")
    return 0 if passed and timed else 1


if __name__ == "__main__":
    sys.exit(main())
