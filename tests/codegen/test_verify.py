"""The verifier finds each kind of fault, and names the pass that made it."""

import re
from dataclasses import replace

import pytest

from symstep import rules
from symstep.codegen import compiler
from symstep.codegen.ir import (
    ELEMENT,
    GROUP,
    TENSOR,
    WEIGHT,
    CompilerError,
    Domain,
    DType,
    Node,
    Op,
    Ref,
    Scope,
    Space,
)
from symstep.codegen.ir.verify import verify
from symstep.codegen.tasks import Step

F32, F64, BOOL = DType.F32, DType.F64, DType.BOOL
ROW, MATRIX = Domain(Scope.AXIS, (0,)), Domain(Scope.MATRIX, (2, 2))


def node(op, dtype, domain, *args, attribute=None):
    serial = 1 + max((arg.serial for arg in args), default=0)
    return Node(op, dtype, domain, args, attribute, serial, "m")


def load(dtype, domain):
    return node(Op.LOAD, dtype, domain, attribute=WEIGHT)


X, WIDE, MASK, T = load(F32, ELEMENT), load(F64, ELEMENT), load(BOOL, ELEMENT), load(F64, TENSOR)
FAULTS = [
    (node(Op.NEG, F32, ELEMENT, X, attribute="abs"), "has the attribute 'abs'"),
    (node(Op.LOAD, F32, ELEMENT), "has the attribute None"),
    (node(Op.ADD, F32, ELEMENT, X), "has 1 operands"),
    (node(Op.WHERE, F32, ELEMENT, MASK, X), "has 2 operands"),
    (replace(node(Op.NEG, F32, ELEMENT, X), serial=X.serial), "comes before an operand"),
    (node(Op.BROADCAST, F32, ELEMENT, WIDE), "broadcasts something other"),
    (node(Op.BROADCAST, F32, ELEMENT, load(F32, TENSOR)), "broadcasts something other"),
    (node(Op.NEG, F64, ELEMENT, T), "is per element, and has an operand per tensor"),
    (node(Op.NEG, F32, ROW, X), "is per axis[0], and has an operand per element"),
    (node(Op.NEG, F64, GROUP, T), "is per group, and has an operand per tensor"),
    (node(Op.NEG, F32, MATRIX, X), "is per matrix[2, 2], and has an operand per element"),
    (node(Op.WHERE, F32, ELEMENT, X, X, X), "selects by a number"),
    (node(Op.LT, F32, ELEMENT, X, X), "compares into a number"),
    (node(Op.LT, BOOL, ELEMENT, X, WIDE), "mixes float32 and float64"),
    (node(Op.ADD, F64, ELEMENT, X, X), "mixes float32 and float64"),
    (node(Op.WHERE, F32, ELEMENT, MASK, X, WIDE), "mixes float32 and float64"),
]


@pytest.mark.parametrize(("faulty", "fault"), FAULTS, ids=[fault for _, fault in FAULTS])
def test_a_faulty_node_is_found_wherever_it_is_needed(faulty, fault):
    message = re.escape(f"after folding, {faulty.name} in `m` {fault}")
    with pytest.raises(CompilerError, match=message):
        verify({WEIGHT: node(Op.HANDOFF, F32, ELEMENT, faulty)}, after="folding")
    with pytest.raises(CompilerError, match=message):
        verify({WEIGHT: X}, [faulty], "folding")


@pytest.mark.parametrize(
    ("ref", "value", "fault"),
    [
        (WEIGHT, T, "weight is given a float64 per tensor"),
        (WEIGHT, MASK, "weight is given a bool per element"),
        (Ref(Space.SCALAR, "step"), X, "scalar[step] is given a float32 per element"),
    ],
)
def test_a_store_of_the_wrong_type_is_found(ref, value, fault):
    with pytest.raises(CompilerError, match=re.escape(f"after folding, {fault}")):
        verify({ref: value}, after="folding")


def storing_a_scalar(flow):
    return replace(flow, stores={WEIGHT: flow.step})


def with_a_faulty_predicate(flow):
    return replace(flow, predicates={WEIGHT: node(Op.LT, F64, TENSOR, T, T)})


@pytest.mark.parametrize("position", range(5))
@pytest.mark.parametrize("faulty", [storing_a_scalar, with_a_faulty_predicate])
def test_a_faulty_pass_is_blamed_by_name(faulty, position, monkeypatch):
    trace, signature, _ = compiler.variant_of(rules.sgd)
    task = Step(skips_nonfinite=True)
    passes = list(compiler.passes(signature, task).items())
    passes.insert(position, ("the_culprit", faulty))
    monkeypatch.setattr(compiler, "passes", lambda *_: dict(passes))
    with pytest.raises(CompilerError, match=r"^after the_culprit, "):
        compiler.compile_program.__wrapped__(trace, signature, task)


def test_a_rewrite_may_not_change_a_type():
    trace, signature, _ = compiler.variant_of(rules.sgd)
    flow = compiler.lower(trace, signature, Step())
    with pytest.raises(CompilerError, match=r"rewriting load .* changed its type"):
        flow.rewritten(lambda graph, x, _: graph.constant(0) if x.loads(WEIGHT) else None)
