"""Compile a program's Triton kernels for a target. This needs no GPU."""

import re
import subprocess
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache as once
from pathlib import Path
from types import ModuleType
from typing import Any

import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

from symstep.codegen.ir import DType, Scope
from symstep.codegen.launch_config import LaunchConfig
from symstep.codegen.program import Program
from symstep.codegen.render import render
from symstep.codegen.tables import TABLES
from symstep.runtime.backends import cache
from symstep.runtime.internals import load_triton_kernel

from . import library

_POINTERS = {DType.I64: "*i64", DType.F64: "*fp64"}
_SIGNATURE = {name: _POINTERS[table.dtype] for name, table in TABLES.items()}

# Fusing multiplies into adds, or flushing subnormals, would make the bits depend on the code path.
_OPTIONS = {"enable_fp_fusion": False, "enable_reflect_ftz": False}
_HELPERS = cache.digest([Path(library.__file__), Path(__file__)])


def target_named(arch: str) -> GPUTarget:
    if re.fullmatch(r"sm_(80|86|87|89|90|1[0-2]\d)", arch):
        return GPUTarget("cuda", int(arch[3:]), 32)
    if re.fullmatch(r"gfx[0-9a-f]{3,4}", arch):
        return GPUTarget("hip", arch, 64 if arch.startswith("gfx9") else 32)
    raise ValueError(f"Name an architecture from sm_80 on, or one such as gfx942, not {arch!r}.")


def current_target() -> GPUTarget:
    _start_driver()
    return triton.runtime.driver.active.get_current_target()


def compile_kernels(
    program: Program, config: LaunchConfig, target: GPUTarget, device: Any = None
) -> list[Any]:
    """A kernel for each fused stage, loaded onto the current device if one is named."""
    if library.INTERPRETING:
        raise ValueError("Triton cannot compile for a GPU while TRITON_INTERPRET is set.")
    source = render(program, "triton", config)

    def build(module: ModuleType, folder: Path | None) -> list[Any]:
        kernels: list[Any] = []
        with _binaries_in(folder):
            for name, stage in zip(source.kernels, program.kernels, strict=True):
                if stage.scope is Scope.MATRIX:
                    kernels.append(None)
                    continue
                options = {"num_warps": config.warps(stage, target.warp_size), **_OPTIONS}
                function = ASTSource(getattr(module, name), _SIGNATURE)
                kernels.append(triton.compile(function, target, options))
                if device is not None:
                    with _needing_a_c_compiler():
                        load_triton_kernel(kernels[-1])
        return kernels

    return cache.load(_key(source.text, repr(target), config), build, device)


def interpret_kernels(program: Program, config: LaunchConfig) -> list[Any]:
    source = render(program, "triton", config)
    module = cache.load(_key(source.text, "interpreter", config), lambda module, folder: module)
    return [getattr(module, name) for name in source.kernels]


def _key(source: str, target: str, config: LaunchConfig | None = None) -> cache.Key:
    return cache.Key(source, _HELPERS, f"triton {triton.__version__}", target, repr(config))


@once
def _start_driver() -> None:
    """Triton compiles a helper on first use, which needs a folder even if `~` is read-only."""

    def start(module: ModuleType, folder: Path | None) -> None:
        with _binaries_in(folder), _needing_a_c_compiler():
            triton.runtime.driver.active.get_current_target()

    cache.load(_key("", "driver"), start)


@contextmanager
def _needing_a_c_compiler() -> Iterator[None]:
    try:
        yield
    except (RuntimeError, FileNotFoundError, subprocess.CalledProcessError) as error:
        if isinstance(error, RuntimeError) and "C compiler" not in str(error):
            raise
        raise RuntimeError(
            "Triton could not build its launcher, which needs a C compiler and Python's headers. "
            "Install them (on Debian or Ubuntu: `apt install gcc python3-dev`), or name a compiler "
            f'in CC. Without one, pass backend="torch". The cause: {error}'
        ) from error


@contextmanager
def _binaries_in(folder: Path | None) -> Iterator[None]:
    with triton.knobs.cache.scope():
        if folder:
            triton.knobs.cache.dir = str(folder)
            yield
        else:
            with tempfile.TemporaryDirectory() as triton.knobs.cache.dir:
                yield
