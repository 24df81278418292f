"""Build a rule's expressions so that they hold for tensors, where SymPy assumes real numbers.

Every operation that a rule applies comes through `Builder.build`. SymPy evaluates it, and the
result is checked. One that has lost an operand has lost its NaNs and its shape too.
"""

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import Any

import sympy
from sympy import Basic, Expr, Max, Min, Piecewise, Symbol
from sympy.core.relational import Relational
from sympy.logic.boolalg import Boolean, BooleanFunction

from symstep.rules.language import nodes
from symstep.rules.language.errors import Location, RuleError, here
from symstep.rules.language.nodes import Opaque
from symstep.rules.language.trace import Assignment, Trace

from .advice import LOGIC
from .limits import LARGEST_RULE, TOO_LARGE, Measures
from .operands import as_expression

NUMBER, AXES, FULL = range(3)
"""How much of the weight's shape a value has."""

# SymPy's time grows exponentially with nested functions, and cubically with a chain of extremes.
_MOST_CALLS, _MOST_EXTREMES = 4, 8


class Builder:
    """Builds and checks one trace's expressions. The tracer fills `symbols` and `assignments`."""

    def __init__(
        self,
        symbols: Mapping[str, Symbol],
        assignments: Sequence[Assignment],
        tensors: Collection[Symbol],
    ) -> None:
        self._symbols, self._assignments, self._tensors = symbols, assignments, set(tensors)
        self._numbers = set(symbols.values()) - self._tensors
        self._measures, self._size = Measures(), 0
        self._state_in_logic: dict[Symbol, Location] = {}
        self._cancellations: list[tuple[frozenset[Basic], Basic, Location]] = []
        """The inputs that cancelled, what was left, and where."""
        self._zeroed: dict[Basic, Location] = {}
        """What was multiplied by zero. That costs no shape if the zero is added to a tensor."""

    def is_ours(self, symbol: Symbol) -> bool:
        return self._symbols.get(symbol.name) == symbol

    def is_symbolic(self, value: Any) -> bool:
        """Whether it has a value only once a step runs."""
        return isinstance(value, Basic) and (
            any(map(self.is_ours, value.free_symbols)) or value.has(nodes.Epsilon)
        )

    def is_scalar(self, value: Basic) -> bool:
        """Whether it is made of hyperparameters and step counts alone."""
        numbers = set(self._numbers)
        numbers.update(a.symbol for a in self._assignments if a.value.free_symbols <= numbers)
        return bool(value.free_symbols) and value.free_symbols <= numbers

    def build(self, kind: Any, make: Callable[..., Any], operands: Sequence[Any]) -> Any:
        """`make(*operands)`, which constructs the SymPy class `kind`."""
        if issubclass(kind, Piecewise):
            operands = [(value, self._unfolded(condition)) for value, condition in operands]
            parts = [part for pair in operands for part in pair]
        else:
            parts = list(operands)
        inputs = frozenset().union(*map(self._inputs, parts))
        if issubclass(kind, BooleanFunction):
            self._require_conditions(parts)
            result = make(*operands)
        elif issubclass(kind, sympy.Add | sympy.Mul | sympy.Pow | Piecewise) or not inputs:
            self._refuse_cancelled_test(kind, parts)
            result = make(*operands)
        else:
            result = self._function(kind, make, parts, inputs)
        is_reduction = issubclass(kind, nodes.AGGREGATES)
        lost = frozenset() if is_reduction else inputs - self._inputs(result)
        if result is sympy.S.Zero:
            self._zeroed |= dict.fromkeys(lost, here()) if lost else {}
        elif lost:
            self._cancellations.append((lost, result, here()))
        if result is not sympy.S.Zero and any(part is sympy.S.Zero for part in parts):
            self.note_zero_in(result)
        return result

    def admit(self, value: Any) -> Expr:
        """Check the right-hand side of an equation, an initial value or a view."""
        expression = as_expression(value)
        self._size += self._measures.of(expression).size
        if self._size > LARGEST_RULE:
            raise RuleError(TOO_LARGE)
        nodes.check_vocabulary(expression)
        for symbol in sorted(expression.free_symbols, key=str):
            if not self.is_ours(symbol):
                raise RuleError(
                    f"the symbol `{symbol}` is not part of this rule. Make it a keyword argument, "
                    "or substitute it away with `.subs`."
                )
        if expression is sympy.S.Zero:
            self.note_zero_in(expression)
        return expression

    def inline(self, value: Expr, variables: set[Symbol]) -> Expr:
        """Write out the named equations that depend on these symbols."""
        needed, wanted = [], set(value.free_symbols)
        for a in reversed(self._assignments):
            if a.symbol in wanted and a.symbol not in variables:
                needed.append(a)
                wanted |= a.value.free_symbols
        written: dict[Symbol, Expr] = {}
        for a in reversed(needed):
            if a.value.free_symbols & (variables | written.keys()):
                written[a.symbol] = a.value.xreplace(written)
        return value.xreplace(written)

    def check(self, trace: Trace) -> None:
        """Make the checks that had to wait until it was known what the state holds."""
        for v in trace.state:
            location = self._state_in_logic.get(v.previous)
            if location and not (self._is_condition(v.final) and self._is_condition(v.initial)):
                raise RuleError(_not_a_condition(f"s.{v.name}"), location)
        if self._cancellations:
            self._refuse_miscounts(trace)

    def _inputs(self, value: Any) -> frozenset[Basic]:
        return self._measures.of(value).inputs if isinstance(value, Basic) else frozenset()

    def _function(
        self, kind: Any, make: Callable[..., Any], operands: list[Any], inputs: frozenset[Basic]
    ) -> Any:
        """A function or a comparison. Operands are hidden from SymPy if it would drop one."""
        if kind in (sympy.transpose, sympy.adjoint):
            raise RuleError(f"`sympy.{kind}` takes a symbol for a number. Use `symstep.transpose`.")
        if not issubclass(kind, (*nodes.FUNCTIONS, Relational, sympy.re, sympy.im, sympy.arg)):
            return make(*operands)
        if not self.is_symbolic(sympy.Tuple(*inputs)):
            return make(*operands)
        operands = list(map(as_expression, operands))
        if issubclass(kind, Relational):
            operands = [Opaque(x) if x.is_Number and x.is_infinite else x for x in operands]
        elif kind in (Max, Min):
            operands = self._extremes(kind, make, operands)
        else:
            operands = [self._shallow(x) for x in operands]
        result = make(*operands)
        if self._inputs(result) >= inputs:
            return result
        hidden: list[Basic] = []
        for x in map(Opaque, operands):
            hidden.append(Opaque(x) if x in hidden else x)
        if self._inputs(result := make(*hidden)) >= inputs:
            return result
        call = f"{kind.__name__}({', '.join(map(str, operands))})"
        raise RuleError(f"SymPy takes `{call}` for `{result}`. Write that, if it is what you mean.")

    def _shallow(self, x: Basic) -> Basic:
        is_deep = self._measures.of(x).calls >= _MOST_CALLS
        return Opaque(x) if is_deep and all(map(self.is_ours, x.free_symbols)) else x

    def _extremes(self, kind: Any, make: Callable[..., Any], operands: list[Basic]) -> list[Basic]:
        if len(operands) == 1 and not self.is_scalar(operands[0]):
            raise RuleError(
                f"`{kind}` compares its operands element by element, and has only `{operands[0]}`. "
                f"Use `a{kind.__name__.lower()}` for the extreme of a tensor, or "
                f"`functools.reduce({kind}, values)` for a list that may have one member."
            )
        bare = (
            x.args[0] if isinstance(x, Opaque) and isinstance(x.args[0], kind) else x
            for x in operands
        )
        flat = [y for x in bare for y in (x.args if isinstance(x, kind) else [x])]
        if len(flat) <= _MOST_EXTREMES:
            return list(map(self._shallow, operands))
        return [Opaque(make(*map(self._shallow, flat), evaluate=False))]

    def _unfolded(self, condition: Any) -> Any:
        """Hide each `where` in a condition. SymPy would multiply out its cases, and negate some."""
        if not isinstance(condition, Basic) or not condition.has(Piecewise):
            return condition
        hidden = {x: x for x in condition.atoms(nodes.Opaque, nodes.Reduction)}
        return condition.xreplace(hidden | {x: Opaque(x) for x in condition.atoms(Piecewise)})

    def _require_conditions(self, operands: Iterable[Any]) -> None:
        for operand in map(as_expression, operands):
            if not self._is_condition(operand):
                raise RuleError(_not_a_condition(operand))

    def _is_condition(self, value: Basic) -> bool:
        """Whether it is a condition or a mask of ones and zeros. State passes until `check`."""
        definitions = {a.symbol: a.value for a in self._assignments}
        pending, seen = [value], set()
        while pending:
            if (x := pending.pop()) in seen:
                continue
            seen.add(x)
            if x in self._numbers or x in self._tensors:
                return False
            if x in definitions:
                pending.append(definitions[x])
            elif isinstance(x, Symbol):
                self._state_in_logic.setdefault(x, here())
            elif isinstance(x, Piecewise):
                pending += [pair.expr for pair in x.args]
            elif isinstance(x, sympy.Mul | Max | Min):
                pending += x.args
            elif isinstance(x, nodes.Amax | nodes.Amin | Opaque):
                pending.append(x.args[0])
            elif not (isinstance(x, Boolean) or (x.is_Number and float(x) in (0, 1))):
                return False
        return True

    def note_zero_in(self, result: Basic) -> None:
        """A zero went into this result, and may stand for a tensor that was multiplied by 0."""
        self._cancellations += [(frozenset([x]), result, at) for x, at in self._zeroed.items()]

    def _refuse_cancelled_test(self, kind: Any, operands: Sequence[Any]) -> None:
        is_test = kind in (sympy.Eq, sympy.Ne) and any(x is sympy.S.Zero for x in operands)
        if is_test and self._zeroed:
            raise RuleError(
                "SymPy cancels `x - x` and `0 * x`, so this compares two constants. To find NaN "
                "and infinity, use `isfinite(x)`."
            )

    def _refuse_miscounts(self, trace: Trace) -> None:
        """Refuse a count over a tensor that has cancelled: `total(g**0)` arrives as `total(1)`."""
        widths = dict.fromkeys(self._tensors, FULL)
        sources = [(a.symbol, a.value) for a in trace.assignments]
        sources += [(v.previous, x) for v in trace.state for x in (v.final, v.initial)]
        while wider := {
            s: n for s, x in sources if (n := _width(x, widths)) > widths.get(s, NUMBER)
        }:
            widths |= wider
        for node in sorted(filter(_counts, trace.atoms(sympy.Function)), key=str):
            self._refuse_if_narrowed(node, widths)

    def _refuse_if_narrowed(self, node: Basic, widths: Mapping[Basic, int]) -> None:
        for lost, left, location in self._cancellations:
            most = {x: FULL if isinstance(x, nodes.Linalg) else _width(x, widths) for x in lost}
            widest = max(sorted(lost, key=str), key=most.__getitem__)
            if most[widest] > max(_width(left, widths), _width(node.args[0], widths)):
                raise RuleError(
                    f"SymPy cancels `{widest}` here and forgets its shape, so `{node}` could count "
                    "too few elements. Leave the term out, and count with `numel` or `size`.",
                    location,
                )


def _counts(node: Basic) -> bool:
    """Whether its value changes if its operand is broadcast."""
    if isinstance(node, nodes.Mean | nodes.Rms):
        return node.spans_model
    return isinstance(node, nodes.Total | nodes.Norm | nodes.Numel | nodes.Size)


def _width(value: Basic, widths: Mapping[Basic, int]) -> int:
    match value:
        case Symbol():
            return widths.get(value, NUMBER)
        case nodes.Reduction() if value.axes is not None:
            return min(AXES, _width(value.operand, widths))
        case nodes.Reduction() | nodes.Numel() | nodes.Size():
            return NUMBER
        case nodes.Linalg():  # It may have any shape, so it may have less than the weight's.
            return AXES
    return max((_width(part, widths) for part in value.args), default=NUMBER)


def _not_a_condition(value: Any) -> str:
    return f"`{value}` is a number. {LOGIC}"
