"""What every format of state must do. A new one is tried here once it is registered."""

import pytest
import torch
from support import assert_same, clones, give_gradients, parameters, run, through_file

import symstep
from symstep import rules
from symstep.codegen.compiler import conversion
from symstep.codegen.formats import STATE_FORMATS, recognise
from symstep.codegen.formats.base import StateTraits
from symstep.codegen.formats.floats import Floats
from symstep.codegen.formats.int8 import Codes
from symstep.codegen.ir import CompilerError, DType, Op

SHAPES = [(5, 70), (3,)]
each_format = pytest.mark.parametrize("name", STATE_FORMATS)


@each_format
@pytest.mark.parametrize("order", [None, (), (0, 2, 1)])
@pytest.mark.parametrize("must_stay_positive", [False, True])
def test_a_format_recognises_what_it_wrote(name, order, must_stay_positive):
    plain = Floats(DType.F32)
    encoding = STATE_FORMATS[name].choose(StateTraits(must_stay_positive, False, order)) or plain
    dtypes = {part.ref.name: part.dtype.value for part in encoding.parts("x")}
    assert recognise("x", dtypes, plain) == encoding
    assert recognise("y", dtypes, plain) is None


@each_format
def test_small_gradients_move_the_weights_as_with_torchs_adamw(name, backend):
    ours = parameters(SHAPES)
    theirs, start = clones(ours), clones(ours)
    optimizer = symstep.Optimizer(ours, rules.adamw, state_format=name, backend=backend)
    reference = torch.optim.AdamW(theirs)
    for _ in range(5):
        give_gradients(ours, theirs, scale=1e-4)
        optimizer.step()
        reference.step()
    for found, expected, first in zip(ours, theirs, start, strict=True):
        assert (found - expected).norm() < 0.05 * (expected - first).norm()


@each_format
def test_a_run_resumes_to_the_bit_and_decodes_to_float32(name):
    first = symstep.Optimizer(ours := parameters(SHAPES), rules.adamw, state_format=name)
    exact = torch.optim.AdamW(clones(ours))
    run(first, exact, steps=2)
    for key, value in first.float32_state_dict()["state"][0].items():
        expected = exact.state_dict()["state"][0][key]
        assert (value - expected).norm() <= 0.05 * expected.norm(), key
    second = symstep.Optimizer(theirs := clones(ours), rules.adamw, state_format=name)
    second.load_state_dict(through_file(first.state_dict()))
    run(first, second, steps=2)
    assert_same(theirs, ours)


@pytest.mark.parametrize(
    ("codes", "problem"),
    [
        (lambda graph, x: x, "encodes `new_codes` as float32, not int8"),
        (lambda graph, x: graph.cast(graph.call("round", x), DType.I8), "round .* no primitive"),
        (lambda graph, x: graph.cast(graph.apply(Op.QUANT_MAX, x), DType.I8), "only int32"),
    ],
)
def test_a_faulty_encoding_is_refused_before_any_kernel_is_made(codes, problem):
    class Faulty(Codes):
        def encode(self, graph, value, noise):
            return codes(graph, value), value

    with pytest.raises(CompilerError, match=problem):
        conversion(Floats(DType.F32), Faulty(DType.I8))


def test_a_format_cannot_take_over_the_state_of_another(monkeypatch):
    monkeypatch.setitem(STATE_FORMATS, "twin", type("Twin", (Codes,), {}))
    with pytest.raises(CompilerError, match="cannot be told apart"):
        recognise("x", {"x_codes": "int8", "x_scales": "float32"}, Floats(DType.F32))
