"""A program's stages as torch functions."""

from functools import lru_cache
from typing import Any

from symstep.codegen.emit.dialect import Dialect
from symstep.codegen.program import Program
from symstep.codegen.render import render
from symstep.runtime.backends import cache


@lru_cache(maxsize=256)
def in_torch(program: Program, dialect: Dialect | None = None) -> list[Any]:
    source = render(program, "torch", dialect=dialect)
    module = cache.load(cache.Key(source.text, "", "", "torch"), lambda module, folder: module)
    return [getattr(module, name) for name in source.kernels]
