"""Find what a step can skip: whatever only an untaken branch of a condition on the step needs.

A set of cases is a truth table over the conditions, held as the bits of an int.
"""

from dataclasses import replace

from symstep.codegen.dataflow import Dataflow
from symstep.codegen.ir import ARRAYS, DType, Graph, Node, Op, Ref, Scope, reachable

_MOST_CONDITIONS = 8


def predicate_branches(flow: Dataflow) -> Dataflow:
    """Give each store and array that is not always needed the condition under which it is."""
    flow = flow.copy()
    graph, stores, others = flow.graph, flow.stores, flow.contributions
    nodes = reachable([*stores.values(), *others])
    cases = _Cases(graph, nodes)
    needed: dict[Node | Ref, int] = dict.fromkeys(others, cases.every)
    for ref, value in stores.items():
        needed[ref] = cases.changing(ref, value)
        needed[value] = needed.get(value, 0) | needed[ref]
    for node in reversed(nodes):
        # A scalar is computed on every step, and another tensor may need its model reduction.
        when = needed.get(node, 0) if node.domain.is_array else cases.every
        shares = [when] * len(node.args)
        if node.op is Op.WHERE and (chosen := cases.of(node.args[0])) is not None:
            shares[1:] = when & chosen, when & ~chosen
        for arg, share in zip(node.args, shares, strict=True):
            needed[arg] = needed.get(arg, 0) | share
    graph.owner = "needed"
    predicates = {
        key: cases.condition(when)
        for key, when in needed.items()
        if when != cases.every and _costs_something(key)
    }
    return replace(flow, predicates=predicates)


def _costs_something(key: Node | Ref) -> bool:
    """Fused arithmetic is cheaper to do than to skip. Memory and torch calls are not."""
    if isinstance(key, Ref):
        return key.space in ARRAYS
    if key.op is Op.BROADCAST or not key.domain.is_array:
        return False
    return key.scope is Scope.MATRIX or key.op in (Op.LOAD, Op.HANDOFF)


class _Cases:
    def __init__(self, graph: Graph, nodes: list[Node]) -> None:
        self._graph = graph
        late: set[Node] = set()
        for node in nodes:
            if node.domain.is_array or not late.isdisjoint(node.args):
                late.add(node)
        found = dict.fromkeys(graph.switches[node] for node in nodes if node in graph.switches)
        self._conditions = [c for c in found if c not in late][:_MOST_CONDITIONS]
        count = 2 ** len(self._conditions)
        self.every: int = 2**count - 1
        self._tables = {
            condition: sum(1 << case for case in range(count) if case >> position & 1)
            for position, condition in enumerate(self._conditions)
        }

    def of(self, switch: Node) -> int | None:
        return self._tables.get(self._graph.switches.get(switch, switch))

    def changing(self, ref: Ref, value: Node) -> int:
        """The cases in which a store does not just put back what was there."""
        if value.loads(ref):
            return 0
        if value.op is not Op.WHERE or (chosen := self.of(value.args[0])) is None:
            return self.every
        if_true, if_false = (self.changing(ref, arm) for arm in value.args[1:])
        return if_true & chosen | if_false & ~chosen

    def condition(self, table: int, known: int | None = None) -> Node:
        """A scalar that is true in exactly these cases, by Shannon's expansion."""
        graph, known = self._graph, len(self._conditions) if known is None else known
        if not known:
            return graph.constant(bool(table), DType.BOOL)
        halves = divmod(table, 2**2 ** (known - 1))
        if_true, if_false = (self.condition(half, known - 1) for half in halves)
        condition = self._conditions[known - 1]
        if if_true is if_false:
            return if_true
        if if_true.op is if_false.op is Op.CONSTANT:
            return condition if if_true.value else graph.apply(Op.NOT, condition)
        return graph.where(condition, if_true, if_false)
