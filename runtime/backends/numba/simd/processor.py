"""The processor that Numba compiles for, which NUMBA_CPU_NAME can set apart from the host's."""

from functools import cache
from typing import NamedTuple

from numba.core.registry import cpu_target


class Processor(NamedTuple):
    triple: str
    name: str
    features: tuple[str, ...]
    """In LLVM's spelling, such as "+avx2"."""


@cache
def processor() -> Processor:
    triple, name, features = cpu_target.target_context.codegen().magic_tuple()
    return Processor(triple, name, tuple(features.split(",")))
