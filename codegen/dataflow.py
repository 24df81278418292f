"""A task as one graph, which each pass takes and returns until it is scheduled."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace

from .ir import CompilerError, Graph, Node, Ref
from .state import StateSpec

Expansion = Callable[[Graph, Node, list[Node]], Node | None]
"""Builds what is to stand for an old node, from its new operands. None keeps the operation."""


@dataclass(frozen=True, eq=False)
class Dataflow:
    """What a task stores, and the graph that computes it."""

    graph: Graph
    stores: Mapping[Ref, Node]
    state: tuple[StateSpec, ...]
    step: Node
    gradient: Node
    """The values of `s.t` and `g`."""
    contributions: tuple[Node, ...] = ()
    """Shares in the model reductions of other variants."""
    predicates: Mapping[Node | Ref, Node] = field(default_factory=dict)
    """For each array and store that is not always needed, the condition under which it is."""

    def copy(self) -> "Dataflow":
        """The same nodes, in a graph that may be added to."""
        return replace(self, graph=self.graph.copy())

    def rewritten(self, expand: Expansion) -> "Dataflow":
        """A new graph, built in the order of the old. Each value keeps its type and its name."""
        old, graph = self.graph, self.graph.emptied()
        new: dict[Node, Node] = {}
        for node in old.nodes:
            graph.owner, args = node.owner, [new[arg] for arg in node.args]
            kind = node.op, node.dtype, node.domain
            made = expand(graph, node, args) or graph.node(*kind, *args, attribute=node.attribute)
            if (made.dtype, made.domain) != kind[1:]:
                raise CompilerError(f"rewriting {node.name} in `{node.owner}` changed its type")
            new[node] = graph.named(old.names[node], made) if node in old.names else made
            if node in old.switches:
                graph.switches[made] = new[old.switches[node]]
        stores = {ref: new[node] for ref, node in self.stores.items()}
        shares = tuple(new[node] for node in self.contributions)
        return Dataflow(graph, stores, self.state, new[self.step], new[self.gradient], shares)
