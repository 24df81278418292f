"""Lay a program's listings out as source text."""

import re
from functools import cache
from importlib.resources import files
from typing import NamedTuple

import jinja2

from .dialects import DIALECTS
from .ir import HEADER, TABLES, Exchange, Fold, Program, Scope
from .listing import Listing, list_stage
from .naming import identifier


class Source(NamedTuple):
    text: str
    kernels: list[str]
    """The function for each of `Program.kernels`."""


def render(program: Program, backend: str) -> Source:
    dialect = DIALECTS[backend]
    template, words = _template(dialect.template)
    prefix = identifier(program.name)
    kernels = [
        f"{prefix}_{'elements' if stage.scope is Scope.ELEMENT else 'scalars'}_{number}"
        for number, stage in enumerate(program.kernels, 1)
    ]
    reserved = {*words, *TABLES, *kernels, *(f"{name}_block" for name in kernels)}
    names = iter(kernels)
    stages: list[Listing | Exchange] = [
        stage
        if isinstance(stage, Exchange)
        else list_stage(program, stage, next(names), dialect, reserved)
        for stage in program.stages
    ]
    text = template.render(
        program=program,
        stages=stages,
        listings=[stage for stage in stages if isinstance(stage, Listing)],
        tables=", ".join(TABLES),
        header={name: column for column, name in enumerate(HEADER)},
        row_width=len(HEADER) + len(program.addresses),
        block=dialect.block,
    )
    return Source(text, kernels)


@cache
def _template(name: str) -> tuple[jinja2.Template, frozenset[str]]:
    """The template, and the words that its own code uses, which a rule's names must avoid."""
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__ or ""),
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
    )
    environment.filters["comment"] = _comment
    text = (files(__package__) / "templates" / name).read_text(encoding="utf-8")
    code = re.sub(r'\{\{.*?\}\}|\{%.*?%\}|#.*|""".*?"""', " ", text)
    words = frozenset(re.findall(r"(?<![.\w])[A-Za-z]\w*", code))
    words |= {"float", *(f"{half}_{fold}" for half in ("partial", "finish") for fold in Fold)}
    return environment.get_template(name), words


def _comment(text: str) -> str:
    """Make a user's text safe inside a comment: one line, ASCII, and no encoding declaration."""
    return re.sub(r"coding(?=[:=])", "coding ", text.encode("unicode_escape").decode("ascii"))
