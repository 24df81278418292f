import errno
import os
from pathlib import Path

import pytest
import torch
from support import (
    python,
)

import symstep
from symstep.runtime.backends import cache

KEY = cache.Key("answer = 42\n", "helpers", "tools", "target")


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("SYMSTEP_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(cache, "_loaded", {})
    return tmp_path


def build(module, folder):
    """Stands for a compiler, and says whether it found its binary."""
    if folder is None:
        return module.answer, "not kept"
    if (folder / "binary").exists():
        return module.answer, (folder / "binary").read_text()
    (folder / "binary").write_text("reused")
    return module.answer, "built"


def in_a_new_process(key=KEY):
    cache._loaded.clear()
    return cache.load(key, build)


def test_an_entry_is_built_once_and_every_field_is_in_its_key(folder):
    assert [in_a_new_process()[1] for _ in range(2)] == ["built", "reused"]
    assert cache.load(KEY, None) == (42, "reused")
    for field, value in KEY._asdict().items():
        assert in_a_new_process(KEY._replace(**{field: value + "#"})) == (42, "built")
    assert (folder / "kernels").stat().st_mode & 0o077 == 0


@pytest.mark.parametrize("victim", ["*/binary", "*/kernels.py", "*.json"])
def test_a_damaged_entry_is_rebuilt(victim, folder):
    in_a_new_process()
    next((folder / "kernels").glob(victim)).write_text("answer = 0")
    assert [in_a_new_process() for _ in range(2)] == [(42, "built"), (42, "reused")]


def test_an_unusable_folder_is_done_without(folder):
    (folder / "kernels").write_text("a file in the way")
    assert in_a_new_process() == (42, "not kept")


def test_a_folder_that_others_can_write_is_not_trusted(folder):
    in_a_new_process()
    os.chmod(folder / "kernels", 0o777)
    assert in_a_new_process() == (42, "not kept")


def test_a_failed_build_leaves_nothing(folder):
    with pytest.raises(ZeroDivisionError):
        cache.load(KEY, lambda module, folder: 1 / 0)
    assert not list((folder / "kernels").iterdir())


STEP = """
import sys, torch, symstep, sympy
p = torch.zeros(40); p.grad = torch.zeros(40)
symstep.Optimizer([p], symstep.rule(lambda w, g, s: w + sympy.exp(g))).step()
kernels = [k for name, m in list(sys.modules.items()) if name.startswith("symstep_kernels")
           for k in vars(m).values() if hasattr(k, "cache_hits")]
print(p.sum().item(), [k.cache_hits for k in kernels])
"""


def test_a_second_process_reuses_numbas_binaries_and_survives_their_damage(folder):
    assert python("-c", STEP).stdout == "40.0 [0, 0]\n"
    assert python("-c", STEP).stdout == "40.0 [1, 1]\n"
    for binary in folder.rglob("*.nbc"):
        binary.write_bytes(binary.read_bytes()[:100])
    assert python("-c", STEP).stdout == "40.0 [0, 0]\n"


def test_kernels_work_with_no_cache_and_on_a_processor_without_vector_extensions(folder):
    (folder / "kernels").write_text("a file in the way")
    assert python("-c", STEP, NUMBA_CPU_NAME="generic").stdout == "40.0 [0, 0]\n"


def test_a_step_needs_no_package_that_torch_triton_and_numba_do_not_bring():
    absent = (
        "import sys; sys.modules.update(dict.fromkeys(['cloudpickle', 'platformdirs', 'rich']))"
    )
    assert python("-c", absent + STEP).stdout.startswith("40.0")


CROWD = """
import torch, symstep
from symstep.runtime.backends.numba import launcher
def train(rank):
    p = torch.zeros(100)
    p.grad = torch.ones(100)
    symstep.optim.SGD([p], lr=2).step()
    assert p.eq(-2).all()
torch.multiprocessing.start_processes(train, nprocs=8, start_method="fork")
train(0)
"""


def test_eight_processes_fill_one_empty_cache(tmp_path):
    python("-c", CROWD, SYMSTEP_CACHE_DIR=str(tmp_path), OMP_NUM_THREADS="1")
    assert len(list(tmp_path.glob("kernels/*.json"))) == 1


def test_a_full_cache_folder_is_done_without(tmp_path, monkeypatch):
    def full(*args, **keywords):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setenv("SYMSTEP_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(Path, "write_text", full)
    p = torch.zeros(3)
    p.grad = torch.ones(3)
    symstep.Optimizer([p], symstep.rule(lambda w, g, s: w - 17 * g)).step()
    assert p.eq(-17).all()
    assert not list(tmp_path.glob("kernels/*"))
