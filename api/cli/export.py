"""`symstep export`."""

import argparse
from pathlib import Path
from typing import Any

from .arguments import add_rule_arguments, add_shapes_argument, find_rule


def add_commands(commands: Any) -> None:
    command = commands.add_parser("export", help="write a rule as a file that needs only torch")
    add_rule_arguments(command)
    command.add_argument("-o", "--output", type=Path, metavar="FILE", help="default: print it")
    command.add_argument("--backend", choices=("torch", "triton"), default="torch")
    command.add_argument("--dtype", help="for triton: of the parameters; default: float32")
    add_shapes_argument(command, "of a parameter, for a rule that depends on sizes")
    command.set_defaults(run=_export)


def _export(options: argparse.Namespace) -> None:
    rule, output = find_rule(options.rule), options.output
    source = Path(options.rule.rpartition(":")[0])
    if output and output.is_file() and output.samefile(source):
        raise ValueError(f"{output} holds the rule itself. Name another file.")
    from symstep.workbench.export.writer import export

    choices = {"backend": options.backend, "shapes": options.shapes or (), "dtype": options.dtype}
    try:
        text = export(rule, output, **choices, **dict(options.settings))
    except OSError as error:
        raise ValueError(f"Cannot write {output}: {error.strerror}.") from None
    if output is None:
        print(text, end="")
