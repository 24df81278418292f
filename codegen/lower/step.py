"""From a traced rule to one graph of loads, operations and stores."""

from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial

from sympy import Symbol

from symstep.codegen.formats import floats
from symstep.codegen.formats.encodings import RESIDUAL_KEY, RESIDUALS, Encoding
from symstep.codegen.formats.floats import RANDOMLY_ROUNDED, STORED_AS
from symstep.codegen.ir import (
    ELEMENT,
    GRADIENT,
    GROUP,
    TENSOR,
    WEIGHT,
    Domain,
    DType,
    Graph,
    Node,
    Op,
    Ref,
    Scope,
    Space,
)
from symstep.codegen.passes import noise
from symstep.codegen.passes.branches import find_predicates
from symstep.codegen.program import StateSpec
from symstep.codegen.signature import KernelSignature
from symstep.codegen.tasks import Step, Task, View
from symstep.rules.language import RuleError, Trace
from symstep.rules.language.errors import Location
from symstep.rules.language.trace import (
    MODEL_STEP_KEY,
    STEP_KEY,
    TRAINING_WEIGHT_KEY,
    StateVariable,
)

from . import reductions
from .expressions import Translator
from .inverse import training_weight

FLAG_SUFFIX = "_initialized"
"""Added to a state's key for the flag that says whether the state has started."""


@dataclass(frozen=True, eq=False)
class Dataflow:
    """A task before it is cut into stages."""

    graph: Graph
    stores: dict[Ref, Node]
    contributions: tuple[Node, ...]
    predicates: dict[Node | Ref, Node]
    state: tuple[StateSpec, ...]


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
        if task.skips_nonfinite and trace.uses_matrices:
            lowering = _Lowering(trace, signature, domains, drops_nonfinite=True)
        return lowering.step(specs, task)
    resting = _Lowering(trace, signature, domains, is_resting=True)
    return resting.view(specs, task) if isinstance(task, View) else resting.start(specs)


