"""`symstep.compare`, checked against loops written with other libraries' optimizers."""

import math
import sys

import pytest
import torch
from sympy import Eq, symbols

import symstep
from symstep import Rule, norm, rule, step_input
from symstep.cli import main
from symstep.rules import adam, muon, schedule_free_adamw, sgd
from symstep.workbench.compare.problems import PROBLEMS

SHARED = torch.ones(2, requires_grad=True)
FILE = """\
import torch
def bowl(x, y):
    return x**2 + y**2 if x > -9 else x
def fit():
    model, x = torch.nn.Linear(3, 1), torch.randn(8, 3)
    return model, lambda: model(x).square().mean()
def broken():
    return [torch.ones(1, requires_grad=True)], lambda: {}["absent"]
"""


def compare(rules, problem="rosenbrock", **settings):
    return symstep.compare(rules, problem, **{"steps": 12, "backend": "torch"} | settings)


def descend_rosenbrock(optimizer_class, **settings):
    point = torch.tensor([-1.5, 2.0], dtype=torch.float64, requires_grad=True)
    optimizer = optimizer_class([point], **settings)
    getattr(optimizer, "train", lambda: None)()
    for _ in range(12):
        optimizer.zero_grad()
        ((1 - point[0]) ** 2 + 100 * (point[1] - point[0] ** 2) ** 2).backward()
        optimizer.step()
    getattr(optimizer, "eval", lambda: None)()
    return point.tolist()


def test_each_run_is_the_one_that_torch_makes():
    result = compare([sgd, adam], lr=[1e-3, 1e-4], momentum=0.5)
    for run in result.runs["sgd"]:
        end = descend_rosenbrock(torch.optim.SGD, lr=run.lr, momentum=0.5)
        assert run.path[-1] == pytest.approx(end)
        assert run.final_loss == pytest.approx(pytest.importorskip("scipy.optimize").rosen(end))
    assert [(name, run.lr) for name, run in result.best.items()] == [("sgd", 1e-3), ("adam", 1e-3)]
    assert "try a higher lr" in repr(result)


def test_a_schedule_free_rule_is_judged_at_its_average():
    (run,) = compare([schedule_free_adamw], lr=0.1).best.values()
    assert run.path[-1] == pytest.approx(
        descend_rosenbrock(pytest.importorskip("schedulefree").AdamWScheduleFree, lr=0.1)
    )


def test_a_run_that_diverges_stops_and_is_never_the_best():
    result = compare({"wild": sgd, "tame": adam}, lr=[0.5, 1.0])
    assert list(result.best) == ["tame", "wild"]
    assert all(run.diverged and run.steps[-1] < 5 for run in result.runs["wild"])
    assert "2 of 2" in repr(result)
    assert result.plot().legends[0].get_texts()[1].get_text() == "wild (diverged)"


def test_a_rule_may_take_the_loss_and_have_no_lr():
    @rule
    def polyak(w, g, s, *, loss=step_input()):
        return w - loss / norm(g, over="model") ** 2 * g

    (run,) = compare([polyak], lambda x, y: x**2 + y**2, start=(3, 4)).runs["polyak"]
    assert run.losses == pytest.approx([25 / 4**step for step in range(13)])


def test_the_text_task_learns_from_one_start_and_leaves_the_generator_alone():
    before = torch.get_rng_state()
    rules = {"a": adam, "b": adam, "muon": muon.subs(precision="float32")}
    best = compare(rules, "text", lr=0.04).best
    assert torch.equal(before, torch.get_rng_state())
    assert best["a"].losses == best["b"].losses
    assert all(run.final_loss < 0.9 * run.losses[0] for run in best.values())
    assert (best["a"].left_to_adamw, best["muon"].left_to_adamw) == (0, 2)


def test_a_matrix_rule_steps_a_surface_itself():
    (run,) = compare([muon], "ravine", lr=0.05).best.values()
    assert run.left_to_adamw == 0
    assert run.final_loss < run.losses[0] / 2


