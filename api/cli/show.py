"""`symstep list`, `show` and `explain`."""

import argparse
import os
from typing import Any

from symstep.codegen.compiler import program_of
from symstep.codegen.formats import STATE_FORMATS, WEIGHT_FORMATS
from symstep.codegen.formats.floats import STORED_AS
from symstep.codegen.launch_config import DEFAULT_CONFIGS
from symstep.codegen.program import Program
from symstep.codegen.render import render
from symstep.rules import CATALOGUE
from symstep.rules.language import Rule
from symstep.rules.language.variants import EXAMPLE_SHAPE
from symstep.workbench.algorithm import latex
from symstep.workbench.explanation import explain

from .arguments import add_rule_arguments, find_rule

FORMS = ("equations", "latex", *DEFAULT_CONFIGS, "ptx")


def add_commands(commands: Any) -> None:
    commands.add_parser("list", help="list the catalogue").set_defaults(run=_list)
    show = commands.add_parser("show", help="print a rule, or what it compiles to")
    add_rule_arguments(show)
    show.add_argument("--as", dest="form", choices=FORMS, default="equations")
    show.add_argument("--arch", default="sm_90", help="for ptx: sm_90, or gfx942 for AMD assembly")
    show.set_defaults(run=_show)
    costs = commands.add_parser("explain", help="say what a rule costs, and what it allows")
    add_rule_arguments(costs)
    costs.set_defaults(run=_explain)
    for add in (show.add_argument, costs.add_argument):
        add("--dtype", choices=STORED_AS, default="float32", help="of the parameters")
        add("--shape", type=int, nargs="*", help="of a parameter")
        add("--state-format", choices=STATE_FORMATS, default="float32")
        add("--weight-format", choices=WEIGHT_FORMATS, default="stochastic")


def _list(options: argparse.Namespace) -> None:
    width = max(map(len, CATALOGUE))
    for name, rule in CATALOGUE.items():
        summary = (rule.__doc__ or "").partition("\n")[0]
        print(f"{name:{width}}  {summary}")


def _explain(options: argparse.Namespace) -> None:
    rule = find_rule(options.rule)
    print(explain(rule, **_settings(rule, options)))


def _settings(rule: Rule, options: argparse.Namespace) -> dict[str, Any]:
    settings, shape = dict(options.settings), options.shape
    if shape is None:
        trace = rule.example(**{k: v for k, v in settings.items() if k in rule.keywords})
        shape = trace.shape or EXAMPLE_SHAPE
        shape = shape if trace.fits(shape) else shape[:1] * (trace.rank or 0)
    storage = {name: vars(options)[name] for name in ("dtype", "state_format", "weight_format")}
    return storage | {"shape": shape} | settings


def _show(options: argparse.Namespace) -> None:
    rule = find_rule(options.rule)
    if options.form == "latex":
        print(latex(rule, shape=options.shape, **dict(options.settings)), end="")
        return
    program = program_of(rule, **_settings(rule, options))
    if options.form == "equations":
        print(*program.equations, sep="\n")
    elif options.form == "ptx":
        print(_assembly(program, options.arch))
    else:
        print(render(program, options.form).text, end="")


def _assembly(program: Program, arch: str) -> str:
    os.environ.pop("TRITON_INTERPRET", None)
    try:
        from symstep.runtime.backends.triton.compiler import compile_kernels, target_named
    except ModuleNotFoundError:
        raise ValueError("--as ptx needs Triton, which is available on Linux.") from None
    target = target_named(arch)
    form = "ptx" if target.backend == "cuda" else "amdgcn"
    kernels = compile_kernels(program, DEFAULT_CONFIGS["triton"], target)
    return "\n".join(kernel.asm[form] for kernel in kernels if kernel)
