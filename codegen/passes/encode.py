"""Put the storage formats around a graph that loads and stores plain floats. This rounds."""

from collections import Counter
from dataclasses import replace
from functools import partial

from symstep.codegen.composites.noise import rounding_noise
from symstep.codegen.dataflow import Dataflow
from symstep.codegen.formats import WEIGHT_FORMATS, WeightFormat, floats, split
from symstep.codegen.ir import ELEMENT, GRADIENT, WEIGHT, Graph, Node, Op, Ref, Space
from symstep.codegen.signature import KernelSignature
from symstep.codegen.state import StateSpec
from symstep.rules.language import RuleError
from symstep.rules.language.trace import TRAINING_WEIGHT_KEY


def encode(flow: Dataflow, signature: KernelSignature, is_view: bool = False) -> Dataflow:
    """Decode each load and encode each store. A view is rounded to the nearest, and not split."""
    rounding, encodings = WEIGHT_FORMATS[signature.weight_format], dict(signature.encodings)
    compact = {
        Ref(Space.BUFFER, spec.key): spec._replace(encoding=encodings[spec.key])
        for spec in flow.state
        if spec.key in encodings and spec.domain == ELEMENT
    }
    specs = [compact.get(spec.parts[0].ref, spec) for spec in flow.state]
    residual = None
    if rounding.residual and signature.weight == "bfloat16":
        specs.append(residual := StateSpec(split.RESIDUAL_KEY, ELEMENT, rounding.residual))
    _check_keys(specs)

    def decode(graph: Graph, node: Node, _: list[Node]) -> Node | None:
        if node.loads(GRADIENT):
            return _load_floats(graph, GRADIENT, signature.gradient, "g")
        if node.loads(WEIGHT):
            weight = _load_floats(graph, WEIGHT, signature.weight, "w")
            rest = residual.encoding.load(graph, residual.key) if residual else None
            return split.join(graph, weight, rest) if rest else weight
        spec = compact.get(node.get(Ref)) if node.op is Op.LOAD else None
        return spec.encoding.load(graph, spec.key) if spec else None

    flow = flow.rewritten(decode)
    graph = flow.graph
    stores: dict[Ref, Node] = {}
    for ref, value in flow.stores.items():
        if ref == WEIGHT and is_view:
            stores |= _weight(flow, value, signature, WeightFormat(False), None)
        elif ref == WEIGHT:
            stores |= _weight(flow, value, signature, rounding, residual)
        elif ref in compact:
            graph.owner = ref.name
            stores |= _store(graph, compact[ref], value, flow.step)
        else:
            stores[ref] = value
    return replace(flow, stores=stores, state=tuple(specs))


def _load_floats(graph: Graph, ref: Ref, dtype: str, name: str) -> Node:
    stored = floats.STORED_AS[dtype]
    name = name if stored is graph.element_dtype else f"{name}_stored"
    return floats.decode(graph, graph.load(ref, stored, ELEMENT, name))


def _store(graph: Graph, spec: StateSpec, value: Node, step: Node) -> dict[Ref, Node]:
    noise = partial(rounding_noise, graph, step, spec.key)
    return spec.encoding.stores(graph, spec.key, value, noise)


def _weight(
    flow: Dataflow,
    value: Node,
    signature: KernelSignature,
    rounding: WeightFormat,
    residual: StateSpec | None,
) -> dict[Ref, Node]:
    graph = flow.graph
    noise = partial(rounding_noise, graph, flow.step, "weight") if rounding.is_random else None
    if not residual:
        return {WEIGHT: floats.encode(graph, value, floats.STORED_AS[signature.weight], noise)}
    weight, bits = split.split(graph, value, noise(8) if noise else None)
    return {WEIGHT: weight} | _store(graph, residual, bits, flow.step)


def _check_keys(specs: list[StateSpec]) -> None:
    keys = Counter([TRAINING_WEIGHT_KEY, *(part.ref.name for spec in specs for part in spec.parts)])
    for key in (key for key, count in keys.items() if count > 1):
        raise RuleError(f"the optimizer needs the key `{key}` for itself. Rename `s.{key}`.")
