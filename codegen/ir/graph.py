"""Build IR nodes: infer types and domains, and make each distinct operation once."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace
from typing import Any

from symstep.rules.language.shapes import broadcast
from symstep.rules.language.trace import Shape

from .nodes import Attribute, MatrixOp, Node, Op
from .refs import Ref, Space, TensorFact
from .types import CONSTANT, ELEMENT, GROUP, TENSOR, Domain, DType, Scope

Operand = Node | float

COMPARISONS = (Op.LT, Op.LE, Op.EQ, Op.NE)
_WHERE_FORMS: dict[Op, Callable[["Graph", Node], tuple[Node, Node]]] = {
    Op.AND: lambda graph, x: (x, graph.constant(False, DType.BOOL)),
    Op.OR: lambda graph, x: (graph.constant(True, DType.BOOL), x),
    Op.XOR: lambda graph, x: (graph.apply(Op.NOT, x), x),
}
_COMMUTATIVE = (Op.ADD, Op.MUL, Op.EQ, Op.NE, Op.AND, Op.OR, Op.XOR)


@dataclass(eq=False)
class Graph:
    """A set of nodes, and the only way to make them.

    Scalars are float64. One that meets an array is rounded once, to the array's type.
    """

    element_dtype: DType
    shape: Shape = ()
    sharded: Shape = ()
    sum_dtype: DType = DType.F64
    permuted_dims: int = 0
    """These are as in `KernelSignature`."""
    callees: list[Any] = field(default_factory=list)
    names: dict[Node, str] = field(default_factory=dict)
    switches: dict[Node, Node] = field(default_factory=dict)
    """For each condition on arrays that is the same throughout a tensor, the scalar one."""
    owner: str = ""
    """The equation that new nodes belong to."""
    _nodes: dict[tuple[Any, ...], Node] = field(default_factory=dict)

    @property
    def nodes(self) -> list[Node]:
        """All that were made, in that order, needed or not."""
        return list(self._nodes.values())

    @property
    def epsilon(self) -> float:
        return 2.0 ** (-52 if self.element_dtype is DType.F64 else -23)

    def copy(self) -> "Graph":
        names, switches, nodes = dict(self.names), dict(self.switches), dict(self._nodes)
        return replace(self, names=names, switches=switches, _nodes=nodes)

    def emptied(self) -> "Graph":
        return replace(self, names={}, switches={}, _nodes={})

    def node(
        self, op: Op, dtype: DType, domain: Domain, *args: Node, attribute: Attribute = None
    ) -> Node:
        operands = frozenset(args) if op in _COMMUTATIVE else args
        # repr tells 0.0 from -0.0, and finds a NaN again.
        key = (op, dtype, domain, operands, repr(attribute))
        if key not in self._nodes:
            serial = len(self._nodes)
            self._nodes[key] = Node(op, dtype, domain, args, attribute, serial, self.owner)
        return self._nodes[key]

    def named(self, name: str, node: Node) -> Node:
        if name and node.op is not Op.CONSTANT:
            self.names.setdefault(node, name)
        return node

    def constant(self, value: float, dtype: DType = DType.F64) -> Node:
        if dtype is DType.I32:
            value = (int(value) + 2**31) % 2**32 - 2**31
        elif dtype.is_float:
            value = float(value)
        return self.node(Op.CONSTANT, dtype, CONSTANT, attribute=value)

    def load(self, ref: Ref, dtype: DType, domain: Domain, name: str) -> Node:
        return self.named(name, self.node(Op.LOAD, dtype, domain, attribute=ref))

    def fact(self, fact: TensorFact, argument: int | None = None) -> Node:
        name = fact if argument is None else f"{fact}_{argument}".replace("-", "minus_")
        return self.load(Ref(Space.FACT, fact, argument or 0), DType.F64, TENSOR, name)

    def is_active(self) -> Node:
        return self.named("has_gradient", self.truth(self.fact(TensorFact.ACTIVE)))

    def apply(self, op: Op, *operands: Operand, attribute: Attribute = None) -> Node:
        """An operation whose operands all have one type."""
        args, dtype, domain = self._unify(operands)
        if op in (Op.MUL, Op.DIV) and args[1].is_constant(1):
            return args[0]
        if op is Op.MUL and args[0].is_constant(1):
            return args[1]
        if op in _WHERE_FORMS and (switches := [x for x in args if x in self.switches]):
            # Triton's interpreter cannot broadcast a scalar condition, except in a selection.
            other = args[args[0] is switches[0]]
            arms = _WHERE_FORMS[op](self, other)
            return self.node(Op.WHERE, dtype, domain, switches[0], *arms)
        result = DType.BOOL if op in COMPARISONS else dtype
        return self.node(op, result, domain, *args, attribute=attribute)

    def call(self, function: str, *operands: Operand) -> Node:
        return self.apply(Op.CALL, *operands, attribute=function)

    def where(self, condition: Node, if_true: Operand, if_false: Operand) -> Node:
        arms, dtype, domain = self._unify((if_true, if_false), condition.domain)
        if condition.op is Op.CONSTANT:
            return arms[0] if condition.value else arms[1]
        if domain.scope is Scope.MATRIX:
            arms = [self.broadcast_to(arm, domain, dtype) for arm in arms]
        if domain.is_array:
            condition = self.as_operand(condition, domain, DType.BOOL)
        return self.node(Op.WHERE, dtype, domain, condition, *arms)

    def cast(self, x: Node, dtype: DType) -> Node:
        if x.op is Op.CONSTANT:
            return self.constant(x.value, dtype)
        if x.op is Op.MATRIX and x.name == "transpose":  # So both share one dense copy.
            return self.matrix("transpose", x.domain.extent, dtype, self.cast(x.args[0], dtype))
        return x if x.dtype is dtype else self.node(Op.CAST, dtype, x.domain, x)

    def bitcast(self, x: Node, dtype: DType) -> Node:
        return self.node(Op.BITCAST, dtype, x.domain, x)

    def number(self, x: Node) -> Node:
        """A condition counts as 1 or 0."""
        return self.where(x, 1.0, 0.0) if x.dtype is DType.BOOL else x

    def truth(self, x: Node) -> Node:
        return x if x.dtype is DType.BOOL else self.apply(Op.NE, x, 0.0)

    def matrix(self, function: str, shape: Shape, dtype: DType, *args: Node, **fixed: Any) -> Node:
        attribute = MatrixOp(function, tuple(fixed.items()))
        return self.node(Op.MATRIX, dtype, Domain(Scope.MATRIX, shape), *args, attribute=attribute)

    def axes_of(self, domain: Domain) -> tuple[int, ...]:
        """The parameter's axes that a value varies along. One of size 1 counts only if sharded."""
        if domain.scope is Scope.ELEMENT:
            return tuple(a for a, size in enumerate(self.shape) if size != 1 or a in self.sharded)
        return domain.extent

    def along(self, axes: Iterable[int]) -> Domain:
        extent = tuple(sorted(set(axes)))
        return ELEMENT if extent == self.axes_of(ELEMENT) else Domain(Scope.AXIS, extent)

    def join(self, *domains: Domain) -> Domain:
        """The domain of an operation on these. Whatever has the parameter's shape is fused."""
        finest, arrays = max(domains), [domain for domain in domains if domain.is_array]
        if finest.scope is Scope.AXIS:
            return self.along(axis for domain in arrays for axis in domain.extent)
        if finest.scope is not Scope.MATRIX:
            return finest
        shape = broadcast(*(domain.shape_for(self.shape) for domain in arrays))
        return ELEMENT if shape == self.shape else Domain(Scope.MATRIX, shape)

    def as_operand(self, x: Node, domain: Domain, dtype: DType) -> Node:
        """A value as an operation on arrays of this domain takes it. Constants stay constants."""
        if x.domain in (domain, CONSTANT):
            return self.cast(x, dtype)
        if not x.domain.is_array:
            return (
                self._switch(x, domain)
                if dtype is DType.BOOL
                else self._broadcast(x, domain, dtype)
            )
        if domain.scope is Scope.MATRIX:
            x = self.as_matrix(x)
            padded = (1,) * (len(domain.extent) - len(x.domain.extent)) + x.domain.extent
            if padded != x.domain.extent:
                x = self.matrix("reshape", padded, x.dtype, x, to=padded)
            return self.cast(x, dtype)
        return self.cast(self._handoff(x, domain), dtype)

    def broadcast_to(self, x: Node, domain: Domain, dtype: DType) -> Node:
        """A node of exactly this domain, even for a constant: something that can be stored."""
        x = self.as_operand(x, domain, dtype)
        if x.domain == CONSTANT:
            x = self._broadcast(x, domain, dtype)
        if x.domain != domain:
            x = self.matrix("expand", domain.extent, dtype, x, to=domain.extent)
        return x

    def as_matrix(self, x: Node) -> Node:
        domain = Domain(Scope.MATRIX, x.domain.shape_for(self.shape))
        if not x.domain.is_array:
            return self._broadcast(self.number(x), domain, self.element_dtype)
        return x if x.domain == domain else self._handoff(x, domain)

    def flag(self, condition: Node, domain: Domain) -> Node:
        """A scalar condition as a stage reads it: a bool for torch, and else 1 or 0."""
        number = self.number(condition)
        self.named(self.names.get(condition, f"{self.owner}_condition"), number)
        if domain.scope is Scope.MATRIX:
            return self.node(Op.BROADCAST, DType.BOOL, Domain(Scope.MATRIX), number)
        return self._broadcast(number, domain, self.element_dtype)

    def _switch(self, condition: Node, domain: Domain) -> Node:
        switch = self.truth(self.flag(condition, domain))
        self.switches[switch] = condition
        return switch

    def _broadcast(self, x: Node, domain: Domain, dtype: DType) -> Node:
        if domain.scope is Scope.MATRIX:
            domain = Domain(Scope.MATRIX, (1,) * len(domain.extent))
        return self.node(Op.BROADCAST, dtype, domain, self.cast(x, DType.F64))

    def _handoff(self, x: Node, domain: Domain) -> Node:
        if x.dtype is DType.BOOL:
            number = self._handoff(self.number(x), domain)
            return self.node(Op.NE, DType.BOOL, domain, number, self.constant(0, number.dtype))
        if x.op is Op.HANDOFF and x.args[0].domain == domain:
            return x.args[0]
        moved = self.node(Op.HANDOFF, self.element_dtype, domain, x)
        return self.named(self.names[x], moved) if x in self.names else moved

    def _unify(
        self, operands: tuple[Operand, ...], least: Domain = GROUP
    ) -> tuple[list[Node], DType, Domain]:
        nodes = [x for x in operands if isinstance(x, Node)]
        domain = self.join(least, GROUP, *(x.domain for x in nodes))
        finest = max(nodes, key=lambda x: x.scope, default=None)
        dtype = finest.dtype if finest else DType.F64
        is_fused = finest is not None and finest.scope in (Scope.AXIS, Scope.ELEMENT)
        if domain.is_array and dtype.is_float and not is_fused:
            dtype = self.element_dtype
        args = [x if isinstance(x, Node) else self.constant(x, dtype) for x in operands]
        if domain.is_array:
            return [self.as_operand(x, domain, dtype) for x in args], dtype, domain
        return [self.cast(x, dtype) for x in args], dtype, domain
