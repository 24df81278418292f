"""Exported files step as symstep does, without it."""

import ast
import sys
from functools import partial
from importlib.util import find_spec

import pytest
import sympy
import torch
from programs.run_exported import train
from support import ROOT, assert_close, assert_same, clones, parameters, python, run, snapshot

import symstep
from symstep import Rule, call, mean, nonzero, norm, rules, total, where
from symstep.cli import main
from symstep.workbench.export import verification, writer

SHAPES = [(33, 67), (7,), (), (3, 4, 2, 5)]
MATRICES = [(5, 5), (3, 3), (4, 2, 1, 2)]
SHRINK = 0.5


def halved(x):
    return SHRINK * torch.tanh(x)


@symstep.rule
def awkward(w, g, s, *, state=0.5, torch=(0.1, 0.2), limit=0.0, loss=symstep.step_input()):
    """Names that the file uses itself, a swap, and a model norm in only one branch."""
    s.init(a=w, b=g)
    s.a, s.b = s.b, s.a
    s.scalar = g / norm(g, over="model") if nonzero(limit) else sympy.sign(g)
    s.norm = where(sympy.Mod(s.model_t, 2) > 0, torch[0], torch[1]) * s.scalar
    s.count = s.count + total(where(g > 0, 1, 0)) / symstep.numel(w)
    return w - state * loss * (s.norm + (s.a - mean(s.b)) / (1 + s.count))


@symstep.rule
def calling(w, g, s):
    return w - call(halved, call(torch.sin, g, shape=w.shape), shape=w.shape)


TORCH = {
    "sgd": (
        rules.sgd,
        {"nesterov": True, "momentum": 0.9},
        {"group": {"momentum": 0.0}, "later": {"weight_decay": 0.1, "dampening": 0.5}},
    ),
    "lamb": (
        rules.clipped(rules.lamb),
        {"lr": 0.1},
        {"dtype": "float64", "group": {"max_norm": 9}},
    ),
    "adafactor": (rules.adafactor, {}, {"later": {"weight_decay": 0.1}}),
    "sm3": (rules.centralised(rules.sm3), {}, {"group": {"momentum": 0.9}}),
    "prodigy": (rules.prodigy, {"d0": 1e-2}, {}),
    "sgld": (rules.sgld, {}, {"group": {"seed": 7}}),
    "ftrl": (rules.ftrl_power, {}, {"group": {"lr_power": -0.75}}),
    "free": (rules.schedule_free_adamw, {"lr": 0.1}, {"view": "eval"}),
    "awkward": (awkward, {}, {"group": {"limit": 1.0}, "has_loss": True}),
}
TRITON = TORCH | {"ema": (rules.ema(rules.lion), {"lr": 0.1}, {"view": "ema", "dtype": "bfloat16"})}
TORCH |= {
    "muon": (
        rules.muon,
        {"lr": 0.1, "precision": None},
        {"shapes": [(6, 3), (2, 5), (4, 2, 1, 2)]},
    ),
    "soap": (
        rules.soap,
        {"precondition_frequency": 2},
        {"shapes": [(2, 2), (7,), (1, 1)], "dtype": "float64"},
    ),
    "experts": (
        rules.normuon,
        {"three_axes": "stack", "precision": None},
        {"shapes": [(2, 3, 4), (3, 2)]},
    ),
    "calling": (calling, {}, {"shapes": MATRICES}),
}
CASES = {f"torch_{name}": case for name, case in TORCH.items()}
if find_spec("triton"):
    CASES |= {f"triton_{n}": TRITON[n] for n in TRITON if n not in ("sm3", "ftrl", "free", "sgd")}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder, cases = tmp_path_factory.mktemp("exported"), {}
    for name, (rule, settings, case) in CASES.items():
        choices = {"shapes": case.get("shapes", ())}
        if name.startswith("triton"):
            choices = {"backend": "triton", "dtype": case.get("dtype"), "shapes": SHAPES}
        symstep.export(rule, folder / f"{name}.py", **choices, **settings)
        cases[name] = {"shapes": SHAPES} | case
    torch.save(cases, folder / "cases.pt")
    python(ROOT / "tests/programs/run_exported.py", folder, TRITON_INTERPRET="1")
    return folder


