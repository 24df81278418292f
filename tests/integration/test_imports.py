"""No import cycle, among modules or folders, not even inside a function or for type checkers."""

import ast
import tomllib
from collections import defaultdict
from graphlib import CycleError, TopologicalSorter
from importlib.util import resolve_name

import pytest
from support import ROOT


def sources():
    """Each module's text, by the parts of its name. A package's own module is `__init__`."""
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())
    return {
        (*package.split("."), *file.relative_to(ROOT / folder).with_suffix("").parts): (
            file.read_text(encoding="utf-8")
        )
        for package, folder in project["tool"]["setuptools"]["package-dir"].items()
        for file in (ROOT / folder).rglob("*.py")
    }


def imported_by(module, texts):
    for node in ast.walk(ast.parse(texts[module])):
        if isinstance(node, ast.Import | ast.ImportFrom):
            relative = "." * getattr(node, "level", 0) + (getattr(node, "module", None) or "")
            start = resolve_name(relative, ".".join(module[:-1])).split(".") if relative else []
            for alias in node.names:
                name = (*start, *alias.name.split("."))
                candidates = name, (*name, "__init__"), name[:-1], (*name[:-1], "__init__")
                yield from [found for found in candidates if found in texts][:1]


def cycles(texts):
    """Within each folder, its modules and subfolders must have an order.

    That covers cycles of modules too, as each shows in the deepest folder that holds all of it.
    """
    graphs = defaultdict(lambda: defaultdict(set))
    for module in texts:
        for other in set(imported_by(module, texts)) - {module}:
            depth = [a == b for a, b in zip(module, other, strict=False)].index(False)
            graphs[module[:depth]][module[depth]].add(other[depth])
    for folder, graph in graphs.items():
        try:
            TopologicalSorter(graph).prepare()
        except CycleError as error:
            yield f"in {'.'.join(folder)}: {' imports '.join(reversed(error.args[1]))}"


def test_the_package_has_no_import_cycle():
    assert list(cycles(sources())) == []


@pytest.mark.parametrize(
    "files",
    [
        {"p.a": "import p.b", "p.b": "def f():\n    from . import a"},
        {"p.a": "from .b import x", "p.b": "if TYPE_CHECKING:\n    from p.a import X"},
        {"p.x.a": "from ..y import c", "p.x.b": "", "p.y.c": "", "p.y.d": "import p.x.b"},
        {"p.x.__init__": "from .a import f", "p.x.a": "from p.x import g"},
    ],
    ids=["in a function", "for type checkers", "between folders only", "through a package"],
)
def test_a_cycle_is_found(files):
    assert len(list(cycles({tuple(name.split(".")): text for name, text in files.items()}))) == 1
