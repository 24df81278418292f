"""Keep the outer values that a rule's function reads as they were when the rule was defined.

A function is traced again for each variant, wrapper and pickle, perhaps after a loop has moved on.
So all that it can reach by the names in its code is noted: variables, helper functions, items and
attributes. Whatever has changed since is replaced by a copy that holds the noted values.
"""

import copy
import dis
import inspect
import pickle
import sys
from collections import OrderedDict, defaultdict, deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import lru_cache, partial
from math import prod
from numbers import Number
from types import CellType, CodeType, FunctionType, MethodType, ModuleType, SimpleNamespace
from typing import Any, NamedTuple

from sympy import Basic

from symstep.rules.language.errors import USER, RuleError, owner_of

Parts = dict[tuple[str, Any], Any]
"""What an object holds, by the kind of access and the name or key."""

_DICTS = (dict, OrderedDict, defaultdict)
_METHOD = "a method"
_MOST_ITEMS, _MOST_OBJECTS = 10_000, 2_000
"""A rule may close over a trainer and its data. The search takes the nearest objects first."""


def captured(value: Any) -> Any:
    """A user's function with its outer values kept. Anything else is returned as it is."""
    is_function = isinstance(value, FunctionType | MethodType | partial)
    is_ours = (getattr(value, "__module__", None) or "").startswith("symstep.")
    return Captured(value) if is_function and not is_ours else value


class Captured:
    """Calls a function with the outer values that it had when this was made."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self.__wrapped__, self.__doc__ = function, function.__doc__
        self.__name__ = getattr(function, "__name__", "function")
        self.__globals__ = getattr(function, "__globals__", {})
        self._package = _package_of(inspect.unwrap(function))
        self._names = {"__call__"}
        self._noted: dict[int, tuple[Any, Parts]] = {}
        self._note()

    def __call__(self, /, *args: Any, **keywords: Any) -> Any:
        # What `call` is given runs at each step, so it needs variables of its own.
        return self._restored(copies_functions="call" in self._names)(*args, **keywords)

    def __reduce__(self) -> tuple[Any, ...]:
        import cloudpickle

        try:  # Copies go by value. An original would be imported, with another process's values.
            return _load, (cloudpickle.dumps(self._restored(copies_functions=True)),)
        except (TypeError, pickle.PicklingError):
            return _load, (cloudpickle.dumps(self._restored(copies_functions=False)),)

    def _note(self) -> set[int]:
        """Note what has not been seen before, and return the objects that have changed."""
        known, changed, seen = len(self._names), set[int](), set[int]()
        pending = deque[Any]([self.__wrapped__])
        while pending and len(seen) < _MOST_OBJECTS:
            value = pending.popleft()
            if id(value) in seen or self._is_opaque(value):
                continue
            seen.add(id(value))
            if is_users := isinstance(value, FunctionType) and self._is_users(value.__globals__):
                self._names |= _uses(value.__code__).names
            is_function = isinstance(value, FunctionType)
            now = _variables(value, is_users) if is_function else _parts(value, self._names)
            _, noted = self._noted.setdefault(id(value), (value, now))
            # A helper may be defined below the rule.
            noted |= {key: x for key, x in now.items() if key not in noted and key[0] != "item"}
            if list(_items(now)) != list(_items(noted)) or not all(
                key in now and _is_same(now[key], x) for key, x in noted.items()
            ):
                changed.add(id(value))
            pending += noted.values()
        return changed if len(self._names) == known else self._note()

    def _restored(self, copies_functions: bool) -> Callable[..., Any]:
        stale = self._note()
        while holders := {
            key
            for key, (_, parts) in self._noted.items()
            if key not in stale and not stale.isdisjoint(map(id, parts.values()))
        }:
            stale |= holders
        copies: dict[int, Any] = {}

        def restore(value: Any, name: Any) -> Any:
            if id(value) not in copies:
                is_wanted = copies_functions and name != _METHOD and self._can_stand_alone(value)
                if not (is_wanted or id(value) in stale) or id(value) not in self._noted:
                    return value
                for made in _rebuild(value, name, self._noted[id(value)][1], restore):
                    copies[id(value)] = made
            return copies[id(value)]

        return restore(self.__wrapped__, self.__name__)

    def _is_users(self, scope: dict[str, Any]) -> bool:
        """Whether these globals are the user's. An installed package is if the rule is in it."""
        package = (scope.get("__name__") or "").partition(".")[0]
        is_installed = "-packages" in (scope.get("__file__") or "") and package != self._package
        is_library = is_installed or package in ("symstep", *sys.builtin_module_names)
        return owner_of(scope) == USER and not is_library

    def _can_stand_alone(self, value: Any) -> bool:
        is_users = isinstance(value, FunctionType) and self._is_users(value.__globals__)
        return is_users and not _uses(value.__code__).assigns_outside

    def _is_opaque(self, value: Any) -> bool:
        """Whether it is not looked into: a constant, a library or an object of this package."""
        if value is None or isinstance(value, Number | str | bytes | Basic):
            return True
        module = sys.modules.get(value.__module__) if isinstance(value, type) else value
        if isinstance(module, ModuleType):
            return not self._is_users(vars(module))
        return _package_of(value) == "symstep"


