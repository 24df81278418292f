"""From a traced rule to one graph of loads, operations and stores."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

from sympy import Symbol

from symstep.rules.language import RuleError, Trace
from symstep.rules.language.nodes import Reduction
from symstep.rules.language.trace import StateVariable
from symstep.rules.language.tracer import STEP_KEY

from . import formats, noise
from .expressions import Translator
from .formats import STORED_AS, Storage
from .graph import Graph
from .ir import GRADIENT, WEIGHT, DType, Kind, Node, Op, Place, Scope, StateSpec

FLAG_SUFFIX = "_initialized"
"""Added to a state's key for the flag that says whether the state has started."""


class Contribution(NamedTuple):
    """A model reduction over `w` and `g` that another variant needs these tensors to join."""

    rule: str
    reduction: Reduction


@dataclass(frozen=True, eq=False)
class Dataflow:
    """A step before it is cut into stages."""

    stores: dict[Place, Node]
    contributions: tuple[Node, ...]
    state: tuple[StateSpec, ...]
    names: dict[Node, str]


def lower(trace: Trace, storage: Storage, contributions: Sequence[Contribution] = ()) -> Dataflow:
    """Infer the scope of each state: start from the coarsest and widen until nothing changes."""
    scopes = dict.fromkeys((variable.name for variable in trace.state), Scope.GROUP)
    while True:
        lowering = _Lowering(trace, storage, scopes)
        needed = lowering.scopes_needed()
        if needed == scopes:
            if Scope.GROUP not in scopes.values():
                return lowering.dataflow(contributions)
            # State fed by hyperparameters alone pauses with its tensor, as the step count does.
            needed = {n: Scope.TENSOR if s is Scope.GROUP else s for n, s in scopes.items()}
        scopes = needed


