"""Build IR nodes: infer types and scopes, and make each distinct operation once."""

from typing import Any

from .ir import DType, Fact, Kind, Node, Op, Place, Scope

Operand = Node | float

_COMPARISONS = (Op.LT, Op.LE, Op.EQ, Op.NE)
_COMMUTATIVE = (Op.ADD, Op.MUL, Op.EQ, Op.NE, Op.AND, Op.OR, Op.XOR)


class Graph:
    """Scalars are float64. One that meets an element is rounded once, to the element's type."""

    def __init__(self, element_dtype: DType) -> None:
        self.element_dtype = element_dtype
        self.names: dict[Node, str] = {}
        self.owner = ""
        self._nodes: dict[tuple[Any, ...], Node] = {}

    def node(self, op: Op, dtype: DType, scope: Scope, *args: Node, attribute: Any = None) -> Node:
        operands = frozenset(args) if op in _COMMUTATIVE else args
        # repr tells 0.0 from -0.0, and finds a NaN again.
        key = (op, dtype, scope, operands, repr(attribute))
        if key not in self._nodes:
            self._nodes[key] = Node(op, dtype, scope, args, attribute, len(self._nodes), self.owner)
        return self._nodes[key]

    def named(self, name: str, node: Node) -> Node:
        if node.op is not Op.CONSTANT:
            self.names.setdefault(node, name)
        return node

    def constant(self, value: float, dtype: DType = DType.F64) -> Node:
        if dtype is DType.I32:
            value = (int(value) + 2**31) % 2**32 - 2**31
        elif dtype.is_float:
            value = float(value)
        return self.node(Op.CONSTANT, dtype, Scope.CONSTANT, attribute=value)

    def load(self, place: Place, dtype: DType, scope: Scope, name: str) -> Node:
        return self.named(name, self.node(Op.LOAD, dtype, scope, attribute=place))

    def fact(self, fact: Fact, argument: int | None = None) -> Node:
        name = fact if argument is None else f"{fact}_{argument}".replace("-", "minus_")
        return self.load(Place(Kind.FACT, (fact, argument or 0)), DType.F64, Scope.TENSOR, name)

    def is_active(self) -> Node:
        return self.named("has_gradient", self.truth(self.fact(Fact.ACTIVE)))

    def apply(self, op: Op, *operands: Operand, attribute: Any = None) -> Node:
        """An operation whose operands all have one type."""
        args, dtype, scope = self._unify(operands)
        if op in (Op.MUL, Op.DIV) and _is_constant(args[1], 1):
            return args[0]
        if op is Op.MUL and _is_constant(args[0], 1):
            return args[1]
        result = DType.BOOL if op in _COMPARISONS else dtype
        return self.node(op, result, scope, *args, attribute=attribute)

    def call(self, function: str, *operands: Operand) -> Node:
        return self.apply(Op.CALL, *operands, attribute=function)

    def where(self, condition: Node, if_true: Operand, if_false: Operand) -> Node:
        arms, dtype, scope = self._unify((if_true, if_false), condition.scope)
        if condition.op is Op.CONSTANT:
            return arms[0] if condition.attribute else arms[1]
        if scope is Scope.ELEMENT:
            condition = self.per_element(condition, DType.BOOL)
        return self.node(Op.WHERE, dtype, scope, condition, *arms)

    def cast(self, x: Node, dtype: DType) -> Node:
        if x.op is Op.CONSTANT:
            return self.constant(x.attribute, dtype)
        return x if x.dtype is dtype else self.node(Op.CAST, dtype, x.scope, x)

    def bitcast(self, x: Node, dtype: DType) -> Node:
        return self.node(Op.BITCAST, dtype, x.scope, x)

    def number(self, x: Node) -> Node:
        """A condition counts as 1 or 0."""
        return self.where(x, 1.0, 0.0) if x.dtype is DType.BOOL else x

    def truth(self, x: Node) -> Node:
        return x if x.dtype is DType.BOOL else self.apply(Op.NE, x, 0.0)

    def per_element(self, x: Node, dtype: DType) -> Node:
        """Bring a value to element scope. Constants need no bringing."""
        if x.scope in (Scope.ELEMENT, Scope.CONSTANT):
            return self.cast(x, dtype)
        if dtype is DType.BOOL:
            flag = self.named(self.names.get(x, f"{self.owner}_condition"), self.number(x))
            return self.truth(self.per_element(flag, self.element_dtype))
        return self.spread(x, dtype)

    def spread(self, x: Node, dtype: DType) -> Node:
        """A node of element scope, even for a constant: something that can be stored."""
        if x.scope is Scope.ELEMENT:
            return self.cast(x, dtype)
        return self.node(Op.BROADCAST, dtype, Scope.ELEMENT, self.cast(x, DType.F64))

    def _unify(
        self, operands: tuple[Operand, ...], least: Scope = Scope.GROUP
    ) -> tuple[list[Node], DType, Scope]:
        nodes = [x for x in operands if isinstance(x, Node)]
        scope = max(least, Scope.GROUP, *(x.scope for x in nodes))
        finest = max(nodes, key=lambda x: x.scope, default=None)
        dtype = finest.dtype if finest else DType.F64
        if scope is Scope.ELEMENT and dtype.is_float and not (finest and finest.scope is scope):
            dtype = self.element_dtype
        args = [x if isinstance(x, Node) else self.constant(x, dtype) for x in operands]
        convert = self.per_element if scope is Scope.ELEMENT else self.cast
        return [convert(x, dtype) for x in args], dtype, scope


def _is_constant(x: Node, value: float) -> bool:
    return x.op is Op.CONSTANT and x.attribute == value
