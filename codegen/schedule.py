"""Cut a dataflow at its reductions into tensor stages, element stages and exchanges."""

from collections.abc import Iterable

from .ir import Exchange, Kind, Node, Op, Place, Scope, Stage, Transfer, reachable
from .lowering import Dataflow

_CUTS = (Op.REDUCE, Op.EXCHANGE)


def schedule(dataflow: Dataflow) -> tuple[Stage | Exchange, ...]:
    """No scratch is kept for elements: a later stage reloads state, and recomputes the rest."""
    return _Scheduler(dataflow).run()


class _Scheduler:
    def __init__(self, dataflow: Dataflow) -> None:
        stores = dataflow.stores
        self._nodes = reachable([*stores.values(), *dataflow.contributions])
        self._scalar_stores = {p: x for p, x in stores.items() if p.kind is Kind.SCALAR}
        self._element_stores = {p: x for p, x in stores.items() if p.kind is not Kind.SCALAR}
        self._cuts = [node for node in self._nodes if node.op in _CUTS]
        self._saved: dict[Node, Place] = {}
        self._slots: dict[Node, Place] = {}
        self._slot_count = 0
        self._stages: list[Stage | Exchange] = []

    def run(self) -> tuple[Stage | Exchange, ...]:
        while self._cuts or self._element_stores:
            blocked = self._blocked()
            ready = [cut for cut in self._cuts if cut.args[0] not in blocked]
            exchanges = [cut for cut in ready if cut.op is Op.EXCHANGE]
            if exchanges:
                self._exchange(exchanges)
            else:
                self._stream(ready, blocked)
            self._cuts = [cut for cut in self._cuts if cut not in self._saved]
        self._tensor_stage(self._scalar_stores)
        return tuple(self._stages)

    def _blocked(self) -> set[Node]:
        """The nodes that wait for a reduction."""
        blocked = set(self._cuts)
        for node in self._nodes:
            if not blocked.isdisjoint(node.args):
                blocked.add(node)
        return blocked

    def _new_slot(self) -> Place:
        self._slot_count += 1
        return Place(Kind.SLOT, self._slot_count - 1)

    def _exchange(self, cuts: list[Node]) -> None:
        slots = {cut: self._new_slot() for cut in cuts}
        self._tensor_stage({slot: cut.args[0] for cut, slot in slots.items()})
        transfers = (Transfer(cut.attribute[1], cut.attribute[0], s) for cut, s in slots.items())
        self._stages.append(Exchange(tuple(transfers)))
        self._saved |= slots

    def _stream(self, reductions: list[Node], blocked: set[Node]) -> None:
        """One pass over the elements, after the tensor stage that makes its scalars."""
        later = [cut.args[0] for cut in self._cuts if cut.op is Op.REDUCE and cut not in reductions]
        summands = [cut.args[0] for cut in reductions]
        stores = dict(self._element_stores)
        if later or not blocked.isdisjoint(stores.values()):
            stores = self._early_stores(summands, later)
        partials = {cut: Place(Kind.PARTIAL, (cut.attribute, cut.serial)) for cut in reductions}
        writes = stores | {place: cut.args[0] for cut, place in partials.items()}

        nodes = self._needed(writes.values())
        scalars = [node.args[0] for node in nodes if node.op is Op.BROADCAST]
        fresh = {x: self._new_slot() for x in dict.fromkeys(scalars) if x not in self._slots}
        self._slots |= fresh
        scalar_writes = {place: x for x, place in fresh.items()}
        if not self._cuts:  # Scalar state goes out last, so any tensor stage can recompute from it.
            scalar_writes, self._scalar_stores = scalar_writes | self._scalar_stores, {}
        self._tensor_stage(scalar_writes)
        self._emit(Scope.ELEMENT, writes)

        self._saved |= partials | {x: place for place, x in stores.items()}
        self._element_stores = {p: x for p, x in self._element_stores.items() if p not in stores}

    def _early_stores(self, summands: list[Node], later: list[Node]) -> dict[Place, Node]:
        """State that this pass computes anyway, and whose old value no later pass needs."""
        computed = set(self._needed(summands))
        early = {p: x for p, x in self._element_stores.items() if x in computed}
        while True:
            kept = set(early.values())
            rest = [x for place, x in self._element_stores.items() if place not in early]
            needed = reachable(rest + later, lambda x: x in kept or self._is_leaf(x))  # noqa: B023
            clobbered = {self._source(x) for x in needed if x not in kept} & early.keys()
            if not clobbered:
                return early
            early = {place: x for place, x in early.items() if place not in clobbered}

    def _tensor_stage(self, writes: dict[Place, Node]) -> None:
        if writes:
            self._emit(Scope.TENSOR, writes)

    def _emit(self, scope: Scope, writes: dict[Place, Node]) -> None:
        nodes = self._needed(writes.values())
        reads = {node: place for node in nodes if (place := self._source(node))}
        body = tuple(node for node in nodes if node not in reads)
        self._stages.append(Stage(scope, reads, body, writes))

    def _needed(self, roots: Iterable[Node]) -> list[Node]:
        return reachable(roots, self._is_leaf)

    def _is_leaf(self, node: Node) -> bool:
        return node.op is Op.BROADCAST or node in self._saved

    def _source(self, node: Node) -> Place | None:
        if node.op is Op.BROADCAST:
            return self._slots.get(node.args[0])
        return self._saved.get(node, node.attribute if node.op is Op.LOAD else None)
