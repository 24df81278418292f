"""The `symstep` command."""

import argparse
import pkgutil
import sys
from collections.abc import Sequence
from importlib import import_module

from symstep import __version__


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="symstep", description="Optimizers from equations.")
    parser.add_argument("--version", action="version", version=f"symstep {__version__}")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    for found in pkgutil.iter_modules(__path__):
        module = import_module(f"{__name__}.{found.name}")
        if hasattr(module, "add_commands"):
            module.add_commands(commands)
    options = parser.parse_args(arguments)
    try:
        return options.run(options) or 0
    except (ValueError, TypeError) as error:
        print(f"symstep: {error}", file=sys.stderr)
        return 2
