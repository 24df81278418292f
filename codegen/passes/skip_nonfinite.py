"""Make a step change nothing if any tensor's gradient has a NaN or an infinity."""

from dataclasses import replace
from math import inf

from symstep.codegen.composites.statistics import expand, over_model
from symstep.codegen.dataflow import Dataflow
from symstep.codegen.ir import ELEMENT, WEIGHT, Fold, Graph, Node, Op, Scope, Statistic


def skip_nonfinite(flow: Dataflow) -> Dataflow:
    """It follows `encode`, so that a skipped step puts back the very bits that it found."""
    raw = [flow.gradient]

    def zeroed(graph: Graph, node: Node, args: list[Node]) -> Node | None:
        if node is not flow.gradient:
            return None
        raw[0] = graph.node(node.op, node.dtype, node.domain, *args, attribute=node.attribute)
        return graph.where(_all_finite(graph, raw[0]), raw[0], 0.0)

    # A decomposition would raise on a NaN, so the matrix stages get zeros.
    has_matrices = any(node.scope is Scope.MATRIX for node in flow.graph.nodes)
    new = flow.rewritten(zeroed) if has_matrices else flow.copy()
    graph, stores = new.graph, dict(new.stores)
    graph.owner = "skip"
    is_finite = _all_finite(graph, raw[0])
    domains = {part.ref: spec.domain for spec in new.state for part in spec.parts}
    for ref, domain in (domains | {WEIGHT: ELEMENT}).items():
        if value := stores.get(ref):
            stores[ref] = graph.where(
                is_finite, value, graph.load(ref, value.dtype, domain, ref.name)
            )
    return replace(new, stores=stores)


def _all_finite(graph: Graph, gradient: Node) -> Node:
    largest = expand(graph, Statistic("amax", None), graph.call("abs", gradient))
    overall = over_model(graph, Fold.MAX, largest, "largest gradient")
    return graph.named("is_finite", graph.apply(Op.LT, overall, inf))