@pytest.mark.parametrize("name", ["rosenbrock", "beale", "ravine"])
def test_the_marked_minimum_is_one(name):
    assert PROBLEMS[name].function(*PROBLEMS[name].minimum) == 0


def test_the_picture_shows_the_runs_under_their_own_names():
    w, g, lr = symbols("w g lr")
    odd = Rule("_a[bold]$\\b$", [Eq(w, w - lr * g)], lr=0.1)
    result = compare([odd], lr=[1e-4, 1e-3])
    figure, best = result.plot(), result.best[odd.name]
    figure.draw_without_rendering()
    paths, curves, sweep = figure.axes
    assert list(map(tuple, paths.lines[0].get_xydata())) == best.path
    assert list(curves.lines[0].get_ydata()) == best.losses
    assert list(sweep.lines[0].get_xdata()) == [1e-4, 1e-3]
    assert odd.name in repr(result)
    assert figure.legends[0].get_texts()[0].get_text().startswith(odd.name)


@pytest.mark.parametrize(
    ("rules", "settings", "message"),
    [
        ([], {}, "no rules"),
        (["adam"], {}, "Expected a Rule"),
        ([adam, adam], {}, "Two rules are called"),
        ([adam], {"lr": [0.1, math.nan]}, "positive numbers"),
        ([adam], {"steps": 0}, "positive integer"),
        ([adam], {"momentum": 0.9}, "None of the rules"),
        ([adam], {"problem": "text", "start": (0, 0)}, "only a surface"),
        ([adam], {"problem": lambda x: x}, "A problem is"),
        ([adam], {"problem": lambda p=SHARED: (p, p.sum)}, "same parameters twice"),
        ([adam], {"problem": lambda: 1}, "must return"),
        ([adam], {"problem": lambda x, y: torch.stack([x, y])}, "one number"),
        ([adam], {"problem": lambda x, y: x.detach()}, "no gradient"),
        ([adam], {"problem": lambda x, y: (-x).log()}, "before the first step"),
    ],
)
def test_bad_input_is_refused(rules, settings, message):
    with pytest.raises((TypeError, ValueError), match=message):
        compare(rules, **settings)


@pytest.fixture
def command(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "mine.py").write_text(FILE)
    (tmp_path / "bad.py").write_text("import absent_module\n")
    quick = ["--steps", "3", "--lr", "0.25", "--backend", "torch"]
    return lambda *arguments: main(["compare", "sgd", *arguments, *quick])


def test_the_command_runs_the_users_problems(command, tmp_path, capsys):
    assert command("--problem", "mine.py:bowl", "--start", "8", "0") == 0
    assert capsys.readouterr().out.split()[-6:] == ["sgd", "0.25", "1", "0", "of", "1"]
    assert command("--problem", "mine.py:fit", "--plot", "out.svg") == 0
    assert "sgd (lr 0.25)" in (tmp_path / "out.svg").read_text()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["adamv"], "Did you mean `adam"),
        (["--problem", "beal"], "Did you mean `beale`"),
        (["--problem", "absent.py:f"], "no file absent.py"),
        (["--problem", "mine.py"], "mine.py:my_problem"),
        (["--problem", "mine.py:other"], "It has: bowl, fit, broken"),
        (["--problem", "bad.py:f"], "bad.py:1 fails to import"),
        (["--problem", "mine.py:broken"], "mine.py:8 fails: KeyError"),
        (["--plot", "absent/out.png"], "no folder absent"),
        (["--plot", "out.txt"], ".png, .pdf or .svg"),
    ],
)
def test_the_commands_mistakes_get_one_line(command, arguments, message, capsys):
    assert command(*arguments) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line


def test_only_plots_need_matplotlib(command, monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    assert command() == 0
    assert command("--plot", "out.png") == 2
    assert "symstep[plots]" in capsys.readouterr().err
