"""`Rule`, and the decorator that makes one."""

import contextlib
import inspect
import pickle
import pkgutil
import sys
from collections.abc import Callable, Mapping, Sequence
from inspect import Parameter
from typing import Any, Self

from sympy import Eq

from .derive.rules import replaced, substituted
from .errors import Location, RuleError, here, located
from .keywords import Keyword, keywords_of, refuse_unknown
from .latex.lines import Typeset
from .tracing.bare_equations import BareEquations
from .tracing.outer_values import captured
from .tracing.state import separate_state
from .variants import Traceable

_OPERANDS = [Parameter(name, Parameter.POSITIONAL_ONLY) for name in "wgs"]


class Rule(Traceable):
    """An optimizer as equations. Make one with `@rule`, or from bare equations:

    >>> from sympy import Eq, symbols
    >>> w, g, m, lr, mu = symbols("w g m lr mu")
    >>> Rule("momentum", [Eq(m, mu * m + g), Eq(w, w - lr * m)], lr=0.01, mu=0.9)
    <Rule momentum(lr=0.01, mu=0.9)>

    The equations are assignments, read in order. `initial` maps state to its initial value.
    """

    def __init__(
        self,
        name: str,
        equations: Sequence[Eq],
        /,
        *,
        initial: Mapping[Any, Any] | None = None,
        **defaults: Any,
    ) -> None:
        location = here()
        function = BareEquations(tuple(equations), dict(initial or {}), location)
        keywords = [Keyword.declare(key, default) for key, default in defaults.items()]
        super().__init__(name, function, keywords, location)
        self._document("")
        self.trace()

    @classmethod
    def from_function(
        cls,
        name: str,
        function: Callable[..., Any],
        keywords: Sequence[Keyword],
        location: Location,
        doc: str,
    ) -> "Rule":
        """A rule from its parts, for wrappers and pickles. Nothing is traced yet."""
        self = cls.__new__(cls)
        Traceable.__init__(self, name, function, keywords, location)
        self._document(doc)
        return self

    def _document(self, doc: str) -> None:
        """Set what `help` shows."""
        self.__name__, self.__doc__ = self.name, doc
        with contextlib.suppress(ValueError):  # A bare equation's symbol may have any name.
            named = [k.as_parameter() for k in self.keywords.values()]
            self.__signature__ = inspect.Signature([*_OPERANDS, *named])

    def __get__(self, instance: Any, owner: Any = None) -> Self:
        """As a class attribute a rule stays itself. Having this makes `help` show a signature."""
        return self

    @property
    def equations(self) -> list[Eq]:
        """The equations at the default settings, in order."""
        return self.example().equations

    def replace(self, name: str | None = None, /, **equations: Any) -> "Rule":
        """A new rule, called `name` if that is given, with other right-hand sides.

        Each is a SymPy expression, or a function that returns one. Symbols and parameters are
        matched by name to those in `equations`, and the equation's own name stands for its old
        right-hand side. A parameter with a default is a new keyword, and `s` gives new state.
        """
        return self.from_function(*replaced(self, name, equations))

    def subs(self, *given: Any, **names: Any) -> "Rule":
        """A new rule with something else wherever this one has a name, expression or function.

        Write `subs(eps=0)` or `subs({sign: tanh})`, with the new rule's name first if it is to
        have one. What is put in is written as for `replace`.
        """
        name = given[0] if given and isinstance(given[0], str) else None
        match given[name is not None :]:
            case ():
                pairs = names
            case (Mapping() as mapping,):
                pairs = {**mapping, **names}
            case (old, new):
                pairs = {old: new, **names}
            case _:
                problem = (
                    "write `rule.subs(old=new)`, or `rule.subs({old: new})` for an expression."
                )
                raise RuleError(problem, here(), self.name)
        return self.from_function(*substituted(self, name, pairs))

    def __call__(self, w: Any, g: Any, s: Any, /, **values: Any) -> Any:
        """Use this rule inside another. Its state is its own, even if the names are the same."""
        refuse_unknown(values, self.keywords, self.name)
        with separate_state(s, f"{self.name}_") as own:
            result = self.function(w, g, own, **(self.defaults | values))
        s._tracer.adopt(own._names, s._names)
        return result

    def __repr__(self) -> str:
        defaults = self.defaults
        shown = (f"{k}={defaults[k]!r}" if k in defaults else k for k in self.keywords)
        return f"<Rule {self.name}({', '.join(shown)})>"

    def _repr_latex_(self) -> str:
        return f"$${Typeset(self.example(), self.inputs).display()}$$"

    def __deepcopy__(self, memo: dict[int, Any]) -> "Rule":
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        module = getattr(self.function, "__module__", None) or ""
        if module.startswith("symstep.") and vars(sys.modules[module]).get(self.name) is self:
            return pkgutil.resolve_name, (f"{module}:{self.name}",)
        import cloudpickle  # Only here: torch does not bring it, and a step must not need it.

        # By value, since no other process can import a function from a notebook or a closure.
        parts = self.name, self.function, list(self.keywords.values()), self.location, self.__doc__
        return _restore, (cloudpickle.dumps(parts),)


def _restore(pickled: bytes) -> Rule:
    return Rule.from_function(*pickle.loads(pickled))


def rule(function: Callable[..., Any]) -> Rule:
    """Turn `def name(w, g, s, *, ...)` into a `Rule`. A mistake raises `RuleError` at once.

    The function is called on SymPy symbols for the weight and its gradient, and on a `State`. It
    returns the new weight, or `descend(update, decay)`. A keyword that is a number or a tuple of
    numbers is a hyperparameter, and one that is a bool or a string is an option.

    >>> @rule
    ... def momentum(w, g, s, *, lr=0.01, mu=0.9):
    ...     s.m = mu * s.m + g
    ...     return w - lr * s.m
    """
    code = inspect.unwrap(function).__code__
    location = Location(code.co_filename, code.co_firstlineno)
    with located(location, function.__name__):
        keywords = keywords_of(function)
    doc = inspect.getdoc(function) or ""
    made = Rule.from_function(function.__name__, captured(function), keywords, location, doc)
    # The tests trace the catalogue, so that importing it need not.
    if not (function.__module__ or "").startswith("symstep."):
        made.example()
    return made


def require_rule(value: Any) -> Rule:
    if not isinstance(value, Rule):
        raise TypeError(f"Expected a Rule, as `@symstep.rule` makes, got {value!r}")
    return value