@pytest.mark.parametrize("name", CASES)
def test_a_file_trains_as_symstep_does(name, folder):
    rule, settings, case = CASES[name]
    make = partial(symstep.Optimizer, rule=rule, backend="torch", seed=0, **settings)
    weights, state, viewed = train(make, {"shapes": SHAPES} | case)
    found = torch.load(folder / "results.pt")[name]
    assert_close(found[0] + found[2], weights + viewed)
    for entry, expected in zip(found[1], state, strict=True):
        # Scalar state is float64, but may be fed by float32 elements.
        torch.testing.assert_close(entry, expected, rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize("name", CASES)
def test_a_file_imports_only_what_it_promises(name, folder):
    nodes = list(ast.walk(ast.parse((folder / f"{name}.py").read_text())))
    modules = [n.module for n in nodes if isinstance(n, ast.ImportFrom)]
    modules += [alias.name for n in nodes if isinstance(n, ast.Import) for alias in n.names]
    outside = {module.partition(".")[0] for module in modules} - sys.stdlib_module_names
    assert outside == {"torch", name.partition("_")[0]}


def exported(rule, title, **settings):
    exec(symstep.export(rule, **settings), scope := {"__name__": __name__})
    return scope[title]


def test_adamw_reads_as_its_equations_and_takes_over_from_torchs():
    assert (
        '    exp_avg = beta1 * state["exp_avg"] + (1 - beta1) * g\n'
        '    exp_avg_sq = beta2 * state["exp_avg_sq"] + (1 - beta2) * g * g\n'
        "    correction1 = 1 - beta1**t\n"
    ) in symstep.export(rules.adamw)
    params = parameters(SHAPES)
    run(theirs := torch.optim.AdamW(params, lr=0.1), steps=2)
    ours = exported(rules.adamw, "Adamw")(twins := clones(params))
    ours.load_state_dict(theirs.state_dict())
    run(ours, theirs, steps=3)
    assert_close(twins, params)


@pytest.mark.parametrize(
    ("rule", "settings", "change", "message"),
    [
        (rules.adam, {}, {"amsgrad": True}, "for amsgrad=False"),
        (rules.adafactor, {}, {"eps": (1e-9, 1e-3)}, r"for eps\[0\] = None"),
        (rules.prodigy, {}, {"d_coef": 2.0}, "same in all groups"),
        (rules.muon, {"shapes": [(2, 3)]}, {"params": parameters([(3, 2)])}, "cover this shape"),
    ],
)
def test_what_a_file_does_not_cover_is_refused_before_any_write(rule, settings, change, message):
    groups = [{"params": [param]} for param in parameters([(2, 3), (2, 3)])]
    optimizer = exported(rule, rule.name.title(), **settings)(groups)
    run(optimizer)
    optimizer.param_groups[1].update(change)
    before = snapshot(optimizer)
    with pytest.raises(ValueError, match=message):
        run(optimizer)
    assert_same(snapshot(optimizer), before)


def test_a_checkpoint_of_other_options_and_a_bad_rate_are_refused():
    adam, params = exported(rules.adam, "Adam"), parameters()
    with pytest.raises(ValueError, match="maximize=False"):
        adam(params).load_state_dict(torch.optim.Adam(params, maximize=True).state_dict())
    with pytest.raises(ValueError, match="`lr` must be at least 0"):
        adam(params, lr=-1)


def test_a_users_text_stays_text():
    text = '"""\\\nraise SystemExit  # coding: rot13\r"'
    w, g, odd = sympy.Symbol("w"), sympy.Symbol("g"), sympy.Symbol(text)
    rule = Rule(text, [sympy.Eq(odd, odd + g), sympy.Eq(w, w - odd)])
    rule.__doc__ = text
    exec(symstep.export(rule).encode(), scope := {"__name__": __name__})
    assert text.replace("\r", "\n") in scope["__doc__"]
    optimizer = scope["RaiseSystemExitCodingRot13"]([param := torch.zeros(2)])
    param.grad = torch.ones(2)
    optimizer.step()
    assert_same([optimizer.state[param][text], param], [param.grad, -param.grad])


@pytest.mark.parametrize(
    ("backend_name", "right", "wrong", "message"),
    [
        ("torch", "momentum * state", "state", "step 2.*momentum=0.25.*`momentum_buffer`"),
        ("torch", "lr=0.001", "lr=0.002", "step 1.*weights differ"),
        ("torch", "import torch", "import torch as t", "importing it raises"),
        ("triton", "lr=0.001", "lr=0.002", "step 1.*weights differ"),
    ],
)
def test_a_fault_of_the_generator_is_caught(
    backend_name, right, wrong, message, monkeypatch, tmp_path
):
    pytest.importorskip(backend_name)
    verify = writer.verify
    monkeypatch.setattr(
        writer, "verify", lambda text, *rest: verify(text.replace(right, wrong), *rest)
    )
    with pytest.raises(ValueError, match=message):
        symstep.export(rules.sgd, tmp_path / "sgd.py", backend=backend_name)
    assert not list(tmp_path.iterdir())


def test_kernels_are_checked_in_another_process_where_this_one_cannot_run_them(monkeypatch):
    pytest.importorskip("triton")
    monkeypatch.setattr(verification, "triton_device", lambda: None)
    verify = writer.verify
    monkeypatch.setattr(
        writer, "verify", lambda text, *rest: verify(text.replace("lr=0.0001", "lr=1"), *rest)
    )
    with pytest.raises(ValueError, match="weights differ"):
        symstep.export(rules.lion, backend="triton")


def needs_sympy(x):
    return x * float(sympy.pi)


@pytest.mark.parametrize(
    ("function", "message"), [(lambda x: x, "Write it with `def`"), (needs_sympy, "uses `sympy`")]
)
def test_a_function_that_cannot_be_carried_over_is_refused(function, message):
    rule = symstep.rule(lambda w, g, s: w - call(function, g, shape=w.shape))
    with pytest.raises(ValueError, match=message):
        symstep.export(rule, shapes=[(2,)])


def test_the_command_writes_the_file(tmp_path):
    assert main(["export", "lion", "--set", "lr=0.5", "-o", str(tmp_path / "lion.py")]) == 0
    assert (tmp_path / "lion.py").read_text() == symstep.export(rules.lion, lr=0.5)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["muon"], "--shape"),
        (["muon", "--shape", "3"], "it steps matrices"),
        (["muon", "--backend", "triton"], "for the torch back end"),
        (["adam", "--set", "lr=-1"], "at least 0"),
        (["adam", "-o", "absent/file.py"], "Cannot write"),
        (["mine.py:lion", "-o", "mine.py"], "holds the rule itself"),
    ],
)
def test_a_refusal_is_one_line_and_writes_nothing(
    arguments, message, tmp_path, monkeypatch, capsys
):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "mine.py").write_text(source := "from symstep.rules import lion\n")
    assert main(["export", "-o", "out.py", *arguments]) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line
    assert [file.read_text() for file in tmp_path.iterdir()] == [source]
