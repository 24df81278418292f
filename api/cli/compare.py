"""`symstep compare`."""

import argparse
import traceback
from pathlib import Path
from typing import Any

from .arguments import RULE_HELP, add_settings_argument, find_function, find_rule

_PASSED_ON = ("lr", "steps", "start", "seed", "backend")


def add_commands(commands: Any) -> None:
    command = commands.add_parser("compare", help="race rules over a sweep of learning rates")
    command.add_argument("rules", metavar="RULE", nargs="+", help=RULE_HELP)
    command.add_argument(
        "--problem",
        default="rosenbrock",
        help="rosenbrock (the default), beale, ravine, text, or file.py:name",
    )
    command.add_argument("--lr", type=float, nargs="+", help="by default nine, from 1e-4 to 1")
    command.add_argument("--steps", type=int, help="for each run; 300 by default")
    command.add_argument("--start", type=float, nargs=2, metavar=("X", "Y"), help="on a surface")
    command.add_argument("--seed", type=int)
    command.add_argument("--backend", help="as for the optimizer")
    command.add_argument("--plot", type=Path, metavar="FILE", help="a .png, .pdf or .svg to write")
    add_settings_argument(command)
    command.set_defaults(run=_compare)


def _compare(options: argparse.Namespace) -> None:
    found = {reference: find_rule(reference) for reference in options.rules}
    names = [rule.name for rule in found.values()]
    rules = {r.name if names.count(r.name) == 1 else key: r for key, r in found.items()}
    is_file = ":" in options.problem or options.problem.endswith(".py")
    problem = find_function(options.problem) if is_file else options.problem
    given = {name: value for name in _PASSED_ON if (value := getattr(options, name)) is not None}

    # These import torch, which the other commands and a mistyped name should not wait for.
    from rich.console import Console

    from symstep.workbench.compare.sweep import compare

    if options.plot:
        _require_drawable(options.plot)
    try:
        comparison = compare(rules, problem, **dict(options.settings) | given)
        Console().print(comparison)
        if options.plot:
            comparison.plot(options.plot)
            print(f"Wrote {options.plot}")
    except Exception as error:
        file = Path(options.problem.rpartition(":")[0])
        frames = traceback.extract_tb(error.__traceback__)
        for frame in reversed([f for f in frames if Path(f.filename) == file]):
            place = f"{file}:{frame.lineno}"
            raise ValueError(f"{place} fails: {type(error).__name__}: {error}") from None
        if isinstance(error, OSError):
            raise ValueError(str(error)) from None
        raise


def _require_drawable(file: Path) -> None:
    """Refuse now what would otherwise fail after all the runs."""
    from symstep.workbench.compare.sweep import require_matplotlib

    try:
        require_matplotlib()
    except ModuleNotFoundError as error:
        raise ValueError(str(error)) from None
    if file.suffix.lower() not in (".png", ".pdf", ".svg"):
        raise ValueError(f"--plot writes a .png, .pdf or .svg file, not {file}.")
    if not file.parent.is_dir():
        raise ValueError(f"There is no folder {file.parent}.")
