"""Lay a program's listings out as source text."""

import re
from functools import cache
from importlib.resources import files
from typing import NamedTuple

import jinja2

from .dialects import DIALECTS, dialect_for
from .ir import GRADIENT, GROUP_SIZE, ROWS, WEIGHT, Fold, Scope
from .listing import Listing, list_stage
from .naming import identifier
from .program import TABLES, Exchange, Program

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


def render(program: Program, backend: str) -> Source:
    dialect = DIALECTS[backend]
    template, words = _template(dialect.template)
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
        else:
            spelling = dialect_for(stage, program, dialect)
            stages.append(list_stage(program, stage, next(names), spelling, reserved))
    text = template.render(
        program=program,
        stages=stages,
        listings=[stage for stage in stages if isinstance(stage, Listing)],
        tables=", ".join(TABLES),
        block=dialect.block,
    )
    return Source(text, kernels)


@cache
def _environment() -> jinja2.Environment:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__ or ""),
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
    )
    environment.filters["comment"] = _comment
    environment.globals.update(WEIGHT=WEIGHT, GRADIENT=GRADIENT, ROWS=ROWS, GROUP_SIZE=GROUP_SIZE)
    return environment


@cache
def _template(name: str) -> tuple[jinja2.Template, frozenset[str]]:
    """The template, and the words that its own code uses, which a rule's names must avoid."""
    stems = name.partition(".")[0], "matrices"
    parts = (f for f in (files(__package__) / "templates").iterdir() if f.name.startswith(stems))
    text = "\n".join(part.read_text(encoding="utf-8") for part in parts)
    code = re.sub(r'\{\{.*?\}\}|\{%.*?%\}|#.*|""".*?"""', " ", text)
    words = frozenset(re.findall(r"(?<![.\w])[A-Za-z]\w*", code))
    words |= {"float", *(f"{use}_{fold}" for use in _FOLD_HELPERS for fold in Fold)}
    return _environment().get_template(name), words


def _comment(text: str) -> str:
    """Make a user's text safe inside a comment: one line, ASCII, and no encoding declaration."""
    return re.sub(r"coding(?=[:=])", "coding ", text.encode("unicode_escape").decode("ascii"))
