"""Cut a dataflow into stages, at its reductions and wherever a value changes its domain."""

from collections.abc import Iterable

from symstep.codegen.dataflow import Dataflow
from symstep.codegen.ir import (
    ARRAYS,
    ELEMENT,
    TENSOR,
    Across,
    Domain,
    Fold,
    Node,
    Op,
    Ref,
    Scope,
    Space,
    reachable,
)
from symstep.codegen.program import Exchange, Stage, Transfer
from symstep.codegen.signature import KernelSignature
from symstep.codegen.tiling import tiling_for
from symstep.rules.language import RuleError

MOST_PASSES = 16
"""Each pass recomputes from the start, so the code grows with the square of their number."""

_CUTS = (Op.REDUCE, Op.EXCHANGE, Op.SHARDS, Op.HANDOFF)
# A pass over the elements costs most, so it waits until the others have unblocked all they can.
_ORDER = (Scope.AXIS, Scope.MATRIX, Scope.ELEMENT)


def schedule(
    flow: Dataflow, signature: KernelSignature
) -> tuple[tuple[Stage | Exchange, ...], dict[Node, str]]:
    """The stages, and the names of their nodes.

    Within a domain nothing is kept: a later stage reloads state, and recomputes the rest.
    """
    flow = flow.copy()
    return _Scheduler(flow, signature).run(), flow.graph.names


def _stage_domain(node: Node) -> Domain:
    """The domain of the stages that can compute a node."""
    return Domain(Scope.MATRIX) if node.scope is Scope.MATRIX else node.domain


def _transfer(cut: Node, ref: Ref) -> Transfer:
    fold, key, axes = cut.get(Across)
    return Transfer(key, fold, ref, axes)


