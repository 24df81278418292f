"""Carry the functions that a rule passes to `call` over into an exported file."""

import ast
import builtins
import inspect
import sys
import textwrap
from collections.abc import Iterable
from functools import partial
from types import FunctionType, ModuleType
from typing import Any

import torch

from symstep.codegen.emit.naming import Namespace

from .excerpts import names_read

_TORCH_MODULES = (torch, torch.linalg, torch.special, torch.fft, torch.nn.functional, torch.Tensor)


class Callees:
    """The called functions of one file. torch's go by name, and any other as its source."""

    def __init__(self, taken: Iterable[str]) -> None:
        self.imports: list[str] = []
        self.definitions: list[str] = []
        self.originals: dict[str, Any] = {}
        """The function that each name in the file stands for."""
        # No name that comes from a rule starts with an underscore.
        self._namespace = Namespace(name[1:] for name in taken if name.startswith("_"))
        self._names: dict[Any, str] = {}

    def name_of(self, function: Any) -> str:
        if name := _name_in_torch(function):
            return name
        return self._partial(function) if type(function) is partial else self._function(function)

    def _partial(self, function: partial[Any]) -> str:
        user = getattr(function.func, "__name__", "function")
        parts = [self.name_of(function.func)]
        parts += (self._code(value, user, "a bound argument") for value in function.args)
        parts += (f"{k}={self._code(v, user, f'`{k}`')}" for k, v in function.keywords.items())
        if (code := f"functools.partial({', '.join(parts)})") not in self._names:
            self.imports.append("import functools")
            self.definitions.append(f"{self._claim(code, user, function)} = {code}")
        return self._names[code]

    def _function(self, function: Any) -> str:
        """Copy a function, with its outer values as local ones, and return the copy's name."""
        tree = _parsed(function)
        scope, user = _scope_of(function, tree), function.__name__
        defaults = [*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values()]
        # A function defined inside a rule is a new object in each variant.
        key = function.__code__, repr(defaults), repr(scope)
        if key not in self._names:
            tree.name = self._claim(key, user, function)
            codes = (self._code(value, user, "a default") for value in defaults)
            values = (ast.parse(code, mode="eval").body for code in codes)
            tree.args.defaults = [next(values) for _ in tree.args.defaults]
            tree.args.kw_defaults = [x and next(values) for x in tree.args.kw_defaults]
            lines = (self._binding(name, value, user) for name, value in scope.items())
            start = ast.get_docstring(tree) is not None
            tree.body[start:start] = ast.parse("\n".join(lines)).body
            self.definitions.append(ast.unparse(tree))
        return self._names[key]

    def _claim(self, key: Any, stem: str, function: Any) -> str:
        self._names[key] = name = f"_{self._namespace.claim(stem)}"
        self.originals[name] = function
        return name

    def _binding(self, name: str, value: Any, user: str) -> str:
        module = (
            value.__name__ if isinstance(value, ModuleType) else getattr(value, "__module__", "")
        )
        if value is torch and name == "torch":
            return ""
        if isinstance(value, ModuleType) and _is_available(module):
            return f"import {module}" + f" as {name}" * (module != name)
        if _is_available(module) and getattr(sys.modules.get(module), name, None) is value:
            return f"from {module} import {name}"
        return f"{name} = {self._code(value, user, f'`{name}`')}"

    def _code(self, value: Any, user: str, what: str) -> str:
        if is_literal(value):
            return repr(value)
        if type(value) is float:
            return f"float('{value}')"
        if type(value) in (tuple, list):
            items = "".join(f"{self._code(item, user, what)}, " for item in value)
            return f"({items})" if type(value) is tuple else f"[{items}]"
        if type(value) in (FunctionType, partial) or _name_in_torch(value):
            return self.name_of(value)
        raise _refusal(user, f"it uses {what}, which is not torch's, Python's or a constant")


def _is_available(module: str | None) -> bool:
    top = (module or "").partition(".")[0]
    return top != "__main__" and top in sys.stdlib_module_names | {"torch"}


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
        tree = ast.parse(textwrap.dedent(inspect.getsource(function.__code__))).body[0]
    except (OSError, SyntaxError):
        raise _refusal(name, "its source cannot be read. Put it in a file") from None
    if not isinstance(tree, ast.FunctionDef) or tree.decorator_list:
        raise _refusal(name, "it is decorated")
    tree.returns = None
    # The caller puts in the defaults' values, so what their code reads is not needed.
    tree.args.defaults = [ast.Constant(None) for _ in tree.args.defaults]
    tree.args.kw_defaults = [x and ast.Constant(None) for x in tree.args.kw_defaults]
    for node in ast.walk(tree):
        if isinstance(node, ast.arg):
            node.annotation = None
        elif isinstance(node, ast.Global) or (
            isinstance(node, ast.Nonlocal) and set(node.names) & set(function.__code__.co_freevars)
        ):
            raise _refusal(name, f"it assigns `{node.names[0]}`, which lies outside it")
        elif isinstance(node, ast.Import | ast.ImportFrom):
            modules = [node.module or ""] if isinstance(node, ast.ImportFrom) else []
            for module in modules or [alias.name for alias in node.names]:
                if not _is_available(module):
                    raise _refusal(name, f"it imports `{module}`")
    return tree


def _scope_of(function: FunctionType, tree: ast.FunctionDef) -> dict[str, Any]:
    """The values of the outer names that a function reads."""
    known = function.__globals__ | dict(inspect.getclosurevars(function).nonlocals)
    names = sorted(names_read(ast.unparse(tree)))
    for name in set(names) - known.keys() - vars(builtins).keys():
        raise _refusal(function.__name__, f"`{name}` is not defined")
    return {name: known[name] for name in names if name in known}


def _refusal(function: str, reason: str) -> ValueError:
    return ValueError(f"The rule calls `{function}`, which cannot be exported: {reason}.")
