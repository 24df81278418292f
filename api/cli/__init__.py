"""The `symstep` command."""

import argparse
import sys
from collections.abc import Sequence

from . import show


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="symstep", description="Optimizers from equations.")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    show.add_commands(commands)
    options = parser.parse_args(arguments)
    try:
        options.run(options)
    except (ValueError, TypeError) as error:
        print(f"symstep: {error}", file=sys.stderr)
        return 2
    return 0
