"""Translate SymPy expressions into IR. SymPy goes no further than this."""

import math
from collections.abc import Callable
from fractions import Fraction
from functools import reduce
from typing import Any

import sympy
from sympy import Basic, Expr, Symbol
from sympy.core.relational import Relational
from sympy.logic import boolalg

from symstep.rules.language import nodes

from . import arithmetic
from .functions import apply_function
from .graph import Graph
from .ir import DType, Fact, Fold, Node, Op, Scope

_RELATIONS = {"<": Op.LT, "<=": Op.LE, ">": Op.LT, ">=": Op.LE, "==": Op.EQ, "!=": Op.NE}
_CONNECTIVES = {boolalg.And: Op.AND, boolalg.Or: Op.OR, boolalg.Xor: Op.XOR}
_STAIRCASES = (sympy.floor, sympy.ceiling, sympy.frac, sympy.Mod)


def reduction_key(rule: str, reduction: nodes.Reduction) -> str:
    """The name under which all variants of all rules contribute to one model reduction."""
    return f"{rule} {reduction.site}"


class Translator:
    """`resolve` gives a symbol's node, and `ranks` its order of appearance in the rule."""

    def __init__(
        self,
        graph: Graph,
        resolve: Callable[[Symbol], Node],
        ranks: dict[Symbol, int],
        sum_dtype: DType,
        rule: str,
    ) -> None:
        self._rule = rule
        self._graph = graph
        self._resolve = resolve
        self._sum_dtype = sum_dtype
        self._keys: dict[Basic, tuple[Any, ...]] = {s: (0, "", n) for s, n in ranks.items()}
        self._translated: dict[tuple[Basic, bool], Node] = {}

    def value(self, expression: Basic, exact: bool = False) -> Node:
        """`exact` keeps divisions as they are written: `floor(49 * (1 / 49))` would be 0."""
        if (expression, exact) not in self._translated:
            self._translated[expression, exact] = self._translate(expression, exact)
        return self._translated[expression, exact]

    def number(self, expression: Basic, exact: bool = False) -> Node:
        return self._graph.number(self.value(expression, exact))

    def _truth(self, expression: Basic) -> Node:
        return self._graph.truth(self.value(expression))

    def _translate(self, e: Basic, exact: bool) -> Node:
        graph = self._graph
        match e:
            case Symbol():
                return self._resolve(e)
            case boolalg.BooleanAtom():
                return graph.constant(bool(e), DType.BOOL)
            case sympy.Number() | sympy.NumberSymbol():
                return graph.constant(float(e))
            case sympy.Add():
                terms = [self._term(term, exact) for term in self._in_order(e)]
                return arithmetic.add(graph, terms)
            case sympy.Mul() | sympy.Pow():
                return self._product(sympy.Mul.make_args(e), exact)
            case sympy.Piecewise():
                return self._piecewise(e, exact)
            case Relational():
                sides = (e.rhs, e.lhs) if e.rel_op.startswith(">") else e.args
                return graph.apply(_RELATIONS[e.rel_op], *(self.number(x, True) for x in sides))
            case boolalg.Not():
                return graph.apply(Op.NOT, self._truth(e.args[0]))
            case boolalg.ITE():
                return graph.where(*map(self._truth, e.args))
            case boolalg.BooleanFunction():
                parts = map(self._truth, self._in_order(e))
                return reduce(lambda a, b: graph.apply(_CONNECTIVES[type(e)], a, b), parts)
            case nodes.Reduction():
                return self._reduction(e)
            case nodes.Numel():
                return self._extent(self.value(e.args[0]), Fact.NUMEL)
            case nodes.Size():
                return self._extent(self.value(e.args[0]), Fact.SIZE, int(e.args[1]))
        args = self._in_order(e) if isinstance(e, sympy.Max | sympy.Min) else e.args
        operands = (self.number(x, isinstance(e, _STAIRCASES)) for x in args)
        return apply_function(graph, type(e).__name__, *operands)

    def _in_order(self, expression: Basic) -> list[Basic]:
        """SymPy sorts by name. Sorting by order of appearance lets a rename change no bit."""
        return sorted(expression.args, key=self._key)

    def _key(self, e: Basic) -> tuple[Any, ...]:
        if e not in self._keys:
            if e.is_Number:
                self._keys[e] = (-1, "", float(e))
            else:
                keys = [self._key(arg) for arg in e.args]
                unordered = isinstance(e, sympy.Add | sympy.Mul | sympy.Max | sympy.Min)
                self._keys[e] = (1, type(e).__name__, sorted(keys) if unordered else keys)
        return self._keys[e]

    def _term(self, term: Expr, exact: bool) -> arithmetic.Term:
        leading, *rest = sympy.Mul.make_args(term)
        if leading.is_Number and leading.is_negative:
            return True, self._product((-leading, *rest), exact)
        return False, self.number(term, exact)

    def _product(self, expressions: tuple[Expr, ...], exact: bool) -> Node:
        graph = self._graph
        if expressions[0] is sympy.S.NegativeOne and len(expressions) == 2:
            return graph.apply(Op.NEG, self.number(expressions[1], exact))
        factors: list[arithmetic.Factor] = []
        for e in sorted(expressions, key=self._key):
            if e.is_Rational and max(abs(e.p), e.q) < 2**53:
                factors += [(graph.constant(e.p), Fraction(1)), (graph.constant(e.q), Fraction(-1))]
            elif not e.is_Pow:
                factors.append((self.number(e, exact), Fraction(1)))
            else:
                factors.append(self._power(self.number(e.base, exact), e.exp))
        return arithmetic.multiply(graph, factors, exact)

    def _power(self, base: Node, exponent: Expr) -> arithmetic.Factor:
        if exponent.is_Number and exponent.is_finite:
            power = Fraction(float(exponent))
            if arithmetic.is_small_power(power):
                return base, power
        return self._graph.call("pow", base, self.number(exponent)), Fraction(1)

    def _piecewise(self, e: sympy.Piecewise, exact: bool) -> Node:
        arms = [(self._truth(condition), self.number(value, exact)) for value, condition in e.args]
        result = self._graph.constant(math.nan)  # As in SymPy, where no condition holds.
        for condition, value in reversed(arms):
            result = self._graph.where(condition, value, result)
        return result

    def _extent(self, x: Node, fact: Fact, axis: int | None = None) -> Node:
        return self._graph.fact(fact, axis) if x.scope is Scope.ELEMENT else self._graph.constant(1)

    def _reduction(self, e: nodes.Reduction) -> Node:
        graph = self._graph
        x = self.number(e.operand)
        site = reduction_key(self._rule, e) if e.spans_model else None
        if isinstance(e, nodes.Amax):
            return self._fold(Fold.MAX, x, site)
        if isinstance(e, nodes.Amin):
            return graph.apply(Op.NEG, self._fold(Fold.MAX, graph.apply(Op.NEG, x), site))
        summand = graph.cast(x, self._sum_dtype) if x.scope is Scope.ELEMENT else x
        is_root = isinstance(e, nodes.Norm | nodes.Rms)
        # Squaring after widening keeps the norm of 1e-30 and of 1e30 in range.
        result = self._fold(
            Fold.SUM, graph.apply(Op.MUL, summand, summand) if is_root else summand, site
        )
        if isinstance(e, nodes.Mean | nodes.Rms):
            count = self._fold(Fold.SUM, self._extent(x, Fact.NUMEL), site and f"{site} count")
            result = graph.apply(Op.DIV, result, count)
        return graph.call("sqrt", result) if is_root else result

    def _fold(self, fold: Fold, x: Node, site: str | None) -> Node:
        graph = self._graph
        if x.scope is Scope.ELEMENT:
            x = graph.cast(x, self._sum_dtype) if fold is Fold.SUM else x
            x = graph.node(Op.REDUCE, DType.F64, Scope.TENSOR, x, attribute=fold)
        if site is None:
            return x
        # An empty tensor's own mean is NaN, and must not spoil the model's.
        has_elements = graph.apply(Op.LT, 0.0, graph.fact(Fact.NUMEL))
        counts = graph.apply(Op.AND, graph.is_active(), has_elements)
        share = graph.where(counts, x, fold.identity)
        return graph.node(Op.EXCHANGE, DType.F64, Scope.MODEL, share, attribute=(fold, site))
