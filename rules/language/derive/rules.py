"""Make a rule from another, by replacing equations or by substitution."""

import hashlib
import inspect
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from sympy import Basic, Expr, Symbol, sqrt

from symstep.rules.language.errors import (
    Location,
    RuleError,
    here,
    located,
    suggestion,
    suggestion_or_list,
)
from symstep.rules.language.keywords import Keyword
from symstep.rules.language.tracing.limits import Measures
from symstep.rules.language.tracing.names import member_name
from symstep.rules.language.tracing.outer_values import captured
from symstep.rules.language.tracing.state import State
from symstep.rules.language.variants import Traceable

from .edits import Edit, Replacing, Substituting, is_function, named_values, names_in

Parts = tuple[str, Any, list[Keyword], Location, str]
"""The arguments of `Rule.from_function`."""


@dataclass(frozen=True)
class Derived:
    """The function of a derived rule."""

    base: Traceable
    kind: type[Edit]
    changes: Mapping[Any, Any]
    """What the edit changes, and into what."""
    location: Location
    arguments: Mapping[str, Any] = field(default_factory=dict)
    """New values for the gradient and keywords. Passed in, so that the rule's `if`s see them."""
    log: list[Edit] | None = None
    """Collects the edits while a new rule is tried out."""

    def __call__(self, w: Expr, g: Expr, s: State, /, **values: Any) -> Any:
        inherited = {name: values.get(name, k.default) for name, k in self.base.keywords.items()}
        given = {"w": w, "g": g, "t": s.t, "model_t": s.model_t}
        edit = self.kind(s, given | named_values(inherited), self.changes, self.location)
        edit.extra = named_values({k: v for k, v in values.items() if k not in inherited})
        if self.log is not None:
            self.log.append(edit)
        new = {name: self._argument(name, edit, s) for name in self.arguments}
        for name, value in inherited.items():
            if isinstance(value := new.get(name, value), tuple | list):
                value = tuple(new.get(member_name(name, n), x) for n, x in enumerate(value))
            inherited[name] = value
        with s._tracer.listening(edit):
            result = self.base.function(w, new.get("g", g), s, **inherited)
        return edit.result(result)

    def _argument(self, name: str, edit: Edit, s: State) -> Any:
        edit.applied.add(name)
        if _is_option(self.base, name, self.arguments[name]):
            return edit.scope[name]
        value = edit.value_of(self.arguments[name])
        if name == "g" or isinstance(value, tuple):
            return value
        return s._tracer.as_hyperparameter(name, value, self.location)


def _is_option(base: Traceable, name: str, value: Any) -> bool:
    keyword = base.keywords.get(name)
    return bool(keyword and (keyword.is_option or value is None or isinstance(value, bool | str)))


def _kept(value: Any) -> Any:
    """What is put in, checked for size and safe from later changes."""
    if isinstance(value, Basic):
        with located(here()):
            Measures().of(value)
    return type(value)(map(_kept, value)) if type(value) in (tuple, list) else captured(value)


def replaced(base: Traceable, name: str | None, equations: Mapping[str, Any]) -> Parts:
    equations = {key: _kept(value) for key, value in equations.items()}
    return _derive(Derived(base, Replacing, equations, here()), name, dict(base.keywords))


def substituted(base: Traceable, name: str | None, pairs: Mapping[Any, Any]) -> Parts:
    location, changes, arguments = here(), {}, {}
    passed = {"g", *base.keywords, *named_values(base.defaults)}
    for old, new in pairs.items():
        old = Symbol(old) if isinstance(old, str) else old
        kept = _kept(new)
        problem = _refusal(base, old, new)
        if problem:
            raise RuleError(problem, location, base.name)
        if isinstance(old, Symbol) and old.name in passed:
            arguments[old.name] = new if _is_option(base, old.name, new) else kept
        else:
            changes[old] = kept
    values = [
        *arguments.values(),
        *(x for p in changes.items() if not is_function(p[0]) for x in p),
    ]
    read = {name for value in values for name in names_in(value)}
    keywords = dict(base.keywords)
    for key in arguments.keys() & keywords.keys():
        if _is_option(base, key, arguments[key]):  # It stays, since a wrapper may read it.
            keywords[key] = replace(keywords[key], default=arguments[key])
        elif read.isdisjoint(named_values({key: keywords[key].default})):
            del keywords[key]  # Or it would be accepted and ignored.
    return _derive(Derived(base, Substituting, changes, location, arguments), name, keywords)


