"""The GPU check starts with every kind of kernel, and no failure stops it or goes unreported."""

import json
import math
import os
import signal
import sys
from functools import partial

import pytest
from support import ROOT, python

from benchmarks import __main__ as benchmark
from benchmarks import gpu_check
from benchmarks.check_plugin import FIRST
from benchmarks.graphs import Replay, in_graphs
from benchmarks.peers import CONTESTS, MATRIX

PLANTED = """
import os, signal, sys
from unittest import mock

def test_fails():
    assert False

def test_crashes():
    os.kill(os.getpid(), signal.SIGKILL)

def test_hangs():
    signal.pause()

def test_loses_the_device():
    sys.modules["torch"] = mock.Mock(**{"cuda.synchronize.side_effect": RuntimeError("a fault")})

def test_has_a_sound_process():
    assert "torch" not in sys.modules
"""
LATE = """
import pytest

def test_other():
    assert False

@pytest.mark.parametrize("case", ["triton-AdamW"])
def test_follows_torch(case):
    pass
"""


def run_planted(folder, source, *arguments):
    (folder / "test_planted.py").write_text(source)
    command = ["-m", "pytest", "-q", "-rfs", "-p", "benchmarks.check_plugin", *arguments, folder]
    return python(*command, check=False, cwd=ROOT, PYTEST_DISABLE_PLUGIN_AUTOLOAD="1")


def run_jobs(monkeypatch, folder, jobs, *arguments):
    monkeypatch.setattr(benchmark, "wait_jobs", lambda options: jobs)
    command = ["benchmarks", "--out", str(folder), "--device=cpu", "--rules", *arguments]
    monkeypatch.setattr(sys, "argv", command)
    return benchmark.main(), json.loads((folder / "results.json").read_text())


def test_the_gpu_check_rehearses_on_the_cpu(tmp_path):
    done = python(ROOT / "benchmarks/gpu_check.py", tmp_path, "--rehearse", "--workers=1")
    assert "Tests passed: 3 passed" in done.stdout
    assert "site" in (tmp_path / "import.log").read_text()
    (cell,) = json.loads((tmp_path / "results.json").read_text())["cells"]
    assert "torch fused" in cell["checked_against"]


def test_the_tests_load_with_only_the_runtime_dependencies_and_every_kind_comes_first():
    absent = "hypothesis scipy sklearn matplotlib safetensors expecttest timm transformers google"
    absent += " schedulefree prodigyopt pytorch_optimizer adam_atan2_pytorch accelerate lightning"
    script = f"""
import sys, pytest
sys.modules.update(dict.fromkeys({absent.split()}))
plugins = ["-p", "no:cacheprovider", "-p", "benchmarks.check_plugin"]
sys.exit(pytest.main(["--collect-only", "-q", "-m", "on_device", "--device=cuda", *plugins]))
"""
    done = python("-c", script, cwd=ROOT, PYTEST_DISABLE_PLUGIN_AUTOLOAD="1")
    assert "test_cuda.py" in done.stdout
    names = [line.partition("::")[2] for line in done.stdout.splitlines()]
    assert set(names[: len(FIRST)]) == set(FIRST.values())


def test_tests_go_on_after_a_failure_a_crash_a_hang_and_a_lost_device(tmp_path):
    done = run_planted(tmp_path, PLANTED, "-p", "xdist", "-n1", "--hang-limit=3")
    failed = {line.split("::")[1].split()[0] for line in done.stdout.split("\nFAILED ")[1:]}
    assert failed == {"test_fails", "test_crashes", "test_hangs", "test_loses_the_device"}
    assert "2 passed" in done.stdout  # The device was lost only after its test had passed.
    assert done.returncode


def test_only_the_first_tests_run_when_it_is_late(tmp_path, capsys):
    done = run_planted(tmp_path, LATE, "--begin-by=0")
    (log := tmp_path / "log").write_text(done.stdout)
    gpu_check.report_tests(log, done.returncode == 0)
    summary = capsys.readouterr().out
    assert "Tests passed: 1 passed, 1 skipped" in summary
    assert "1 skipped for lack of time" in summary


def test_measurements_go_on_in_a_new_process_after_an_error_or_a_crash(tmp_path, monkeypatch):
    which = partial(eval, "{'process': __import__('os').getpid()}")
    jobs = {"a": which, "b": which, "error": partial(int, "x"), "c": which}
    status, results = run_jobs(
        monkeypatch, tmp_path, jobs | {"crash": partial(os._exit, 3), "d": which}
    )
    a, b, c, d = (found["process"] for found in results["waits"].values())
    assert a == b != c != d
    assert status == 1
    table = (tmp_path / "results.md").read_text()
    assert "FAILED error: ValueError" in table
    assert "FAILED crash: its process died with status 3" in table


@pytest.mark.parametrize(
    ("limit", "outcome", "expected"),
    [("--hang-limit=0", "failed", 1), ("--end-by=0", "left_out", 0)],
)
def test_a_hang_is_a_failure_and_the_deadline_is_not(
    limit, outcome, expected, tmp_path, monkeypatch
):
    status, results = run_jobs(monkeypatch, tmp_path, dict.fromkeys("ab", signal.pause), limit)
    assert (status, list(results[outcome])) == (expected, ["a", "b"])


def test_the_check_fails_if_a_kind_of_kernel_was_not_timed(tmp_path, capsys):
    (file := tmp_path / "results.json").write_text(json.dumps({"cells": [{"rule": "adamw"}]}))
    assert gpu_check.report_benchmark(file, True, ["adamw"])
    assert not gpu_check.report_benchmark(file, True, ["adamw", "muon"])
    assert "not timed: muon" in capsys.readouterr().out


def test_every_kind_is_timed_in_both_modes_before_anything_else(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "argv", ["gpu_check", str(tmp_path)])
    command = gpu_check.benchmark_command(gpu_check.parse(), -math.inf)
    monkeypatch.setattr(sys, "argv", command[1:])
    monkeypatch.setattr(benchmark.report, "machine", lambda device: {})
    benchmark.main()
    order = json.loads((tmp_path / "results.json").read_text())["left_out"]
    expected = [f"{rule} on gpt2, {m}" for rule in gpu_check.KINDS for m in ("eager", "graph")]
    expected.remove("sparse-adam on gpt2, graph")
    assert order[: len(expected)] == expected
    assert {f"{rule} on 1b, graph" for rule in MATRIX} < set(order)


def test_a_graph_is_compared_only_with_graphs():
    contest = in_graphs(CONTESTS["adamw"])
    assert [peer.label for peer in contest.peers] == ["torch foreach", "torch fused"]
    assert all(one.wrap.func is Replay for one in (contest.ours, *contest.peers))
