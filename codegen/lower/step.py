"""From a traced rule to one graph of loads, operations and stores, all in plain floats."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial

from sympy import Symbol

from symstep.codegen.dataflow import Dataflow
from symstep.codegen.formats.floats import Floats
from symstep.codegen.ir import (
    ELEMENT,
    GRADIENT,
    GROUP,
    MODEL,
    TENSOR,
    WEIGHT,
    Domain,
    DType,
    Node,
    Op,
    Ref,
    Scope,
    Space,
)
from symstep.codegen.signature import KernelSignature
from symstep.codegen.state import FLAG_SUFFIX, StateSpec
from symstep.codegen.tasks import Step, Task, View
from symstep.rules.language import RuleError, Trace
from symstep.rules.language.errors import Location
from symstep.rules.language.trace import MODEL_STEP_KEY, STEP_KEY, StateVariable

from .expressions import Translator
from .inverse import training_weight


def lower(trace: Trace, signature: KernelSignature, task: Task) -> Dataflow:
    """Infer the domain of each state: start from the coarsest and widen until nothing changes."""
    domains = {v.name: ELEMENT if v.name in signature.wide_state else GROUP for v in trace.state}
    while True:
        lowering = _Lowering(trace, signature, domains)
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
        return lowering.step(specs, task)
    resting = _Lowering(trace, signature, domains, is_resting=True)
    return resting.view(specs, task) if isinstance(task, View) else resting.start(specs)


class _Lowering:
    """If `is_resting`, the equations are read between steps: the new state is the stored one."""

    def __init__(
        self,
        trace: Trace,
        signature: KernelSignature,
        domains: dict[str, Domain],
        is_resting: bool = False,
    ) -> None:
        self._trace, self._domains = trace, domains
        self._graph = graph = signature.graph()
        self._values: dict[Symbol, Node] = {}
        self._state = {symbol: v for v in trace.state for symbol in (v.previous, v.is_first)}
        self.misfits: list[RuleError] = []
        """Shapes may not fit until the domains of all state are known."""
        for symbol in trace.hyperparameters:
            ref = Ref(Space.HYPERPARAMETER, symbol.name)
            self._values[symbol] = graph.load(ref, DType.F64, GROUP, symbol.name)
        self._counts = {STEP_KEY: (trace.step, TENSOR)}
        if trace.model_step in trace.symbols:
            self._counts[MODEL_STEP_KEY] = trace.model_step, MODEL
        for key, (symbol, domain) in self._counts.items():
            count = self._load_state(key, domain, f"{symbol}_prev")
            count = count if is_resting else graph.apply(Op.ADD, count, 1.0)
            self._values[symbol] = graph.named(symbol.name, count)
        for symbol, ref in ((trace.weight, WEIGHT), (trace.gradient, GRADIENT)):
            self._values[symbol] = graph.load(ref, signature.compute, ELEMENT, ref.space[0])
        if is_resting:
            self._values[trace.gradient] = graph.broadcast_to(
                graph.constant(0), ELEMENT, signature.compute
            )
        symbols = [*self._values, *self._state, *(a.symbol for a in trace.assignments)]
        ranks = {symbol: rank for rank, symbol in enumerate(symbols)}
        self._translator_for = partial(Translator, graph, self._resolve, ranks)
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
        specs = [StateSpec(key, domain) for key, (_, domain) in self._counts.items()]
        for variable in self._trace.state:
            spec = self._spec(variable.name, self._domains[variable.name])
            flag = variable.name + FLAG_SUFFIX if variable.is_first in self._values else None
            specs.append(spec._replace(initial=variable.initial, flag=flag))
            if flag:
                specs.append(StateSpec(flag, min(spec.domain, TENSOR)))
        return tuple(specs)

    def step(self, specs: tuple[StateSpec, ...], task: Step) -> Dataflow:
        graph, trace = self._graph, self._trace
        values = {key: self._values[symbol] for key, (symbol, _) in self._counts.items()}
        values |= {v.name: self._resolve(v.final) for v in trace.state}
        values |= {spec.flag: graph.constant(1.0) for spec in specs if spec.flag}
        stores = {WEIGHT: self._as_weight(self._values[trace.new_weight])}
        for spec in (spec for spec in specs if spec.key in values):
            stores |= self._store(spec, values[spec.key])
        graph.owner = "probe"
        for probe in task.probes:  # A step taken in parts must keep what earlier parts found.
            earlier = graph.load(probe.ref, DType.F64, TENSOR, "probed")
            value = self._translator.number(probe.value)
            stores[probe.ref] = graph.where(graph.is_active(), value, earlier)
        graph.owner = "shared"
        shared = (self._translator_for(c.rule).value(c.reduction) for c in task.contributions)
        return self._dataflow(stores, specs, tuple(shared))

    def view(self, specs: tuple[StateSpec, ...], task: View) -> Dataflow:
        graph, view = self._graph, self._trace.views[task.name]
        expression = training_weight(self._trace, task.name) if task.is_inverse else view.value
        with self._equation(view.symbol.name, view.location):
            value = self._as_weight(self._translator.value(expression))
        if self.misfits:
            raise self.misfits[0]
        has_stepped = graph.apply(Op.LT, 0.0, self._values[self._trace.step])
        weight = graph.where(has_stepped, value, self._values[self._trace.weight])
        return self._dataflow({WEIGHT: weight}, specs)

    def start(self, specs: tuple[StateSpec, ...]) -> Dataflow:
        by_key = {spec.key: spec for spec in specs}
        stores: dict[Ref, Node] = {}
        for variable in self._trace.state:
            spec = by_key[variable.name]
            if spec.flag and spec.domain.is_array and not variable.initial.is_number:
                stores |= self._store(spec, self._resolve(variable.previous))
                stores |= self._store(by_key[spec.flag], self._graph.constant(1.0))
        return self._dataflow(stores, specs)

    def _dataflow(
        self, stores: dict[Ref, Node], specs: tuple[StateSpec, ...], shared: tuple[Node, ...] = ()
    ) -> Dataflow:
        changed = {p: x for p, x in stores.items() if not x.loads(p)}
        step, gradient = self._values[self._trace.step], self._values[self._trace.gradient]
        return Dataflow(self._graph, changed, specs, step, gradient, shared)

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

    def _spec(self, key: str, domain: Domain) -> StateSpec:
        return StateSpec(
            key, domain, Floats(self._graph.element_dtype if domain.is_array else DType.F64)
        )

    def _load_state(self, key: str, domain: Domain, name: str) -> Node:
        return self._spec(key, domain).parts[0].load(self._graph, domain, name)

    def _store(self, spec: StateSpec, value: Node) -> dict[Ref, Node]:
        graph, (part,) = self._graph, spec.parts
        graph.owner = spec.key
        value, stored = graph.number(value), part.load(graph, spec.domain, f"{spec.key}_stored")
        if spec.domain.is_array:
            value = graph.broadcast_to(value, spec.domain, graph.element_dtype)
        # Each tensor holds a copy of model-wide state, so that copy moves on even when it pauses.
        elif spec.scope is Scope.TENSOR and value is not stored:
            value = graph.where(graph.is_active(), value, stored)
        return {part.ref: value}

    def _as_weight(self, value: Node) -> Node:
        graph = self._graph
        if graph.join(value.domain, ELEMENT) != ELEMENT:
            raise RuleError(f"the shape {list(value.domain.extent)} is not the weight's.")
        return graph.broadcast_to(graph.number(value), ELEMENT, graph.element_dtype)
