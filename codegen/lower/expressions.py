"""Translate SymPy expressions into IR. SymPy goes no further than this."""

import math
from collections.abc import Callable
from fractions import Fraction
from functools import partial, reduce
from itertools import permutations
from typing import Any

import sympy
from sympy import Basic, Expr, Symbol
from sympy.core.relational import Relational
from sympy.logic import boolalg

from symstep.codegen.composites.statistics import extent
from symstep.codegen.ir import ELEMENT, Domain, Draw, DType, Graph, Node, Op, Scope
from symstep.rules.language import nodes

from . import arithmetic, matrices, reductions

_RELATIONS = {"<": Op.LT, "<=": Op.LE, ">": Op.LT, ">=": Op.LE, "==": Op.EQ, "!=": Op.NE}
_CONNECTIVES = {boolalg.And: Op.AND, boolalg.Or: Op.OR, boolalg.Xor: Op.XOR}
_RENAMED = {"Abs": "abs", "ceiling": "ceil"}
_STAIRCASES = (sympy.floor, sympy.ceiling, sympy.frac, sympy.Mod)


class Translator:
    """`resolve` gives a symbol's node, and `ranks` its order of appearance in the rule."""

    def __init__(
        self,
        graph: Graph,
        resolve: Callable[[Symbol], Node],
        ranks: dict[Symbol, int],
        rule: str,
    ) -> None:
        self._rule = rule
        self._graph = graph
        self._resolve = resolve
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
                return self._sum(e, exact)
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
                return reductions.lower_reduction(graph, e, self.number(e.operand), self._rule)
            case nodes.Numel():
                return extent(graph, self.value(e.args[0]))
            case nodes.Size():
                return reductions.size(graph, self.value(e.args[0]), int(e.args[1]))
            case nodes.Epsilon():
                return graph.constant(graph.epsilon)
            case nodes.Noise():
                draw, step = Draw(type(e).__name__.lower(), f"draw {e.args[2]}"), e.args[1]
                domain = ELEMENT if e.extent is None else graph.join(Domain(Scope.MATRIX, e.extent))
                return graph.node(
                    Op.DRAW, graph.element_dtype, domain, self.value(step), attribute=draw
                )
            case nodes.MatrixFunction():
                return self._matrix(e)
            case sympy.Max() | sympy.Min():
                pick = partial(graph.call, "maximum" if isinstance(e, sympy.Max) else "minimum")
                return reduce(pick, [self.number(x) for x in self._in_order(e)])
            case nodes.Opaque() | sympy.UnevaluatedExpr() | sympy.re() | sympy.conjugate():
                return self.number(e.args[0])
            case sympy.im():
                return graph.constant(0.0)
        name, is_exact = type(e).__name__, isinstance(e, _STAIRCASES)
        return graph.call(_RENAMED.get(name, name), *(self.number(x, is_exact) for x in e.args))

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

    def _sum(self, e: sympy.Add, exact: bool) -> Node:
        fused = self._sum_with_product(e) if len(e.args) == 2 else None
        terms = (self._term(term, exact) for term in self._in_order(e))
        return fused or arithmetic.add(self._graph, list(terms))

    def _sum_with_product(self, e: sympy.Add) -> Node | None:
        """`2 * matmul(a, b) + 3 * b`, as in a polynomial, is one call of BLAS, rounded once."""
        terms = (term.as_coeff_Mul() for term in self._in_order(e))
        for (alpha, product), (beta, addend) in permutations(terms):
            if isinstance(product, nodes.Matmul) and addend in product.args[:2]:
                a, b, c = map(self.number, (*product.args[:2], addend))
                weights = {"alpha": float(alpha), "beta": float(beta)}
                return matrices.product(self._graph, a, b, product.args[2].name, c, **weights)
        return None

    def _matrix(self, e: nodes.MatrixFunction) -> Any:
        graph, first = self._graph, e.args[0]
        match e:
            case nodes.Matmul():
                factors = self.number(first), self.number(e.args[1])
                return matrices.product(graph, *factors, e.args[2].name)
            case nodes.Transpose():
                return matrices.transpose(graph, self.number(first))
            case nodes.Reshape():
                return matrices.reshape(graph, self.number(first), list(map(int, e.args[1])))
            case nodes.Linalg():
                return matrices.linalg(graph, e, list(map(self.number, e.operands)))
        widest = graph.sum_dtype
        operands = [
            matrices.operand(graph, self.value(x), x.is_Integer, widest) for x in e.args[2:]
        ]
        return matrices.call(graph, first, int(e.args[1]), operands)
