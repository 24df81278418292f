"""Copy from a module's source only the definitions that some code needs."""

import ast
import re
import sys
from collections.abc import Iterable
from typing import NamedTuple


class Excerpt(NamedTuple):
    imports: list[str]
    definitions: list[str]


def names_read(code: str | ast.AST) -> set[str]:
    nodes = ast.walk(ast.parse(code) if isinstance(code, str) else code)
    return {n.id for n in nodes if isinstance(n, ast.Name) and isinstance(n.ctx, ast.Load)}


def names_defined(statement: ast.AST) -> set[str]:
    match statement:
        case ast.FunctionDef() | ast.ClassDef():
            return {statement.name}
        case ast.Import() | ast.ImportFrom():
            return {alias.asname or alias.name.partition(".")[0] for alias in statement.names}
        case ast.Name(ctx=ast.Store()):
            return {statement.id}
    return set().union(*map(names_defined, ast.iter_child_nodes(statement)))


def excerpt(source: str, wanted: Iterable[str]) -> Excerpt:
    """The definitions of the wanted names and all that they use, in the source's order."""
    statements, needed = ast.parse(source).body, set(wanted)
    kept: list[ast.stmt] = []
    while fresh := [s for s in statements if s not in kept and names_defined(s) & needed]:
        kept += fresh
        needed = needed.union(*map(_globals_read, fresh))
    result, lines = Excerpt([], []), source.splitlines()
    for statement in (s for s in statements if s in kept):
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


def _globals_read(statement: ast.stmt) -> set[str]:
    nodes = list(ast.walk(statement)) if isinstance(statement, ast.FunctionDef) else []
    local = {node.arg for node in nodes if isinstance(node, ast.arg)}
    local |= {n.id for n in nodes if isinstance(n, ast.Name) and isinstance(n.ctx, ast.Store)}
    return names_read(statement) - local