class _Lowering:
    """If `is_resting`, the equations are read between steps: the new state is the stored one.

    With `drops_nonfinite`, a gradient that will be skipped reads as zero, as `eigh` raises on NaN.
    """

    def __init__(
        self,
        trace: Trace,
        signature: KernelSignature,
        domains: dict[str, Domain],
        is_resting: bool = False,
        drops_nonfinite: bool = False,
    ) -> None:
        self._trace, self._signature, self._domains = trace, signature, domains
        self._graph = graph = Graph(signature.compute, signature.shape, signature.sharded)
        self._values: dict[Symbol, Node] = {}
        self._state = {symbol: v for v in trace.state for symbol in (v.previous, v.is_first)}
        self.misfits: list[RuleError] = []
        """Shapes may not fit until the domains of all state are known."""
        for symbol in trace.hyperparameters:
            ref = Ref(Space.HYPERPARAMETER, symbol.name)
            self._values[symbol] = graph.load(ref, DType.F64, GROUP, symbol.name)
        self._counts = {STEP_KEY: (trace.step, TENSOR)}
        if trace.model_step in trace.symbols:
            self._counts[MODEL_STEP_KEY] = trace.model_step, Domain(Scope.MODEL)
        for key, (symbol, domain) in self._counts.items():
            count = self._load_state(key, domain, f"{symbol}_prev")
            count = count if is_resting else graph.apply(Op.ADD, count, 1.0)
            self._values[symbol] = graph.named(symbol.name, count)
        self._values[trace.weight] = self._decode_weight()
        self._gradient = self._values[trace.gradient] = self._decode(
            GRADIENT, signature.gradient, "g"
        )
        if drops_nonfinite:
            is_finite = reductions.all_finite(graph, self._gradient)
            self._values[trace.gradient] = graph.where(is_finite, self._gradient, 0.0)
        if is_resting:
            self._values[trace.gradient] = graph.spread(
                graph.constant(0), ELEMENT, signature.compute
            )
        symbols = [*self._values, *self._state, *(a.symbol for a in trace.assignments)]
        ranks = {symbol: rank for rank, symbol in enumerate(symbols)}
        self._translator_for = partial(Translator, graph, self._resolve, ranks, signature)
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
        specs += filter(None, [self._residual])
        keys = Counter(part.ref.name for spec in specs for part in spec.parts)
        keys[TRAINING_WEIGHT_KEY] += 1
        for key in (key for key, count in keys.items() if count > 1):
            problem = f"the optimizer needs the key `{key}` for itself. Rename `s.{key}`."
            raise RuleError(problem, self._trace.location, self._trace.name)
        return tuple(specs)

    def step(self, specs: tuple[StateSpec, ...], task: Step) -> Dataflow:
        graph, trace = self._graph, self._trace
        values = {key: self._values[symbol] for key, (symbol, _) in self._counts.items()}
        values |= {v.name: self._resolve(v.final) for v in trace.state}
        values |= {spec.flag: graph.constant(1.0) for spec in specs if spec.flag}
        stores = self._encode_weight(self._values[trace.new_weight])
        for spec in (spec for spec in specs if spec.key in values):
            stores |= self._store(spec, values[spec.key])
        if task.skips_nonfinite:
            stores = self._unless_nonfinite(stores, specs)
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
        stored = floats.encode(graph, value, STORED_AS[self._signature.weight], None)
        return self._dataflow(
            {WEIGHT: graph.where(has_stepped, stored, self._stored_weight)}, specs
        )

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
        predicates = find_predicates(self._graph, changed, shared)
        return Dataflow(self._graph, changed, shared, predicates, specs)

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
        if not domain.is_array:
            return StateSpec(key, domain)
        compact = dict(self._signature.encodings).get(key) if domain == ELEMENT else None
        return StateSpec(key, domain, compact or Encoding(self._graph.element_dtype))

    @property
    def _residual(self) -> StateSpec | None:
        encoding = RESIDUALS.get(self._signature.weight_format)
        is_split = self._signature.weight == "bfloat16"
        return StateSpec(RESIDUAL_KEY, ELEMENT, encoding) if encoding and is_split else None

    def _load_state(self, key: str, domain: Domain, name: str) -> Node:
        return self._load(self._spec(key, domain), name)

    def _load(self, spec: StateSpec, name: str) -> Node:
        graph = self._graph
        if spec.encoding.dtype in (DType.F32, DType.F64):
            return spec.parts[0].load(graph, spec.domain, name)
        parts = [part.load(graph, spec.domain) for part in spec.parts]
        return graph.named(name, spec.encoding.decode(graph, parts))

    def _store(self, spec: StateSpec, value: Node) -> dict[Ref, Node]:
        graph = self._graph
        graph.owner = spec.key
        value, refs = graph.number(value), [part.ref for part in spec.parts]
        if value is (stored := self._load(spec, f"{spec.key}_stored")):
            return {}
        if spec.domain.is_array:
            value = graph.spread(value, spec.domain, graph.element_dtype)
            encoded = spec.encoding.encode(graph, value, partial(self._noise, spec.key))
            return dict(zip(refs, encoded, strict=True))
        # Each tensor holds a copy of model-wide state, so that copy moves on even when it pauses.
        if spec.scope is Scope.TENSOR:
            value = graph.where(graph.is_active(), value, stored)
        return {refs[0]: value}

    def _unless_nonfinite(
        self, stores: dict[Ref, Node], specs: tuple[StateSpec, ...]
    ) -> dict[Ref, Node]:
        graph = self._graph
        graph.owner = "skip"
        is_finite = reductions.all_finite(graph, self._gradient)
        old = {p.ref: p.load(graph, spec.domain) for spec in specs for p in spec.parts}
        old[WEIGHT] = self._stored_weight
        return {ref: graph.where(is_finite, new, old[ref]) for ref, new in stores.items()}

    def _noise(self, buffer: str, bits: int) -> Node:
        graph = self._graph
        index = noise.logical_index(graph, self._signature.permuted_dims)
        return noise.rounding_noise(graph, self._values[self._trace.step], index, buffer, bits)

    @property
    def _stored_weight(self) -> Node:
        return self._graph.load(WEIGHT, STORED_AS[self._signature.weight], ELEMENT, "w")

    def _decode_weight(self) -> Node:
        if not self._residual:
            return self._decode(WEIGHT, self._signature.weight, "w")
        rounded = self._decode(WEIGHT, self._signature.weight, "w_rounded")
        joined = floats.join(self._graph, rounded, self._load(self._residual, "residual"))
        return self._graph.named("w", joined)

    def _decode(self, ref: Ref, dtype: str, name: str) -> Node:
        graph = self._graph
        is_plain = STORED_AS[dtype] is graph.element_dtype
        stored = graph.load(ref, STORED_AS[dtype], ELEMENT, name if is_plain else f"{name}_stored")
        return graph.named(name, floats.decode(graph, stored))

    def _as_weight(self, value: Node) -> Node:
        graph = self._graph
        if graph.join(value.domain, ELEMENT) != ELEMENT:
            raise RuleError(f"the shape {list(value.domain.extent)} is not the weight's.")
        return graph.spread(graph.number(value), ELEMENT, graph.element_dtype)

    def _encode_weight(self, value: Node) -> dict[Ref, Node]:
        graph, signature = self._graph, self._signature
        if value is self._values[self._trace.weight]:
            return {}
        value, is_random = self._as_weight(value), signature.weight_format in RANDOMLY_ROUNDED
        if not (residual := self._residual):
            random = partial(self._noise, "weight") if is_random else None
            return {WEIGHT: floats.encode(graph, value, STORED_AS[signature.weight], random)}
        weight, bits = floats.split(graph, value, self._noise("weight", 8) if is_random else None)
        rest = zip(residual.parts, residual.encoding.encode(graph, bits, None), strict=True)
        return {WEIGHT: weight} | {part.ref: value for part, value in rest}
