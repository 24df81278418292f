"""Build a rule around others, with every keyword and every name of state kept apart."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

from sympy import Expr

from .errors import RuleError
from .keywords import Keyword, keywords_of
from .rule import Rule, require_rule
from .tracing.names import unclaimed
from .tracing.operands import Descent
from .tracing.state import State, separate_state


class Inner:
    """A wrapped rule as its wrapper sees it: call it with a weight and a gradient."""

    def __init__(self, rule: Rule, s: State, values: dict[str, Any], prefix: str = "") -> None:
        self.name, self.values = rule.name, values
        self._rule, self._s, self._prefix = rule, s, prefix

    def __call__(self, w: Expr, g: Expr, **changes: Any) -> Any:
        if not self._prefix:
            return self._rule.function(w, g, self._s, **self.values | changes)
        with separate_state(self._s, self._prefix) as own:
            return self._rule.function(w, g, own, **self.values | changes)

    def descent(self, w: Expr, g: Expr) -> Descent:
        """The rule's step with its update and its decay apart. A bare weight is refused."""
        result = self(w, g)
        if not isinstance(result, Descent):
            raise RuleError(
                f"the rule {self.name!r} returns a bare weight, but its wrapper needs its update. "
                "Return `descend(update, decay)` from it, or wrap in another order.",
                self._rule.location,
            )
        return result

    @property
    def lr(self) -> Any:
        if "lr" not in self.values:
            raise RuleError(f"the wrapper needs a keyword `lr` in rule {self.name!r}.")
        return self.values["lr"]


def compose(
    name: str,
    body: Callable[..., Any],
    inner: Rule,
    fixed: Mapping[str, Any] | None = None,
    **others: Rule,
) -> Rule:
    """The rule `body(w, g, s, inner, *others, **its own keywords)`.

    `inner` keeps its keywords and its keys of state. Where another rule's clash with them, they
    get that rule's role and `_` in front, and the body's get `outer_`. `fixed` keywords are hidden.
    """
    for part in (inner, *others.values()):
        require_rule(part)
    fixed = dict(fixed or {})
    public: dict[str, Keyword] = {}

    def claim(keywords: Any, prefix: str) -> dict[str, str]:
        renamed = {}
        for keyword in keywords:
            shared = keyword.is_input and public.get(keyword.name) == keyword
            renamed[keyword.name] = new = (
                keyword.name if shared else unclaimed(keyword.name, prefix, public)
            )
            public[new] = replace(keyword, name=new)
        return renamed

    inner_names = claim((k for k in inner.keywords.values() if k.name not in fixed), "")
    other_names = {role: claim(r.keywords.values(), f"{role}_") for role, r in others.items()}
    own_names = claim(keywords_of(body, operands=4 + len(others)), "outer_")

    def function(w: Expr, g: Expr, s: State, /, **values: Any) -> Any:
        def values_for(names: dict[str, str]) -> dict[str, Any]:
            return {own: values[outer] for own, outer in names.items()}

        parts = [Inner(inner, s, values_for(inner_names) | fixed)]
        parts += [Inner(r, s, values_for(other_names[k]), f"{k}_") for k, r in others.items()]
        with separate_state(s, "outer_") as own:
            return body(w, g, own, *parts, **values_for(own_names))

    title = f"{name}({', '.join(part.name for part in (inner, *others.values()))})"
    doc = f"{(body.__doc__ or '').strip()}\n\nAround {inner.name}: {inner.__doc__}"
    return Rule.from_function(title, function, list(public.values()), inner.location, doc)


def afterwards(s: State, action: Callable[[Expr], None]) -> None:
    """Call `action` on the new weight, once the outermost wrapper has returned it."""
    s._tracer.afterwards(action)
