"""A pytest plugin for the GPU check: the most telling tests first, and none can stop the rest.

A process that hangs or loses its device ends itself. pytest-xdist then fails its test, and starts
another process.
"""

import faulthandler
import math
import os
import sys
import time
from collections import Counter
from collections.abc import Generator

import pytest

FIRST = {
    "flat": "test_follows_torch[triton-AdamW]",
    "reductions": "test_reductions_cover_exactly_the_tensors_with_gradients[triton]",
    "tiles": "test_reductions_over_axes_in_any_layout[triton-[(70, 2100), (35, 144)]-(-1,)-(0, 1)]",
    "bfloat16": "test_state_is_float32_and_follows_the_float32_run[triton-torch.bfloat16]",
    "int8": "test_adamw_stays_near_torch_for_any_size_of_gradient[triton-int8-1e-12]",
    "sparse rows": "test_sparse_adam_follows_torch[triton-shapes0-1]",
    "matrices": "test_muon_follows_torch[triton-settings0]",
    "collectives": "test_dtensors_step_as_plain_tensors_do[clipped(lamb)]",
}
"""A test for each kind of kernel. These run however late it is."""
_STDERR = pytest.StashKey[int]()


def pytest_addoption(parser: pytest.Parser) -> None:
    add = parser.addoption
    add("--begin-by", type=float, default=math.inf, help="the Unix time after which tests skip")
    add("--hang-limit", type=float, default=math.inf, help="seconds after which a test has hung")


def pytest_configure(config: pytest.Config) -> None:
    config.stash[_STDERR] = os.dup(2)  # pytest captures the original during a test.


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(items: list[pytest.Item]) -> None:
    """After `FIRST` comes one case of every test, then a second case, and so on."""
    cases: Counter[str] = Counter()

    def rank(item: pytest.Item) -> int:
        cases[function := item.nodeid.partition("[")[0]] += 1
        return 0 if item.name in FIRST.values() else cases[function]

    items.sort(key=rank)


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_setup(item: pytest.Item) -> None:
    if time.time() > item.config.getoption("--begin-by") and item.name not in FIRST.values():
        pytest.skip("left out for lack of time")
    _watch_for_a_hang(item.config)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_teardown(item: pytest.Item) -> Generator[None, None, None]:
    _watch_for_a_hang(item.config)  # pytest cancels the watch when a test fails.
    try:
        return (yield)
    finally:
        _exit_if_the_device_is_lost(item)
        faulthandler.cancel_dump_traceback_later()


def _watch_for_a_hang(config: pytest.Config) -> None:
    if (seconds := config.getoption("--hang-limit")) < math.inf:
        faulthandler.dump_traceback_later(seconds, exit=True, file=config.stash[_STDERR])


def _exit_if_the_device_is_lost(item: pytest.Item) -> None:
    """After a CUDA fault, every later call in the process fails too."""
    try:
        if (torch := sys.modules.get("torch")) and torch.cuda.is_initialized():
            torch.cuda.synchronize()
    except RuntimeError as error:
        os.write(item.config.stash[_STDERR], f"\n{item.nodeid}: {error}\n".encode())
        os._exit(1)
