"""`symstep diff`."""

import argparse
from typing import Any

from symstep.workbench.difference import difference

from .arguments import RULE_HELP, add_settings_argument, find_rule


def add_commands(commands: Any) -> None:
    diff = commands.add_parser("diff", help="print what differs between two rules")
    diff.add_argument("rules", metavar="RULE", nargs=2, help=RULE_HELP)
    add_settings_argument(diff)
    diff.add_argument("--as", dest="form", choices=("equations", "latex"), default="equations")
    diff.add_argument("--shape", type=int, nargs="*", help="of a parameter")
    diff.set_defaults(run=_diff)


def _diff(options: argparse.Namespace) -> None:
    a, b = map(find_rule, options.rules)
    found = difference(a, b, shape=options.shape, **dict(options.settings))
    print(found.latex() if options.form == "latex" else found)
