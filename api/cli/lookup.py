"""Find the rule that a command names, and the settings given for it."""

import argparse
import ast
import runpy
import sys
from pathlib import Path
from typing import Any

from symstep.rules import CATALOGUE
from symstep.rules.language import Rule, RuleError
from symstep.rules.language.errors import raised_at, suggestion


def add_rule_arguments(command: argparse.ArgumentParser) -> None:
    command.add_argument("rule", metavar="RULE", help="a catalogue name, or file.py:name")
    command.add_argument(
        "--set",
        dest="settings",
        metavar="NAME=VALUE",
        type=_setting,
        action="append",
        default=[],
        help="a keyword of the rule, such as momentum=0.9; may be repeated",
    )


def _setting(text: str) -> tuple[str, Any]:
    name, equals, value = text.partition("=")
    if not equals:
        raise argparse.ArgumentTypeError(f"expected NAME=VALUE, got {text!r}")
    try:
        return name, ast.literal_eval({"true": "True", "false": "False"}.get(value, value))
    except (ValueError, SyntaxError):
        return name, value


def find_rule(reference: str) -> Rule:
    file, colon, name = reference.rpartition(":")
    if reference.endswith(".py"):
        raise ValueError(f"Name the rule too, as in {reference}:my_rule.")
    rules = _rules_in(Path(file)) if colon else CATALOGUE
    name = name if colon else name.lower()
    if name not in rules:
        raise ValueError(
            f"{file or 'The catalogue'} has no rule {name!r}."
            + (suggestion(name, rules) or f" It has: {', '.join(rules) or 'none'}.")
        )
    return rules[name]


def _rules_in(file: Path) -> dict[str, Rule]:
    if not file.is_file():
        raise ValueError(f"There is no file {file}.")
    sys.path.insert(0, str(file.parent))  # As when the file is run, so that it finds its siblings.
    try:
        names = runpy.run_path(str(file), run_name="symstep_user_file")
    except RuleError:
        raise
    except (Exception, SystemExit) as error:
        place = raised_at(error)
        where = file if place is None or place.file == __file__ else place
        raise ValueError(f"{where} fails to import: {type(error).__name__}: {error}") from None
    return {name: value for name, value in names.items() if isinstance(value, Rule)}