def _load(pickled: bytes) -> Captured:
    return Captured(pickle.loads(pickled))


class _Uses(NamedTuple):
    names: frozenset[str]
    """Every name and string in the code, which may be an attribute or a key."""
    globals: frozenset[str]
    assigns_outside: bool


@lru_cache(maxsize=256)
def _uses(code: CodeType) -> _Uses:
    inner = [_uses(x) for x in code.co_consts if isinstance(x, CodeType)]
    names = frozenset(x for x in (*code.co_names, *code.co_consts) if isinstance(x, str))
    steps = [(x.opname, x.argval) for x in dis.get_instructions(code)]
    read = frozenset(name for step, name in steps if step in ("LOAD_GLOBAL", "LOAD_NAME"))
    assigns = any(
        step == "STORE_GLOBAL" or (step == "STORE_DEREF" and name in code.co_freevars)
        for step, name in steps
    )
    return _Uses(
        names.union(code.co_freevars, *(x.names for x in inner)),
        read.union(*(x.globals for x in inner)),
        assigns or any(x.assigns_outside for x in inner),
    )


def _package_of(value: Any) -> str:
    """The top package of a function or a class, or else of the value's class."""
    has_own = isinstance(value, type | FunctionType | MethodType)
    return ((value if has_own else type(value)).__module__ or "").partition(".")[0]


def _is_same(a: Any, b: Any) -> bool:
    if a is b or type(a) is not type(b):
        return a is b
    if isinstance(a, Number | str | bytes):
        return repr(a) == repr(b)
    return inspect.isroutine(a) and a == b


def _items(parts: Parts) -> Iterator[Any]:
    return (key for kind, key in parts if kind == "item")


def _parts(value: Any, names: set[str]) -> Parts:
    if type(value) in (*_DICTS, list, tuple, set) and len(value) > _MOST_ITEMS:
        return {}
    if isinstance(value, MethodType):
        return {("part", _METHOD): value.__func__, ("part", "self"): value.__self__}
    if isinstance(value, partial):
        return {("part", name): getattr(value, name) for name in ("func", "args", "keywords")}
    if type(value) in _DICTS:
        return {("item", key): x for key, x in value.items()}
    if isinstance(value, set | frozenset):
        return {("item", x): x for x in value}
    if isinstance(value, list | tuple | deque):
        return {("item", n): x for n, x in enumerate(value)}
    if isinstance(value, ModuleType):
        return {("attribute", name): x for name, x in vars(value).items() if name in names}
    if hasattr(type(value), "tolist"):
        with suppress(Exception):
            if prod(value.shape) <= _MOST_ITEMS:
                return {("part", "elements"): repr(value.tolist())}
        return {}
    readers: dict[tuple[str, Any], Any] = {("attribute", name): getattr for name in sorted(names)}
    if isinstance(value, Mapping | Sequence) and not isinstance(value, range):
        with suppress(Exception):
            keys = value if isinstance(value, Mapping) else range(min(len(value), _MOST_ITEMS))
            chosen = (key for key in keys if key in names or not isinstance(key, str))
            readers |= {("item", key): type(value).__getitem__ for key in chosen}
    parts = {}
    for key, read in readers.items():
        with suppress(Exception):  # Most names are not this object's, and a property may raise.
            if _is_same(x := read(value, key[1]), read(value, key[1])) and not inspect.isbuiltin(x):
                parts[key] = x
    return parts


