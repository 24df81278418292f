"""Copy from a module's source only the definitions that some code needs."""

import ast
import re
import symtable
import sys
from collections.abc import Iterable
from typing import NamedTuple


class Excerpt(NamedTuple):
    imports: list[str]
    definitions: list[str]


def names_read(code: str) -> set[str]:
    """The global names that some code reads."""
    tables, names = [symtable.symtable(code, "", "exec")], set[str]()
    while tables:
        tables += (table := tables.pop()).get_children()
        names |= {s.get_name() for s in table.get_symbols() if s.is_global() and s.is_referenced()}
    return names


def names_defined(code: str) -> set[str]:
    """The global names that some code defines or imports."""
    symbols = symtable.symtable(code, "", "exec").get_symbols()
    return {s.get_name() for s in symbols if s.is_assigned() or s.is_imported()}


def excerpt(source: str, wanted: Iterable[str]) -> Excerpt:
    """The definitions of the wanted names and all that they use, in the source's order."""
    code, needed = {s: ast.unparse(s) for s in ast.parse(source).body}, set(wanted)
    kept: list[ast.stmt] = []
    while fresh := [s for s in code if s not in kept and names_defined(code[s]) & needed]:
        kept += fresh
        needed = needed.union(*(names_read(code[s]) for s in fresh))
    result, lines = Excerpt([], []), source.splitlines()
    for statement in (s for s in code if s in kept):
        if isinstance(statement, ast.Import | ast.ImportFrom):
            statement.names = [a for a in statement.names if (a.asname or a.name) in needed]
            result.imports.append(ast.unparse(statement))
        else:
            first = min(x.lineno for x in [statement, *getattr(statement, "decorator_list", ())])
            while first > 1 and lines[first - 2].startswith("#"):
                first -= 1
            text = "\n".join(lines[first - 1 : statement.end_lineno])
            result.definitions.append(re.sub(r"  # (type: ignore|noqa).*", "", text))
    return result


def import_block(imports: Iterable[str]) -> str:
    """The standard library's imports, and then the others, each module once."""
    plain: set[str] = set()
    members: dict[str, set[str]] = {}
    for line in imports:
        if found := re.fullmatch(r"from (\S+) import (.*)", line):
            members.setdefault(found[1], set()).update(found[2].split(", "))
        else:
            plain.add(line)
    lines = sorted(plain)
    lines += [f"from {m} import {', '.join(sorted(members[m]))}" for m in sorted(members)]
    standard = [x for x in lines if re.split(r"[ .]", x)[1] in sys.stdlib_module_names]
    sections = standard, [line for line in lines if line not in standard]
    return "\n\n".join("\n".join(section) for section in sections if section)
