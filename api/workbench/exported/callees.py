"""Carry the functions that a rule passes to `call` over into an exported file."""

import ast
import builtins
import inspect
import symtable
import sys
import textwrap
from collections.abc import Iterable, Iterator
from types import FunctionType, ModuleType
from typing import Any

import torch

from symstep.codegen.naming import Namespace

_TORCH_MODULES = (torch, torch.linalg, torch.special, torch.fft, torch.nn.functional, torch.Tensor)


class Callees:
    """A function of torch's goes by name. Any other goes as source, with what that refers to."""

    def __init__(self, taken: Iterable[str]) -> None:
        self.imports: list[str] = []
        self.definitions: list[str] = []
        self._taken = set(taken)
        self._namespace = Namespace(())
        self._globals: dict[str, Any] = {}
        self._names: dict[Any, str] = {}

    def name_of(self, function: Any) -> str:
        if name := _name_in_torch(function):
            return name
        # A function defined inside a rule is a new object in each variant.
        tree, scope = _parsed(function), _scope_of(function)
        key = function.__code__, repr(sorted(scope.items(), key=lambda item: item[0]))
        if key not in self._names:
            # No name that comes from a rule starts with an underscore.
            self._names[key] = tree.name = f"_{self._namespace.claim(tree.name)}"
            self._taken.add(tree.name)
            self._define(tree, scope, function.__name__)
        return self._names[key]

    def _define(self, tree: ast.FunctionDef, scope: dict[str, Any], user: str) -> None:
        for name, value in scope.items():
            self._bind(name, value, user)
        self.definitions.append(ast.unparse(tree))

    def _bind(self, name: str, value: Any, user: str) -> None:
        is_same_module = isinstance(value, ModuleType) and value.__name__ == name
        if name in self._globals and self._globals[name] is value:
            return
        if name in self._globals or (name in self._taken and not is_same_module):
            raise _refusal(user, f"it uses the name `{name}`, which the file needs. Rename that")
        self._globals[name] = value
        self._namespace.claim(name)
        home = value.__name__ if isinstance(value, ModuleType) else getattr(value, "__module__", "")
        is_available = (home or "").partition(".")[0] in sys.stdlib_module_names | {"torch"}
        if isinstance(value, ModuleType) and is_available:
            self.imports.append(f"import {home}" + f" as {name}" * (home != name))
        elif dotted := _name_in_torch(value):
            self.definitions.append(f"{name} = {dotted}")
        elif is_available and getattr(sys.modules[home], name, None) is value:
            self.imports.append(f"from {home} import {name}")
        elif isinstance(value, FunctionType) and not is_available:
            tree = _parsed(value)
            tree.name = name
            self._define(tree, _scope_of(value), user)
        elif is_literal(value):
            self.definitions.append(f"{name} = {value!r}")
        else:
            raise _refusal(user, f"it uses `{name}`, which is not torch's, Python's or a constant")


def is_literal(value: Any) -> bool:
    """Whether `repr` gives code that makes the value again."""
    try:
        return bool(ast.literal_eval(repr(value)) == value)
    except (ValueError, SyntaxError):
        return False


def _name_in_torch(function: Any) -> str | None:
    for module in _TORCH_MODULES:
        for name in dir(module):
            if not name.startswith("_") and inspect.getattr_static(module, name, None) is function:
                return f"{'torch.Tensor' if module is torch.Tensor else module.__name__}.{name}"
    return None


def _parsed(function: Any) -> ast.FunctionDef:
    """The definition, without the annotations, which would need imports of their own."""
    name = getattr(function, "__name__", type(function).__name__)
    if not isinstance(function, FunctionType) or name == "<lambda>":
        raise _refusal(name, "it is not a plain function. Write it with `def`")
    try:
        tree = ast.parse(textwrap.dedent(inspect.getsource(function))).body[0]
    except (OSError, SyntaxError):
        raise _refusal(name, "its source cannot be read. Put it in a file") from None
    if not isinstance(tree, ast.FunctionDef) or tree.decorator_list:
        raise _refusal(name, "it is decorated")
    tree.returns = None
    for node in ast.walk(tree):
        if isinstance(node, ast.arg):
            node.annotation = None
        elif isinstance(node, ast.Import | ast.ImportFrom):
            homes = [node.module or ""] if isinstance(node, ast.ImportFrom) else []
            for home in homes or [alias.name for alias in node.names]:
                if home.partition(".")[0] not in sys.stdlib_module_names | {"torch"}:
                    raise _refusal(name, f"it imports `{home}`")
    defaults = [*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values()]
    if not all(map(is_literal, defaults)):
        raise _refusal(name, "a default of its arguments is not a constant")
    values = (ast.parse(repr(value), mode="eval").body for value in defaults)
    tree.args.defaults = [next(values) for _ in tree.args.defaults]
    tree.args.kw_defaults = [x and next(values) for x in tree.args.kw_defaults]
    return tree


def _scope_of(function: FunctionType) -> dict[str, Any]:
    """The values of the outer names that a function reads."""

    def outer(table: symtable.SymbolTable) -> Iterator[str]:
        yield from (
            s.get_name() for s in table.get_symbols() if s.is_global() and s.is_referenced()
        )
        for child in table.get_children():
            yield from outer(child)

    known = function.__globals__ | dict(inspect.getclosurevars(function).nonlocals)
    names = sorted(set(outer(symtable.symtable(ast.unparse(_parsed(function)), "", "exec"))))
    for name in set(names) - known.keys() - vars(builtins).keys():
        raise _refusal(function.__name__, f"`{name}` is not defined")
    return {name: known[name] for name in names if name in known}


def _refusal(function: str, reason: str) -> ValueError:
    return ValueError(f"The rule calls `{function}`, which cannot be exported: {reason}.")