def _variables(function: FunctionType, is_users: bool) -> Parts:
    """A function's outer values. For a library's, only the functions that it may decorate."""
    code, scope, parts = function.__code__, function.__globals__, Parts()
    for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
        with suppress(ValueError):  # It has no value yet.
            if is_users or isinstance(cell.cell_contents, FunctionType):
                parts["cell", name] = cell.cell_contents
    if is_users:
        parts |= {("global", name): scope[name] for name in _uses(code).globals if name in scope}
        parts["part", "defaults"] = function.__defaults__
        parts["part", "keywords"] = function.__kwdefaults__
    return parts


def _rebuild(value: Any, name: Any, noted: Parts, restore: Callable[..., Any]) -> Iterator[Any]:
    """Yield a copy that holds the noted values: before it is filled, if it can contain itself."""

    def restored(kind: str) -> dict[Any, Any]:
        return {key: restore(x, key) for (its, key), x in noted.items() if its == kind}

    made: Any
    if isinstance(value, FunctionType):
        cells = dict(zip(value.__code__.co_freevars, value.__closure__ or (), strict=True))
        cells |= {key: CellType() for kind, key in noted if kind == "cell"}
        scope, closure = dict(value.__globals__), tuple(cells.values())
        yield (made := FunctionType(value.__code__, scope, value.__name__, None, closure))
        scope |= restored("global")
        for key, x in restored("cell").items():
            cells[key].cell_contents = x
        parts = {"defaults": value.__defaults__, "keywords": value.__kwdefaults__}
        made.__defaults__, made.__kwdefaults__ = (parts | restored("part")).values()
        vars(made).update(vars(value))
    elif isinstance(value, MethodType):
        yield MethodType(*restored("part").values())
    elif isinstance(value, partial):
        function, args, keywords = restored("part").values()
        yield partial(function, *args, **keywords)
    elif type(value) in _DICTS:
        yield (made := copy.copy(value))
        made.clear()
        made.update(restored("item"))
    elif type(value) is list:
        yield (made := [])
        made += restored("item").values()
    elif type(value) in (tuple, set, frozenset, deque) or hasattr(type(value), "_make"):
        yield getattr(value, "_make", type(value))(restored("item").values())
    elif isinstance(value, ModuleType):
        yield (made := SimpleNamespace())
        vars(made).update(restored("attribute"))
    elif isinstance(value, type | Mapping | Sequence) or ("part", "elements") in noted:
        raise _has_changed(name)
    else:
        try:
            if (made := copy.copy(value)) is value:
                raise _has_changed(name)
            yield made
            # Properties come last, as they follow from the rest.
            pairs = restored("attribute").items()
            for key, x in sorted(pairs, key=lambda pair: _is_property(made, pair[0])):
                if not _is_same(getattr(made, key, None), x):
                    _put(made, key, x)
        except (AttributeError, TypeError):
            raise _has_changed(name) from None


def _is_property(value: Any, name: str) -> bool:
    return isinstance(getattr(type(value), name, None), property)


def _put(made: Any, name: str, value: Any) -> None:
    """Set an attribute, but not a property, whose setter could write to what the copy shares."""
    if name == "__call__" or _is_property(made, name):
        raise AttributeError(name)
    object.__setattr__(made, name, value)


def _has_changed(name: Any) -> RuleError:
    return RuleError(
        f"`{name}`, which the rule reads, has changed since the rule was defined. Define the rule "
        "again, or make the value a keyword."
    )
