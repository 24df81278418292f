import itertools
import os
import tempfile

import pytest

# Test workers share the cores, so torch's idle threads must not spin.
os.environ.setdefault("OMP_WAIT_POLICY", "passive")


def pytest_addoption(parser):
    parser.addoption("--device", default="cpu", help="where the tests marked on_device run")
    parser.addoption("--every-kernel", default="", help="GPUs to compile all rules for, by commas")
    parser.addoption(
        "--accept", action="store_true", help="rewrite golden kernels and the catalogue page"
    )


def pytest_configure(config):
    if config.getoption("--device") == "cpu":
        os.environ["TRITON_INTERPRET"] = "1"
    if "SYMSTEP_CACHE_DIR" not in os.environ:
        folder = tempfile.TemporaryDirectory()
        config.add_cleanup(folder.cleanup)
        os.environ["SYMSTEP_CACHE_DIR"] = folder.name


def pytest_generate_tests(metafunc):
    if "backend" in metafunc.fixturenames:
        on_cpu = metafunc.config.getoption("--device") == "cpu"
        backends = ["triton", "numba", "torch"] if on_cpu else ["triton"]
        metafunc.parametrize("backend", backends, indirect=True)


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        if "device" in item.fixturenames:
            item.add_marker(pytest.mark.on_device)


@pytest.fixture
def device(request):
    """Makes the device the default for new tensors."""
    import torch

    with torch.device(request.config.getoption("--device")) as chosen:
        yield chosen


@pytest.fixture
def backend(request, device):
    """Each back end that can run on the device."""
    if request.param == "triton":
        pytest.importorskip("triton")
    return request.param


@pytest.fixture(autouse=True)
def seeded():
    """No test's noise depends on the tests before it."""
    import torch

    from symstep.runtime.params import seeds

    torch.manual_seed(0)
    seeds._optimizers = itertools.count()
