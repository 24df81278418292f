"""From a traced rule to one graph of loads, operations and stores."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

from sympy import Symbol

from symstep.rules.language import RuleError, Trace
from symstep.rules.language.errors import Location
from symstep.rules.language.nodes import Reduction
from symstep.rules.language.trace import MODEL_STEP_KEY, STEP_KEY, StateVariable

from . import formats, noise
from .branches import find_guards
from .expressions import Translator
from .formats import STORED_AS
from .graph import GROUP, Graph
from .ir import ELEMENT, GRADIENT, TENSOR, WEIGHT, Domain, DType, Kind, Node, Op, Place, Scope
from .program import StateSpec
from .storage import Storage

FLAG_SUFFIX = "_initialized"
"""Added to a state's key for the flag that says whether the state has started."""


class Contribution(NamedTuple):
    """A model reduction over `w` and `g` that another variant needs these tensors to join."""

    rule: str
    reduction: Reduction


@dataclass(frozen=True)
class Step:
    contributions: tuple[Contribution, ...] = ()


@dataclass(frozen=True)
class View:
    """Write a view over the weights, and change nothing else."""

    name: str


@dataclass(frozen=True)
class Start:
    """Give state its computed start in every row, before steps that visit only some."""


Task = Step | View | Start


@dataclass(frozen=True, eq=False)
class Dataflow:
    """A task before it is cut into stages."""

    graph: Graph
    stores: dict[Place, Node]
    contributions: tuple[Node, ...]
    guards: dict[Node | Place, Node]
    state: tuple[StateSpec, ...]


def lower(trace: Trace, storage: Storage, task: Task) -> Dataflow:
    """Infer the domain of each state: start from the coarsest and widen until nothing changes."""
    domains = {v.name: ELEMENT if v.name in storage.wide_state else GROUP for v in trace.state}
    while True:
        lowering = _Lowering(trace, storage, domains)
        needed = lowering.domains_needed()
        if needed == domains:
            if GROUP not in domains.values():
                break
            # State fed by hyperparameters alone pauses with its tensor, as the step count does.
            needed = {name: TENSOR if d == GROUP else d for name, d in domains.items()}
        domains = needed
    if lowering.misfits:
        raise lowering.misfits[0]
    specs = lowering.specs()
    if isinstance(task, Step):
        return lowering.step(specs, task.contributions)
    resting = _Lowering(trace, storage, domains, is_resting=True)
    return resting.view(specs, task.name) if isinstance(task, View) else resting.start(specs)


