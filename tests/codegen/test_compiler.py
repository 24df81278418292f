import ast

import pytest
import sympy
import torch
from support import ROOT, assert_close, assert_same, clones, parameters, python, run

import symstep
from symstep import norm, rule, rules
from symstep.codegen.compiler import program_of
from symstep.codegen.ir import ARRAYS, Op, Scope


@rule
def clipped_adamw(w, g, s, *, max_norm=1.0):
    return rules.adamw(w, g * sympy.Min(1, max_norm / norm(g, over="model")), s)


@pytest.mark.parametrize(
    ("chosen", "passes", "traffic"),
    [(rules.sgd, 1, 12), (rules.adamw, 1, 28), (rules.lamb, 2, 40), (clipped_adamw, 2, 32)],
)
def test_passes_and_traffic_are_the_least_possible(chosen, passes, traffic):
    program = program_of(chosen)
    assert sum(stage.scope is Scope.ELEMENT for stage in program.kernels) == passes
    assert program.bytes_per_element == traffic


@pytest.mark.parametrize("name", rules.CATALOGUE)
def test_stages_load_once_store_once_and_hold_no_scalar_work(name):
    stages = program_of(rules.CATALOGUE[name], dtype="bfloat16").kernels
    stored = [place for stage in stages for place in stage.writes]
    assert len(stored) == len(set(stored))
    for stage in stages:
        loaded = [place for place in stage.reads.values() if place.space in ARRAYS]
        assert len(loaded) == len(set(loaded))
        for node in stage.body:
            if node.op is not Op.CONSTANT:
                assert (node.scope is Scope.ELEMENT) == (stage.scope is Scope.ELEMENT)


def test_shared_work_is_done_once_and_dead_work_not_at_all():
    @rule
    def wasteful(w, g, s):
        s.unused = sympy.exp(norm(g))
        s.a = sympy.tanh(g * w) + 1
        return s.a * sympy.tanh(w * g)

    (_, elements) = program_of(wasteful).kernels
    assert [node.attribute for node in elements.body if node.op is Op.CALL] == ["tanh"]


def test_state_takes_the_scope_that_it_needs():
    @rule
    def scoped(w, g, s, *, beta=0.9):
        s.power = s.power * beta + 1
        s.overall = s.overall + norm(g, over="model")
        s.own = s.own + norm(g) + s.overall
        s.lagging = s.lagging + s.each
        s.each = s.own * g
        return w - s.power * s.lagging

    scopes = {spec.key: spec.scope.name for spec in program_of(scoped).state}
    assert scopes == {
        **dict.fromkeys(("step", "power", "own"), "TENSOR"),
        **{"overall": "MODEL", "lagging": "ELEMENT", "each": "ELEMENT"},
    }


def test_old_state_survives_until_its_last_use(backend):
    @rule
    def late(w, g, s):
        old, older = s.m, s.before
        s.before = old
        s.m = old + g
        s.scale = s.scale + norm(s.m + s.before)
        return w - (old + 2 * older) / s.scale

    (p,) = parameters([(9,)])
    w, m, before, scale = p.detach().clone(), 0, 0, 0
    optimizer = symstep.Optimizer([p], late, backend=backend)
    for _ in range(4):
        run(optimizer)
        scale = scale + (2 * m + p.grad).norm()
        w, m, before = w - (m + 2 * before) / scale, m + p.grad, m
    assert_close([p], [w])


def named(a, b, c):
    def same(w, g, s):
        for name, factor in ((a, 0.3), (b, 0.7), (c, 1.9)):
            setattr(s, name, factor * getattr(s, name) + g)
        x, y, z = (getattr(s, name) for name in (a, b, c))
        return w + x * y * z + x + y + z

    same.__name__ = f"{a} {c}"
    return rule(same)


@pytest.mark.parametrize(
    "names",
    [
        ("z", "y", "x"),
        ("w", "g", "w_at"),
        ("tl", "mask", "offsets"),
        ("simd", "remaining", "range"),
        ("torch", "device", "lambda"),
        ("β", "动量", "_partial_0"),
        ("coding: utf-7", '"""\nimport os', "a\\\r1/0"),
    ],
)
def test_names_change_no_bit_and_stay_text(names, backend):
    params = parameters([(40,)])
    twins = clones(params)
    chosen = named(*names)
    optimizer = symstep.Optimizer(params, chosen, backend=backend)
    run(optimizer, symstep.Optimizer(twins, named("a", "b", "c"), backend=backend), steps=2)
    assert_same(params, twins)
    assert optimizer.state[params[0]].keys() == {"step", *names}
    tree = ast.parse(symstep.generate(chosen, backend).encode())
    assert not any(isinstance(node, ast.alias) and node.name == "os" for node in ast.walk(tree))


def test_back_ends_agree_to_the_bit_on_plain_arithmetic():
    pytest.importorskip("triton")
    models = [parameters()]
    models += [clones(models[0])]
    backends = ("numba", "triton")
    run(
        *(symstep.optim.Adadelta(m, backend=b) for m, b in zip(models, backends, strict=True)),
        steps=3,
    )
    assert_same(*models)


def test_a_long_rule_compiles():
    @rule
    def long(w, g, s):
        for _ in range(1000):
            s.x = s.x / 2 + g
        return w - s.x

    p = torch.zeros(1)
    p.grad = torch.ones(1)
    symstep.Optimizer([p], long, backend="torch").step()
    assert p.item() == -2


@pytest.mark.parametrize(
    ("name", "form"), [("adamw", "triton"), ("lamb", "numba"), ("lion", "torch"), ("lars", "ir")]
)
def test_golden_kernels(name, form, request):
    file = ROOT / "tests" / "golden" / f"{name}.{form}.txt"
    source = symstep.generate(rules.CATALOGUE[name], form)
    if request.config.getoption("--accept"):
        file.write_text(source)
    assert source == file.read_text(), "If the change is intended, run pytest --accept."


def test_source_is_the_same_in_every_process_and_needs_no_torch():
    script = (
        "import sys, symstep;"
        "[print(symstep.generate(r, dtype='float16')) for r in symstep.rules.CATALOGUE.values()];"
        "assert not {'torch', 'triton', 'numba'} & set(sys.modules)"
    )
    first, second = (python("-c", script, PYTHONHASHSEED=seed).stdout for seed in "12")
    assert first == second


@pytest.mark.parametrize(
    ("grow", "message"),
    [
        (lambda x: x / symstep.norm(x), "16 passes"),
        (lambda x: sum(x**n for n in range(99)), "10,000"),
    ],
)
def test_a_rule_beyond_the_limits_is_refused(grow, message):
    def huge(w, g, s):
        s.x = g
        for _ in range(40):
            s.x = grow(s.x)
        return s.x

    with pytest.raises(symstep.RuleError, match=rf"test_compiler.py.*{message}"):
        symstep.generate(symstep.rule(huge))