class _Lowering:
    def __init__(self, trace: Trace, storage: Storage, scopes: dict[str, Scope]) -> None:
        self._trace, self._storage, self._scopes = trace, storage, scopes
        self._graph = graph = Graph(storage.compute)
        self._values: dict[Symbol, Node] = {}
        self._state = {symbol: v for v in trace.state for symbol in (v.previous, v.is_first)}
        for symbol in trace.hyperparameters:
            place = Place(Kind.HYPERPARAMETER, symbol.name)
            self._values[symbol] = graph.load(place, DType.F64, Scope.GROUP, symbol.name)
        steps = graph.load(Place(Kind.SCALAR, STEP_KEY), DType.F64, Scope.TENSOR, "t_prev")
        self._values[trace.step] = graph.named("t", graph.apply(Op.ADD, steps, 1.0))
        self._values[trace.weight] = self._decode(WEIGHT, storage.weight, "w")
        self._values[trace.gradient] = self._decode(GRADIENT, storage.gradient, "g")
        symbols = [*self._values, *self._state, *(a.symbol for a in trace.assignments)]
        ranks = {symbol: rank for rank, symbol in enumerate(symbols)}
        self._translator_for = partial(Translator, graph, self._resolve, ranks, storage.sum_dtype)
        self._translator = self._translator_for(trace.name)
        for assignment in trace.assignments:
            graph.owner = assignment.symbol.name
            value = self._translator.value(assignment.value)
            self._values[assignment.symbol] = graph.named(assignment.symbol.name, value)

    def scopes_needed(self) -> dict[str, Scope]:
        return {
            v.name: max(
                self._scopes[v.name],
                self._resolve(v.final).scope,
                self._translator.value(v.initial).scope,
            )
            for v in self._trace.state
        }

    def dataflow(self, contributions: Sequence[Contribution]) -> Dataflow:
        graph, trace = self._graph, self._trace
        specs = [StateSpec(STEP_KEY, Scope.TENSOR, DType.F64)]
        values = [self._values[trace.step]]
        for variable in trace.state:
            scope = self._scopes[variable.name]
            dtype = graph.element_dtype if scope is Scope.ELEMENT else DType.F64
            flag = self._flag_key(variable) if variable.is_first in self._values else None
            specs.append(StateSpec(variable.name, scope, dtype, variable.initial, flag))
            values.append(graph.number(self._resolve(variable.final)))
            if flag:
                specs.append(StateSpec(flag, min(scope, Scope.TENSOR), DType.F64))
                values.append(graph.constant(1.0))
        stores = {WEIGHT: self._encode_weight()} | dict(map(self._store, specs, values))
        changed = {p: x for p, x in stores.items() if (x.op, x.attribute) != (Op.LOAD, p)}
        graph.owner = "shared"
        shared = tuple(self._translator_for(c.rule).value(c.reduction) for c in contributions)
        return Dataflow(changed, shared, tuple(specs), graph.names)

    def _resolve(self, symbol: Symbol) -> Node:
        if symbol not in self._values:
            variable = self._state[symbol]
            load = self._previous if symbol is variable.previous else self._is_first
            self._values[symbol] = self._graph.named(symbol.name, load(variable))
        return self._values[symbol]

    def _previous(self, variable: StateVariable) -> Node:
        scope = self._scopes[variable.name]
        if variable.initial.is_number:  # The runtime fills a constant in when it allocates.
            return self._load_state(variable.name, scope, variable.previous.name)
        stored = self._load_state(variable.name, scope, f"{variable.name}_stored")
        initial = self._translator.number(variable.initial)
        return self._graph.where(self._resolve(variable.is_first), initial, stored)

    def _is_first(self, variable: StateVariable) -> Node:
        key = self._flag_key(variable)
        flag = self._load_state(key, min(self._scopes[variable.name], Scope.TENSOR), key)
        return self._graph.apply(Op.EQ, flag, 0.0)

    def _flag_key(self, variable: StateVariable) -> str:
        key = variable.name + FLAG_SUFFIX
        if key in self._scopes:
            problem = f"`s.{key}` is where `s.{variable.name}` records its start. Rename it."
            raise RuleError(problem, self._trace.assignments[0].location, self._trace.name)
        return key

    def _load_state(self, key: str, scope: Scope, name: str) -> Node:
        if scope is Scope.ELEMENT:
            return self._graph.load(Place(Kind.BUFFER, key), self._graph.element_dtype, scope, name)
        return self._graph.load(Place(Kind.SCALAR, key), DType.F64, scope, name)

    def _store(self, spec: StateSpec, value: Node) -> tuple[Place, Node]:
        graph = self._graph
        graph.owner = spec.key
        if spec.scope is Scope.ELEMENT:
            return Place(Kind.BUFFER, spec.key), graph.spread(value, spec.dtype)
        # Each tensor holds a copy of model-wide state, so that copy moves on even when it pauses.
        if spec.scope is Scope.TENSOR:
            stored = self._load_state(spec.key, spec.scope, f"{spec.key}_stored")
            value = graph.where(graph.is_active(), value, stored)
        return Place(Kind.SCALAR, spec.key), value

    def _decode(self, place: Place, dtype: str, name: str) -> Node:
        graph = self._graph
        is_plain = STORED_AS[dtype] is graph.element_dtype
        stored_name = name if is_plain else f"{name}_stored"
        stored = graph.load(place, STORED_AS[dtype], Scope.ELEMENT, stored_name)
        return graph.named(name, formats.decode(graph, stored))

    def _encode_weight(self) -> Node:
        graph, storage = self._graph, self._storage

        def random_bits() -> Node:
            index = noise.logical_index(graph, storage.permuted_dims)
            return noise.random_bits(graph, self._values[self._trace.step], index, "weight")

        value = graph.number(self._values[self._trace.assignments[-1].symbol])
        source = random_bits if storage.weight_format == "stochastic" else None
        value = graph.spread(value, graph.element_dtype)
        return formats.encode(graph, value, STORED_AS[storage.weight], source)
