"""Replace composite operations, such as `sign`, a norm or noise, by primitive ones."""

from collections.abc import Collection

from symstep.codegen.composites import noise, statistics
from symstep.codegen.composites.functions import COMPOSITES
from symstep.codegen.dataflow import Dataflow
from symstep.codegen.ir import Draw, DType, Graph, Node, Op, Statistic


def decompose(flow: Dataflow, kept: Collection[str] = ()) -> Dataflow:
    """Those named in `kept` stay whole, for a printer that has a spelling for them."""

    def expand(graph: Graph, node: Node, args: list[Node]) -> Node | None:
        if node.name in kept:
            return None
        if node.op is Op.STATISTIC:
            return statistics.expand(graph, node.get(Statistic), args[0])
        if node.op is Op.DRAW:
            return noise.expand(graph, node.get(Draw), args[0], node.domain)
        if node.op is Op.CALL and node.name in COMPOSITES:
            result = COMPOSITES[node.name](graph, *(_as_written(graph, x) for x in args))
            return (
                graph.broadcast_to(result, node.domain, node.dtype)
                if node.domain.is_array
                else result
            )
        return None

    return flow.rewritten(expand)


def _as_written(graph: Graph, x: Node) -> Node:
    """A scalar operand as a scalar again, so that work on it alone is done once for a tensor."""
    if x.op is Op.CONSTANT:
        return graph.cast(x, DType.F64)
    return x.args[0] if x.op is Op.BROADCAST else x