class _Scheduler:
    def __init__(self, dataflow: Dataflow, signature: KernelSignature) -> None:
        stores = dataflow.stores
        self._graph, self._predicates, self._signature = (
            dataflow.graph,
            dict(dataflow.predicates),
            signature,
        )
        self._nodes = reachable([*stores.values(), *dataflow.contributions])
        self._scalar_stores = {p: x for p, x in stores.items() if p.space not in ARRAYS}
        self._stores = {p: x for p, x in stores.items() if p.space in ARRAYS}
        self._cuts = [node for node in self._nodes if node.op in _CUTS]
        flags = [self._graph.flag(condition, TENSOR) for condition in self._predicates.values()]
        wanted = [node.args[0] for node in self._nodes + flags if node.op is Op.BROADCAST]
        self._scalars = list(dict.fromkeys(wanted))
        self._saved: dict[Node, Ref] = {}
        self._slots: dict[Node, Ref] = {}
        self._slot_count = 0
        self._stages: list[Stage | Exchange] = []

    def run(self) -> tuple[Stage | Exchange, ...]:
        while self._cuts or self._stores:
            if (
                sum(getattr(stage, "domain", None) == ELEMENT for stage in self._stages)
                >= MOST_PASSES
            ):
                raise RuleError(
                    f"it needs more than {MOST_PASSES} passes over the weights, as each reduction "
                    "waits for the one before. Put the loop into a function for `call`."
                )
            blocked = self._blocked()
            ready = [cut for cut in self._cuts if cut.args[0] not in blocked]
            if exchanges := [cut for cut in ready if cut.op in (Op.EXCHANGE, Op.SHARDS)]:
                self._exchange(exchanges)
            else:
                due = [cut.args[0] for cut in ready] or self._stores.values()
                domain = min(map(_stage_domain, due), key=lambda found: _ORDER.index(found.scope))
                self._hand_over_scalars(blocked)
                self._stream(
                    domain, [c for c in ready if _stage_domain(c.args[0]) == domain], blocked
                )
            self._cuts = [cut for cut in self._cuts if cut not in self._saved]
        self._tensor_stage(self._scalar_stores)
        return tuple(self._stages)

    def _blocked(self) -> set[Node]:
        """The nodes that wait for a cut."""
        blocked = set(self._cuts)
        for node in self._nodes:
            if not blocked.isdisjoint(node.args):
                blocked.add(node)
        return blocked

    def _new_slot(self) -> Ref:
        self._slot_count += 1
        return Ref(Space.SLOT, number=self._slot_count - 1)

    def _exchange(self, cuts: list[Node]) -> None:
        refs = {cut: self._ref_for(cut) for cut in cuts}
        for domain in dict.fromkeys(max(cut.domain, TENSOR) for cut in cuts):
            alike = (cut for cut in cuts if max(cut.domain, TENSOR) == domain)
            self._emit(domain, {refs[cut]: cut.args[0] for cut in alike})
        self._stages.append(Exchange(tuple(_transfer(*item) for item in refs.items())))
        self._saved |= refs

    def _hand_over_scalars(self, blocked: set[Node]) -> None:
        """Put every scalar that is known by now where the streaming stages will find it."""
        fresh = {x: self._new_slot() for x in self._scalars if x not in blocked}
        self._scalars = [x for x in self._scalars if x in blocked]
        self._slots |= fresh
        writes = {ref: x for x, ref in fresh.items()}
        # Scalar state goes out last, so that any tensor stage can recompute from it.
        if all(cut.domain.is_array for cut in self._cuts):
            writes, self._scalar_stores = writes | self._scalar_stores, {}
        self._tensor_stage(writes)

    def _stream(self, domain: Domain, cuts: list[Node], blocked: set[Node]) -> None:
        """One pass over a domain."""
        later = [
            c.args[0] for c in self._cuts if _stage_domain(c.args[0]) == domain and c not in cuts
        ]
        stores = {p: x for p, x in self._stores.items() if _stage_domain(x) == domain}
        if later or not blocked.isdisjoint(stores.values()):
            stores = self._early_stores(stores, [cut.args[0] for cut in cuts], later)
        refs = {cut: self._ref_for(cut) for cut in cuts}
        self._predicates |= {
            p: self._predicates[cut] for cut, p in refs.items() if cut in self._predicates
        }
        self._emit(domain, stores | {ref: cut.args[0] for cut, ref in refs.items()})
        self._saved |= {x: ref for ref, x in stores.items()} | refs
        self._stores = {p: x for p, x in self._stores.items() if p not in stores}

    def _ref_for(self, cut: Node) -> Ref:
        if cut.op is Op.REDUCE and cut.domain == TENSOR:
            return Ref(Space.PARTIAL, number=cut.serial, fold=cut.get(Fold))
        if not cut.domain.is_array:
            return self._new_slot()
        is_sent_on = cut.op is Op.HANDOFF and cut.args[0].scope is not Scope.MATRIX
        domain = cut.args[0].domain if is_sent_on else cut.domain
        fold = cut.get(Fold) if cut.op is Op.REDUCE else None
        return Ref(Space.SCRATCH, "", cut.serial, fold, domain, cut.dtype)

    def _early_stores(
        self, stores: dict[Ref, Node], handed_on: list[Node], later: list[Node]
    ) -> dict[Ref, Node]:
        """State that this pass computes anyway, and whose old value no later pass needs."""
        computed = set(self._needed(handed_on))
        early = {p: x for p, x in stores.items() if x in computed}
        while True:
            kept = set(early.values())
            rest = [x for ref, x in stores.items() if ref not in early]
            needed = reachable(rest + later, lambda x: x in kept or self._is_leaf(x))  # noqa: B023
            clobbered = {self._source(x) for x in needed if x not in kept} & early.keys()
            if not clobbered:
                return early
            early = {ref: x for ref, x in early.items() if ref not in clobbered}

    def _tensor_stage(self, writes: dict[Ref, Node]) -> None:
        if writes:
            self._emit(TENSOR, writes)

    def _emit(self, domain: Domain, writes: dict[Ref, Node]) -> None:
        nodes = self._needed(writes.values())
        predicated = [key for key in (*nodes, *writes) if key in self._predicates]
        predicates = {key: self._graph.flag(self._predicates[key], domain) for key in predicated}
        nodes = self._needed([*writes.values(), *predicates.values()])
        reads = {node: ref for node in nodes if (ref := self._source(node))}
        body = tuple(node for node in nodes if node not in reads)
        tiling = None
        if domain.scope in (Scope.AXIS, Scope.ELEMENT):
            refs = (*reads.values(), *writes)
            others = (ref.domain for ref in refs if ref.space is Space.SCRATCH)
            has_quant_blocks = any(ref.space is Space.SCALES for ref in refs)
            tiling = tiling_for(domain, others, self._signature, has_quant_blocks)
        self._stages.append(Stage(domain, reads, body, writes, predicates, tiling))

    def _needed(self, roots: Iterable[Node]) -> list[Node]:
        return reachable(roots, self._is_leaf)

    def _is_leaf(self, node: Node) -> bool:
        return node.op is Op.BROADCAST or node.op in _CUTS or node in self._saved

    def _source(self, node: Node) -> Ref | None:
        if node.op is Op.BROADCAST:
            return self._slots.get(node.args[0])
        return self._saved.get(node, node.get(Ref) if node.op is Op.LOAD else None)
