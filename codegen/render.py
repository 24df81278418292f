"""Lay a program's listings out as source text."""

import re
from functools import cache
from importlib.resources import files
from typing import NamedTuple

import jinja2

from .backends import DIALECTS
from .emit.dialect import Dialect
from .emit.listing import Listing, list_stage
from .emit.naming import identifier
from .ir import GRADIENT, QUANT_BLOCK, ROWS, WEIGHT, Fold, Scope
from .launch_config import DEFAULT_CONFIGS, LaunchConfig
from .program import Exchange, Program
from .tables import TABLES

_FOLD_HELPERS = ("partial", "finish", "along", "parts")
_NOUNS = {
    Scope.TENSOR: "scalars",
    Scope.AXIS: "axes",
    Scope.ELEMENT: "elements",
    Scope.MATRIX: "matrices",
}


class Source(NamedTuple):
    text: str
    kernels: list[str]
    """The function for each of `Program.kernels`."""


def render(
    program: Program,
    backend: str,
    config: LaunchConfig | None = None,
    dialect: Dialect | None = None,
) -> Source:
    """A module with a function for each kernel. The sizes and dialect default to the back end's."""
    dialect, config = dialect or DIALECTS[backend], config or DEFAULT_CONFIGS[backend]
    template, words = _template(backend)
    prefix = identifier(program.name)
    kernels = [
        f"{prefix}_{_NOUNS[s.scope]}_{number}" for number, s in enumerate(program.kernels, 1)
    ]
    reserved = {*words, *TABLES, *kernels, *(f"{name}_block" for name in kernels)}
    names = iter(kernels)
    stages: list[Listing | Exchange] = []
    for stage in program.stages:
        if isinstance(stage, Exchange):
            stages.append(stage)
            continue
        spelling = dialect.for_stage(stage, program) if dialect.for_stage else dialect
        if stage.scope is Scope.MATRIX and backend not in ("torch", "ir"):
            spelling = DIALECTS["torch"]
        stages.append(list_stage(program, stage, next(names), spelling, config, reserved))
    text = template.render(
        program=program,
        stages=stages,
        listings=[stage for stage in stages if isinstance(stage, Listing)],
        tables=", ".join(TABLES),
        columns=program.columns,
        block=config.block,
        dialect=dialect,
    )
    return Source(text, kernels)


@cache
def _environment() -> jinja2.Environment:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("symstep.codegen.backends", ""),
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
    )
    environment.filters["comment"] = _comment
    environment.globals.update(WEIGHT=WEIGHT, GRADIENT=GRADIENT, ROWS=ROWS, QUANT_BLOCK=QUANT_BLOCK)
    return environment


@cache
def _template(backend: str) -> tuple[jinja2.Template, frozenset[str]]:
    """The template, and the words that its own code uses, which a rule's names must avoid."""
    folder = files("symstep.codegen.backends")
    parts = [f for f in (folder / backend).iterdir() if f.name.endswith(".j2")]
    parts.append(folder / "torch" / "matrices.j2")
    text = "\n".join(part.read_text(encoding="utf-8") for part in parts)
    code = re.sub(r'\{\{.*?\}\}|\{%.*?%\}|#.*|""".*?"""', " ", text)
    words = frozenset(re.findall(r"(?<![.\w])[A-Za-z]\w*", code))
    words |= {"float", *(f"{use}_{fold}" for use in _FOLD_HELPERS for fold in Fold)}
    return _environment().get_template(f"{backend}/module.j2"), words


def _comment(text: str) -> str:
    """Make a user's text safe inside a comment: one line, ASCII, and no encoding declaration."""
    return re.sub(r"coding(?=[:=])", "coding ", text.encode("unicode_escape").decode("ascii"))
