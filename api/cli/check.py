"""`symstep check`."""

import argparse
import os
from typing import Any

from symstep.codegen.launch_config import BACKENDS

from .arguments import add_rule_arguments, add_shapes_argument, find_rule


def add_commands(commands: Any) -> None:
    command = commands.add_parser("check", help="look for NaN, infinity and lost digits")
    add_rule_arguments(command)
    command.add_argument(
        "--backend",
        dest="backends",
        choices=BACKENDS,
        action="append",
        help="may be repeated; default: all",
    )
    add_shapes_argument(command, "of a small parameter")
    command.set_defaults(run=_check)


def _check(options: argparse.Namespace) -> int:
    rule = find_rule(options.rule)
    import torch

    if not torch.cuda.is_available():
        os.environ.setdefault("TRITON_INTERPRET", "1")
    from symstep.workbench.check.stress import check

    report = check(rule, backends=options.backends, shapes=options.shapes, **dict(options.settings))
    print(report)
    return 0 if report else 1
