"""`symstep list` and `symstep show`."""

import argparse
import os
from typing import Any

from symstep.codegen.compiler import program_of
from symstep.codegen.formats import STORED_AS
from symstep.codegen.program import Program
from symstep.codegen.source import render
from symstep.rules import CATALOGUE
from symstep.rules.language.rule import EXAMPLE_SHAPE
from symstep.workbench.algorithm import latex

from .lookup import add_rule_arguments, find_rule

FORMS = ("equations", "latex", "ir", "triton", "numba", "torch", "ptx")


def add_commands(commands: Any) -> None:
    commands.add_parser("list", help="list the catalogue").set_defaults(run=_list)
    show = commands.add_parser("show", help="print a rule, or what it compiles to")
    add_rule_arguments(show)
    show.add_argument("--as", dest="form", choices=FORMS, default="equations")
    show.add_argument("--arch", default="sm_90", help="for ptx: sm_90, or gfx942 for AMD assembly")
    show.add_argument("--dtype", choices=STORED_AS, default="float32", help="of the parameters")
    show.add_argument("--shape", type=int, nargs="*", help="of a parameter")
    show.set_defaults(run=_show)


def _list(options: argparse.Namespace) -> None:
    width = max(map(len, CATALOGUE))
    for name, rule in CATALOGUE.items():
        summary = (rule.__doc__ or "").partition("\n")[0]
        print(f"{name:{width}}  {summary}")


def _show(options: argparse.Namespace) -> None:
    rule, settings, shape = find_rule(options.rule), dict(options.settings), options.shape
    if options.form == "latex":
        print(latex(rule, shape=shape, **settings), end="")
        return
    if shape is None:
        trace = rule.example(**{k: v for k, v in settings.items() if k in rule.keywords})
        shape = trace.shape or EXAMPLE_SHAPE
        shape = shape if trace.fits(shape) else shape[:1] * (trace.rank or 0)
    program = program_of(rule, dtype=options.dtype, shape=shape, **settings)
    if options.form == "equations":
        print(*program.equations, sep="\n")
    elif options.form == "ptx":
        print(_assembly(program, options.arch))
    else:
        print(render(program, options.form).text, end="")


def _assembly(program: Program, arch: str) -> str:
    os.environ.pop("TRITON_INTERPRET", None)
    try:
        from symstep.runtime.triton_compiler import compile_program, target_named
    except ModuleNotFoundError:
        raise ValueError("--as ptx needs Triton, which is available on Linux.") from None
    target = target_named(arch)
    form = "ptx" if target.backend == "cuda" else "amdgcn"
    return "\n".join(kernel.asm[form] for kernel in compile_program(program, target) if kernel)
