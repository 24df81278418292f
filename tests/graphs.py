"""Build small graphs by hand, put one through a pass, and evaluate it in NumPy."""

import operator

import numpy as np

from symstep.codegen.dataflow import Dataflow
from symstep.codegen.formats.floats import Floats
from symstep.codegen.ir import (
    ELEMENT,
    GRADIENT,
    TENSOR,
    WEIGHT,
    DType,
    Fold,
    Graph,
    Op,
    Ref,
    Space,
    reachable,
)
from symstep.codegen.ir.verify import verify
from symstep.codegen.state import StateSpec

M, STEP = Ref(Space.BUFFER, "m"), Ref(Space.SCALAR, "step")
OPERATORS = {
    **{Op.ADD: operator.add, Op.SUB: operator.sub, Op.MUL: operator.mul, Op.DIV: operator.truediv},
    **{Op.LT: operator.lt, Op.LE: operator.le, Op.EQ: operator.eq, Op.NE: operator.ne},
    **{Op.AND: operator.and_, Op.OR: operator.or_, Op.XOR: operator.xor, Op.NOT: operator.invert},
    **{Op.SHL: operator.lshift, Op.SHR: operator.rshift, Op.NEG: operator.neg},
}


class Sketch(Graph):
    """A graph that has a weight, a gradient, one buffer and the step count."""

    def __init__(self, element_dtype=DType.F32, **fields):
        super().__init__(element_dtype, **fields)

    def inputs(self):
        refs = {"w": WEIGHT, "g": GRADIENT, "m": M}
        arrays = [self.load(ref, self.element_dtype, ELEMENT, name) for name, ref in refs.items()]
        return *arrays, self.apply(Op.ADD, self.load(STEP, DType.F64, TENSOR, "t_prev"), 1.0)

    def flow(self, stores, *contributions, key="m"):
        _, g, _, t = self.inputs()
        state = StateSpec("step", TENSOR), StateSpec(key, ELEMENT, Floats(self.element_dtype))
        return Dataflow(self, stores, state, t, g, contributions)


def contents(flow):
    """All that a pass could change. Nodes are frozen."""
    graph = flow.graph
    tables = graph.names, graph.switches, flow.stores, flow.predicates
    return graph.nodes, graph.owner, list(graph.callees), *map(dict, tables)


def applied(apply, flow, *args, **keywords):
    """The result of a pass, which must be sound and leave its input as it was."""
    before = contents(flow)
    new = apply(flow, *args, **keywords)
    assert contents(flow) == before
    verify(new.stores, [*new.contributions, *new.predicates.values()], "the pass")
    return new


def live(flow):
    return reachable([*flow.stores.values(), *flow.contributions])


def memory(step=0, **arrays):
    """What a model of one tensor holds before a step."""
    refs = {"w": WEIGHT, "g": GRADIENT}
    held = {refs.get(k, Ref(Space.BUFFER, k)): np.asarray(x) for k, x in arrays.items()}
    first = next(iter(held.values()), np.zeros(1))
    facts = {("active", 0): 1, ("numel", 0): first.size, ("noise_key", 0): 7, ("index_base", 0): 0}
    facts |= {("size", axis): size for axis, size in enumerate(first.shape)}
    return held | {Ref(Space.FACT, *fact): x for fact, x in facts.items()} | {STEP: step}


def evaluate(root, held, known=()):
    values = dict(known)
    with np.errstate(all="ignore"):
        for node in reachable([root], values.__contains__):
            if node not in values:
                value = _operation(node, [values[arg] for arg in node.args], held)
                values[node] = np.asarray(value).astype(node.dtype.value)
    return values[root]


def stored(flow, held):
    return {ref: evaluate(node, held) for ref, node in flow.stores.items()}


def _operation(node, args, held):
    match node.op:
        case Op.CONSTANT:
            return node.value
        case Op.LOAD:
            return held[node.attribute]
        case Op.INDEX:
            return np.arange(held[WEIGHT].size).reshape(held[WEIGHT].shape)
        case Op.CAST | Op.BROADCAST | Op.HANDOFF | Op.EXCHANGE:
            return args[0]
        case Op.BITCAST:
            return args[0].view(node.dtype.value)
        case Op.WHERE:
            return np.where(*args)
        case Op.CALL | Op.MATRIX:
            return getattr(np, node.name)(*args)
        case Op.QUANT_MAX:  # The tests' tensors are one quantisation block.
            return args[0].max()
        case Op.REDUCE:
            fold = np.sum if node.attribute is Fold.SUM else np.max
            axes = tuple(a for a in range(args[0].ndim) if a not in node.domain.extent)
            return fold(args[0], axes, keepdims=node.domain.is_array)
    return OPERATORS[node.op](*args)
