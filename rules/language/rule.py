"""`Rule`: a function of symbols, its keywords, and the variants traced from it."""

import contextlib
import inspect
import pickle
import pkgutil
import sys
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from sympy import Eq

from .derive.rules import replaced, substituted
from .errors import Location, RuleError, here
from .keywords import REQUIRED, Binding, Keyword, keywords_of, refuse_unknown
from .latex.lines import Typeset
from .trace import Shape, Trace
from .tracing.bare_equations import BareEquations
from .tracing.outer_values import captured
from .tracing.tracer import Tracer, is_nonzero

RESERVED = (
    *("params", "rule", "seed", "state_format", "weight_format", "lazy"),
    *("backend", "flatten", "in_backward", "offload", "skip_nonfinite", "debug"),
)
"""Keywords that belong to the optimizer."""
EXAMPLE_SHAPE = (256, 512)
"""What a rule is traced for when there is no parameter to ask."""


class Rule:
    """An optimizer as equations. Make one with `@rule`, or from bare equations:

    >>> from sympy import Eq, symbols
    >>> w, g, m, lr, mu = symbols("w g m lr mu")
    >>> Rule("momentum", [Eq(m, mu * m + g), Eq(w, w - lr * m)], lr=0.01, mu=0.9)
    <Rule momentum(lr=0.01, mu=0.9)>

    The equations are assignments, read in order. `initial` maps state to its starting value.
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
        self._define(name, function, keywords, location, "")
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
        self = cls.__new__(cls)
        self._define(name, function, keywords, location, doc)
        return self

    def _define(
        self,
        name: str,
        function: Callable[..., Any],
        keywords: Sequence[Keyword],
        location: Location,
        doc: str,
    ) -> None:
        self.name, self.function, self.location, self.__doc__ = name, function, location, doc
        self.keywords = {keyword.name: keyword for keyword in keywords}
        self.inputs = [keyword.name for keyword in keywords if keyword.is_input]
        self.settable = {name: k for name, k in self.keywords.items() if not k.is_input}
        self._variants: dict[tuple[Any, ...], list[Trace]] = {}
        for taken in self.keywords.keys() & RESERVED:
            raise RuleError(f"`{taken}` is a keyword of the optimizer. Rename it.", location, name)

    @property
    def defaults(self) -> dict[str, Any]:
        return {k.name: k.default for k in self.keywords.values() if k.default is not REQUIRED}

    @property
    def equations(self) -> list[Eq]:
        """The equations at the default settings, in order."""
        return self.example().equations

    def trace(self, shape: Shape = EXAMPLE_SHAPE, /, **values: Any) -> Trace:
        """The variant for these settings. A keyword with no default is taken to be a number."""
        refuse_unknown(values, self.keywords, self.name)
        values = dict.fromkeys(self.keywords, 1.0) | self.defaults | values
        return self.variant(self.bind(values), tuple(shape))

    def example(self, shape: Sequence[int] | None = None, /, **values: Any) -> Trace:
        """As `trace`. With no shape, a rule that refuses the example's is tried on other ranks."""
        if shape is not None:
            return self.trace(tuple(shape), **values)
        try:
            return self.trace(**values)
        except RuleError as error:
            for rank in (1, 3, 4) if error.depends_on_shape and not error.is_mistake else ():
                with contextlib.suppress(RuleError):
                    return self.trace(EXAMPLE_SHAPE[:1] * rank, **values)
            raise

    def replace(self, name: str | None = None, /, **equations: Any) -> "Rule":
        """A new rule, called `name` if that is given, with other right-hand sides.

        Each is a SymPy expression, or a function that returns one. Symbols and parameters are
        matched by name to those in `equations`, and the equation's own name stands for its old
        right-hand side. A parameter with a default is a new keyword, and `s` gives new state.
        """
        return replaced(self, name, equations)

    def subs(self, *given: Any, **names: Any) -> "Rule":
        """A new rule with something else wherever this one has a name, expression or function.

        Write `subs(eps=0)` or `subs({sign: tanh})`, with the new rule's name first if it is to
        have one. What is put in is written as for `replace`.
        """
        name = given[0] if given and isinstance(given[0], str) else None
        match given[name is not None :]:
            case ():
                return substituted(self, name, names)
            case (Mapping() as pairs,):
                return substituted(self, name, {**pairs, **names})
            case (old, new):
                return substituted(self, name, {old: new, **names})
        problem = "write `rule.subs(old=new)`, or `rule.subs({old: new})` for an expression."
        raise RuleError(problem, here(), self.name)

    def bind(self, values: Mapping[str, Any]) -> Binding:
        """Check the type of each keyword's value. Other keys are ignored."""
        numbers: list[Any] = []
        if self.inputs:
            values = {**values, **dict.fromkeys(self.inputs)}
        try:
            form = tuple([k.read(values[k.name], numbers) for k in self.keywords.values()])
        except KeyError as missing:
            raise TypeError(f"Rule {self.name!r} needs a value for {missing}.") from None
        return Binding(form, numbers)

    def variant(self, binding: Binding, shape: Shape) -> Trace:
        """Find the trace whose options and questions agree with the binding, or make it."""
        known = self._variants.setdefault(binding.form, [])
        for trace in known:
            if trace.fits(shape) and all(
                is_nonzero(question, trace.hyperparameters, binding.numbers) == answer
                for question, answer in trace.answers.items()
            ):
                return trace
        tracer = Tracer(self.name, list(self.keywords.values()), binding, shape)
        known.append(trace := tracer.run(self.function, self.location))
        return trace

    def __call__(self, w: Any, g: Any, s: Any, /, **values: Any) -> Any:
        """Use this rule inside another. Its state is its own, even if the names are the same."""
        refuse_unknown(values, self.keywords, self.name)
        with s._tracer.own_names(f"{self.name}_") as own:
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
    """Turn `def name(w, g, s, *, ...)` into a `Rule`. Mistakes are reported here and now."""
    code = inspect.unwrap(function).__code__
    location = Location(code.co_filename, code.co_firstlineno)
    try:
        keywords = keywords_of(function)
    except RuleError as error:
        raise RuleError(error.problem, location, function.__name__) from None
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