class _Lowering:
    """If `is_resting`, the equations are read between steps: the new state is the stored one."""

    def __init__(
        self, trace: Trace, storage: Storage, domains: dict[str, Domain], is_resting: bool = False
    ) -> None:
        self._trace, self._storage, self._domains = trace, storage, domains
        self._graph = graph = Graph(storage.compute, storage.shape)
        self._values: dict[Symbol, Node] = {}
        self._state = {symbol: v for v in trace.state for symbol in (v.previous, v.is_first)}
        self.misfits: list[RuleError] = []
        """Shapes may not fit until the domains of all state are known."""
        for symbol in trace.hyperparameters:
            place = Place(Kind.HYPERPARAMETER, symbol.name)
            self._values[symbol] = graph.load(place, DType.F64, GROUP, symbol.name)
        self._counts = {STEP_KEY: (trace.step, TENSOR)}
        if trace.model_step in trace.symbols:
            self._counts[MODEL_STEP_KEY] = trace.model_step, Domain(Scope.MODEL)
        for key, (symbol, domain) in self._counts.items():
            count = self._load_state(key, domain, f"{symbol}_prev")
            count = count if is_resting else graph.apply(Op.ADD, count, 1.0)
            self._values[symbol] = graph.named(symbol.name, count)
        self._values[trace.weight] = self._decode(WEIGHT, storage.weight, "w")
        self._values[trace.gradient] = self._decode(GRADIENT, storage.gradient, "g")
        if is_resting:
            self._values[trace.gradient] = graph.spread(graph.constant(0), ELEMENT, storage.compute)
        symbols = [*self._values, *self._state, *(a.symbol for a in trace.assignments)]
        ranks = {symbol: rank for rank, symbol in enumerate(symbols)}
        self._translator_for = partial(Translator, graph, self._resolve, ranks, storage)
        self._translator = self._translator_for(trace.name)
        resting = {v.final: v.previous for v in trace.state if is_resting}
        for assignment in trace.assignments:
            symbol = assignment.symbol
            self._values[symbol] = graph.constant(0)
            with self._equation(symbol.name, assignment.location):
                value = self._translator.value(resting.get(symbol, assignment.value))
                self._values[symbol] = graph.named(symbol.name, value)
        with self._equation(trace.new_weight.name, trace.assignments[-1].location):
            self._as_weight(self._values[trace.new_weight])

    def domains_needed(self) -> dict[str, Domain]:
        needed = dict(self._domains)
        locations = {a.symbol: a.location for a in self._trace.assignments}
        for v in self._trace.state:
            with self._equation(v.name, locations.get(v.final, self._trace.location)):
                values = self._resolve(v.final), self._translator.value(v.initial)
                needed[v.name] = self._graph.join(needed[v.name], *(x.domain for x in values))
        return needed

    def specs(self) -> tuple[StateSpec, ...]:
        specs = [StateSpec(key, domain, DType.F64) for key, (_, domain) in self._counts.items()]
        for variable in self._trace.state:
            domain = self._domains[variable.name]
            dtype = self._graph.element_dtype if domain.is_array else DType.F64
            flag = self._flag_key(variable) if variable.is_first in self._values else None
            specs.append(StateSpec(variable.name, domain, dtype, variable.initial, flag))
            if flag:
                specs.append(StateSpec(flag, min(domain, TENSOR), DType.F64))
        return tuple(specs)

    def step(self, specs: tuple[StateSpec, ...], contributions: Iterable[Contribution]) -> Dataflow:
        graph, trace = self._graph, self._trace
        values = {key: self._values[symbol] for key, (symbol, _) in self._counts.items()}
        values |= {v.name: self._resolve(v.final) for v in trace.state}
        values |= {spec.flag: graph.constant(1.0) for spec in specs if spec.flag}
        is_random = self._storage.weight_format == "stochastic"
        stores = {WEIGHT: self._encode_weight(self._values[trace.new_weight], is_random)}
        stores |= dict(self._store(spec, values[spec.key]) for spec in specs)
        graph.owner = "shared"
        shared = tuple(self._translator_for(c.rule).value(c.reduction) for c in contributions)
        return self._dataflow(stores, specs, shared)

    def view(self, specs: tuple[StateSpec, ...], name: str) -> Dataflow:
        graph, view = self._graph, self._trace.views[name]
        with self._equation(view.symbol.name, view.location):
            value = self._as_weight(self._translator.value(view.value))
        if self.misfits:
            raise self.misfits[0]
        has_stepped = graph.apply(Op.LT, 0.0, self._values[self._trace.step])
        value = graph.where(has_stepped, value, self._values[self._trace.weight])
        return self._dataflow({WEIGHT: self._encode_weight(value, is_random=False)}, specs)

    def start(self, specs: tuple[StateSpec, ...]) -> Dataflow:
        by_key, stores = {spec.key: spec for spec in specs}, []
        for variable in self._trace.state:
            spec = by_key[variable.name]
            if spec.flag and spec.domain.is_array and not variable.initial.is_number:
                stores.append(self._store(spec, self._resolve(variable.previous)))
                stores.append(self._store(by_key[spec.flag], self._graph.constant(1.0)))
        return self._dataflow(dict(stores), specs)

    def _dataflow(
        self, stores: dict[Place, Node], specs: tuple[StateSpec, ...], shared: tuple[Node, ...] = ()
    ) -> Dataflow:
        changed = {p: x for p, x in stores.items() if (x.op, x.attribute) != (Op.LOAD, p)}
        guards = find_guards(self._graph, changed, shared)
        return Dataflow(self._graph, changed, shared, guards, specs)

    @contextmanager
    def _equation(self, name: str, location: Location) -> Iterator[None]:
        self._graph.owner = name
        try:
            yield
        except RuleError as error:
            problem = f"in the equation for `{name}`, {error.problem}"
            self.misfits.append(RuleError(problem, location, self._trace.name))

    def _resolve(self, symbol: Symbol) -> Node:
        if symbol not in self._values:
            variable = self._state[symbol]
            load = self._previous if symbol is variable.previous else self._is_first
            self._values[symbol] = self._graph.named(symbol.name, load(variable))
        return self._values[symbol]

    def _previous(self, variable: StateVariable) -> Node:
        domain = self._domains[variable.name]
        if variable.initial.is_number:  # The runtime fills a constant in when it allocates.
            return self._load_state(variable.name, domain, variable.previous.name)
        stored = self._load_state(variable.name, domain, f"{variable.name}_stored")
        initial = self._translator.number(variable.initial)
        return self._graph.where(self._resolve(variable.is_first), initial, stored)

    def _is_first(self, variable: StateVariable) -> Node:
        key = variable.name + FLAG_SUFFIX
        flag = self._load_state(key, min(self._domains[variable.name], TENSOR), key)
        return self._graph.apply(Op.EQ, flag, 0.0)

    def _flag_key(self, variable: StateVariable) -> str:
        key = variable.name + FLAG_SUFFIX
        if key in self._domains:
            problem = f"`s.{key}` is where `s.{variable.name}` records its start. Rename it."
            raise RuleError(problem, self._trace.location, self._trace.name)
        return key

    def _load_state(self, key: str, domain: Domain, name: str) -> Node:
        if domain.is_array:
            return self._graph.load(
                Place(Kind.BUFFER, key), self._graph.element_dtype, domain, name
            )
        return self._graph.load(Place(Kind.SCALAR, key), DType.F64, domain, name)

    def _store(self, spec: StateSpec, value: Node) -> tuple[Place, Node]:
        graph = self._graph
        graph.owner = spec.key
        value = graph.number(value)
        if spec.domain.is_array:
            return Place(Kind.BUFFER, spec.key), graph.spread(value, spec.domain, spec.dtype)
        # Each tensor holds a copy of model-wide state, so that copy moves on even when it pauses.
        if spec.scope is Scope.TENSOR:
            stored = self._load_state(spec.key, spec.domain, f"{spec.key}_stored")
            value = graph.where(graph.is_active(), value, stored)
        return Place(Kind.SCALAR, spec.key), value

    def _decode(self, place: Place, dtype: str, name: str) -> Node:
        graph = self._graph
        is_plain = STORED_AS[dtype] is graph.element_dtype
        stored = graph.load(
            place, STORED_AS[dtype], ELEMENT, name if is_plain else f"{name}_stored"
        )
        return graph.named(name, formats.decode(graph, stored))

    def _as_weight(self, value: Node) -> Node:
        graph = self._graph
        if graph.join(value.domain, ELEMENT) != ELEMENT:
            raise RuleError(f"the shape {list(value.domain.extent)} is not the weight's.")
        return graph.spread(graph.number(value), ELEMENT, graph.element_dtype)

    def _encode_weight(self, value: Node, is_random: bool) -> Node:
        graph, storage = self._graph, self._storage

        def random_bits() -> Node:
            index = noise.logical_index(graph, storage.permuted_dims)
            return noise.random_bits(graph, self._values[self._trace.step], index, "weight")

        dtype = STORED_AS[storage.weight]
        if value is self._values[self._trace.weight]:
            return graph.load(WEIGHT, dtype, ELEMENT, "w")
        return formats.encode(
            graph, self._as_weight(value), dtype, random_bits if is_random else None
        )
