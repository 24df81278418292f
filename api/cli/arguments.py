"""The arguments that commands share: a rule, its settings and shapes."""

import argparse
import ast
import runpy
import sys
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, TypeVar

from symstep.rules import CATALOGUE
from symstep.rules.language import Rule, RuleError
from symstep.rules.language.errors import raised_at, suggestion_or_list

Found = TypeVar("Found")

_MODULE = "symstep_user_file"
RULE_HELP = "a catalogue name, or file.py:name"


def add_rule_arguments(command: argparse.ArgumentParser) -> None:
    command.add_argument("rule", metavar="RULE", help=RULE_HELP)
    add_settings_argument(command)


def add_settings_argument(command: argparse.ArgumentParser) -> None:
    command.add_argument(
        "--set",
        dest="settings",
        metavar="NAME=VALUE",
        type=_setting,
        action="append",
        default=[],
        help="a keyword of the rule, such as momentum=0.9; may be repeated",
    )


def add_shapes_argument(command: argparse.ArgumentParser, about: str) -> None:
    about += "; may be repeated"
    command.add_argument("--shape", dest="shapes", type=int, nargs="*", action="append", help=about)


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
    if not colon:
        return _pick(name.lower(), CATALOGUE, "The catalogue has no rule")
    rules = {k: v for k, v in _names_in(Path(file)).items() if isinstance(v, Rule)}
    return _pick(name, rules, f"{file} has no rule")


def find_function(reference: str) -> Callable[..., Any]:
    """The function that `file.py:name` names."""
    file, _, name = reference.rpartition(":")
    if not file:
        raise ValueError(f"Name the function too, as in {reference}:my_problem.")
    names = _names_in(Path(file))
    own = {k: v for k, v in names.items() if getattr(v, "__module__", None) == _MODULE or k == name}
    return _pick(name, {k: v for k, v in own.items() if callable(v)}, f"{file} has no function")


def _pick(name: str, known: Mapping[str, Found], lack: str) -> Found:
    if name not in known:
        raise ValueError(f"{lack} {name!r}.{suggestion_or_list(name, known)}")
    return known[name]


def _names_in(file: Path) -> dict[str, Any]:
    if not file.is_file():
        raise ValueError(f"There is no file {file}.")
    sys.path.insert(0, str(file.parent))  # As when the file is run, so that it finds its siblings.
    try:
        return runpy.run_path(str(file), run_name=_MODULE)
    except RuleError:
        raise
    except (Exception, SystemExit) as error:
        place = raised_at(error)
        where = file if place is None or place.file == __file__ else place
        raise ValueError(f"{where} fails to import: {type(error).__name__}: {error}") from None