def _refusal(base: Traceable, old: Any, new: Any) -> str | None:
    if is_function(old):
        if old is not sqrt and not isinstance(old, type):
            return f"`{getattr(old, '__name__', old)}` is not SymPy's. Give a call: `norm(w)`."
        return None if is_function(new) else f"`{old.__name__}` needs a function in its place."
    if not isinstance(old, Basic):
        return f"`subs` takes names, SymPy expressions and SymPy functions, got {old!r}."
    if str(old) == "w":
        return "`w` is also what the rule steps from. Use `replace` on the equations that read it."
    for keyword in base.settable.values():
        if str(old) in named_values({keyword.name: keyword.default}):
            try:
                _check_value(keyword, str(old), new)
            except ValueError as error:
                return str(error)
    return None


def _check_value(keyword: Keyword, name: str, value: Any) -> None:
    """Check what is put in for a keyword or one of its members, as far as it is known now."""
    is_tuple = isinstance(keyword.default, tuple | list)
    if name != keyword.name:
        keyword, is_tuple = Keyword(name, 0.0, keyword.is_option, keyword.allowed), False
    if keyword.is_option or not (names_in(value) or is_function(value) or isinstance(value, Basic)):
        keyword.check_range(value)
    elif is_tuple and not (isinstance(value, tuple | list) and len(value) == len(keyword.default)):
        raise ValueError(f"`{name}` takes {len(keyword.default)} values, got `{value}`.")


def _derive(function: Derived, name: str | None, keywords: dict[str, Keyword]) -> Parts:
    base, location = function.base, function.location
    targets = {**function.arguments, **function.changes}
    if not targets or not isinstance(name, str | None):
        example = "`rule.replace(m=...)`, or `rule.replace('my_name', m=...)`"
        raise RuleError(f"say what to change, as in {example}.", location, base.name)
    for old, new in targets.items():
        if is_function(new) and not is_function(old):
            keywords |= _keywords_of(new, keywords, location, base.name)
    shown = ", ".join(getattr(old, "__name__", None) or str(old) for old in targets)
    log: list[Edit] = []
    listed = list(keywords.values())
    trial = Traceable(name or base.name, replace(function, log=log), listed, location)
    # The name goes into checkpoints, so it must be the same in every process.
    evidence = _try_out(base, trial, log, set(targets))
    digest = hashlib.sha256(repr((evidence, trial.defaults)).encode()).hexdigest()[:6]
    name = name or f"{base.name}[{shown}]@{digest}"
    return name, function, listed, location, f"As {base.name}, but for {shown}."


def _keywords_of(
    function: Any, known: Mapping[str, Keyword], location: Location, rule: str
) -> dict[str, Keyword]:
    """The keywords that a replacement brings or changes: its parameters that have defaults."""
    found = {}
    for p in inspect.signature(function).parameters.values():
        if p.kind not in (p.POSITIONAL_OR_KEYWORD, p.KEYWORD_ONLY):
            problem = "a replacement names what it reads: `lambda g, m_prev: ...`."
            raise RuleError(problem, location, rule)
        if p.default is not p.empty:
            allowed = known[p.name].allowed if p.name in known else None
            found[p.name] = Keyword.declare(p.name, p.default, allowed)
    return found


def _try_out(
    base: Traceable, trial: Traceable, log: list[Edit], targets: set[Any]
) -> list[list[str]]:
    """Trace variants until every change has been made in one, and return their equations."""
    evidence = [trial.example().describe()]
    for shape, settings in _variants(trial):
        if targets <= set().union(*(edit.applied for edit in log)):
            return evidence
        try:
            base.example(shape, **{k: v for k, v in settings.items() if k in base.keywords})
        except RuleError:
            continue  # The rule has no such variant.
        evidence.append(trial.example(shape, **settings).describe())
    for missing in sorted(targets - set().union(*(edit.applied for edit in log)), key=str):
        known = dict.fromkeys(name for edit in log for name in edit.equations)
        if isinstance(missing, str):
            problem = f"there is no equation `{missing}`.{suggestion_or_list(missing, known)}"
        else:
            text = getattr(missing, "__name__", None) or str(missing)
            problem = f"no equation contains `{text}`." + suggestion(text, log[0].scope)
        raise RuleError(problem, trial.location, trial.name)
    return evidence


def _variants(rule: Traceable) -> Iterator[tuple[Any, dict[str, Any]]]:
    """Settings that may bring out equations that the defaults leave out, as SGD's momentum."""
    defaults = rule.defaults
    zeros = {k: 0.5 for k, v in defaults.items() if not rule.keywords[k].is_option and v == 0}
    yield None, zeros
    yield from ((None, zeros | {k: not v}) for k, v in defaults.items() if isinstance(v, bool))
    yield from ((shape, zeros) for shape in ((8,), (16, 8), (2, 4, 8), (2, 2, 4, 8)))
    yield from ((None, {k: 0.5}) for k, v in defaults.items() if v is None)
