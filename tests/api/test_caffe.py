import copy
import json
import signal
import types

import numpy
import pytest
import torch
from support import ROOT, assert_close, assert_same, parameters, python, run, through_file

from symstep import caffe
from symstep.caffe.reader import LARGEST_FILE

CLEAN = """\
net: "résumé.prototxt"  # 网络
type: "Nesterov"
solver_mode: GPU
stepvalue: 1
stepvalue: 2
momentum: 0.9
test_initialization: false
"""


@pytest.mark.parametrize(
    "saved",
    [
        CLEAN.encode("utf-8-sig"),
        CLEAN.replace("\n", "\r\n").encode(),
        CLEAN.replace("\n", "\r").rstrip().encode(),
        CLEAN.encode().replace("网络".encode(), "网络".encode("gbk")),
        CLEAN.replace('"', "'").replace("GPU", "gpu").replace("Nesterov", "nesterov").encode(),
        """net: "résumé" '.prototxt'; solver_type: nesterov, solver_mode: 1
        stepvalue: [1, 2] momentum: .9f test_initialization: False""".encode(),
    ],
)
def test_files_as_people_save_them(saved, tmp_path):
    (tmp_path / "solver").write_bytes(saved)
    assert caffe.read_solver(tmp_path / "solver") == caffe.SolverConfig(
        net="résumé.prototxt",
        type="Nesterov",
        stepvalue=(1, 2),
        momentum=0.9,
        test_initialization=False,
    )


def test_nets_and_their_states_are_kept():
    config = caffe.parse_solver(
        """net_param { layer { name: "a}\\"" shape { dim: [1, 2] } } }
        test_state: { stage: 'x' stage: "y" phase: test level: 2 } test_iter: 1 test_interval: 1"""
    )
    assert config.net_param == 'layer { name : "a}\\"" shape { dim : [ 1 , 2 ] } }'
    assert config.test_state == (caffe.config.NetState("TEST", 2, ("x", "y")),)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("base_rl: 0.1", "`base_rl`.*Did you mean `base_lr`"),
        ("richness: 200", r"ignore=\['richness'\]"),
        ('lr_policy: "cosine"', "`lr_policy` is 'cosine'"),
        ('lr_policy: "step"', "`stepsize` above 0"),
        ("lr_policy: fixed", "`lr_policy` cannot be read"),
        ("max_iter: 1e3", "`max_iter` cannot be read"),
        ("max_iter: 99999999999", "`max_iter` cannot be read"),
        ("base_lr: 0,01", "`01`"),
        ("base_lr: nan", "`base_lr` must be a finite"),
        ("display: 2", "`display`.*multiple"),
        ("solver_mode: TPU", "`solver_mode` is 'TPU'"),
        ('type: "SGD" solver_type: ADAM', "`solver_type` and `type`"),
        ('type: "AdaGrad" momentum: 0.9', "`momentum` cannot be used with AdaGrad"),
        ('net: "a" train_net: "b"', "`train_net` and `net`"),
        ("test_iter: 5", "`test_iter`.*`test_interval`"),
        ('test_net: "a"', "`test_net` gives 1"),
        ("average_loss: 0", "`average_loss` must be at least 1"),
        ('regularization_type: "L3"', "`regularization_type`"),
        ("net_param { layer {", "`net_param` is not finished"),
        ("net_param: 3", "`net_param` cannot be read"),
        ("net_param" + " { a" * 100_000, "nested more than"),
        ("net: \u201ca\u201d", "`net` cannot be read"),
    ],
    ids=lambda text: text[:30],
)
def test_a_mistake_is_refused_with_its_file_line_and_name(line, message, tmp_path):
    (tmp_path / "my.txt").write_text(f"# comment\ndisplay: 1\n{line}\n\n# end\n", "utf-8")
    with pytest.raises(ValueError, match=rf"my\.txt:3: .*{message}"):
        caffe.read_solver(tmp_path / "my.txt")


@pytest.mark.parametrize("encoding", ["utf-16", "latin-1"])
def test_another_encoding_outside_comments_is_named(encoding, tmp_path):
    (tmp_path / "solver").write_text('net: "é"', encoding)
    with pytest.raises(ValueError, match=r"solver:1.*UTF-8"):
        caffe.read_solver(tmp_path / "solver")


def test_an_oversized_file_is_refused():
    with pytest.raises(ValueError, match="at most"):
        caffe.parse_solver(" " * (LARGEST_FILE + 1))


def test_a_forks_fields_can_be_ignored():
    text = "device_id: [0, 1] warmup { lr: 1 } display: 3"
    assert caffe.parse_solver(text, ignore=["device_id", "warmup"]) == caffe.SolverConfig(display=3)


def test_a_solver_needs_a_policy():
    with pytest.raises(ValueError, match="lr_policy"):
        caffe.Solver(parameters(), caffe.parse_solver("base_lr: 1"))


def test_adam_has_one_count_for_a_parameter_that_starts_late():
    config = caffe.SolverConfig(
        type="Adam", base_lr=1, momentum=0.5, momentum2=0.75, lr_policy="fixed"
    )
    early, late = torch.zeros(1, requires_grad=True), torch.zeros(1, requires_grad=True)
    solver = caffe.Solver([early, late], config)
    early.grad = torch.ones(1)
    solver.step()
    late.grad = torch.ones(1)
    solver.step()
    assert late.item() == pytest.approx(-((1 - 0.75**2) ** 0.5) / (1 - 0.5**2))


def test_a_copy_and_a_checkpoint_go_on_with_the_policy():
    config = caffe.SolverConfig(base_lr=0.1, momentum=0.9, lr_policy="exp", gamma=0.5)
    solver = caffe.Solver(parameters(), config)
    run(solver, steps=3)
    twin = copy.deepcopy(solver)
    loaded = caffe.Solver(copy.deepcopy(solver.param_groups[0]["params"]), config)
    loaded.load_state_dict(through_file(solver.state_dict()))
    run(solver, twin, loaded, steps=2)
    for other in (twin, loaded):
        assert_same(other.param_groups[0]["params"], solver.param_groups[0]["params"])
        assert_close([torch.tensor(other.param_groups[0]["lr"])], [torch.tensor(0.1 / 32)])


@pytest.mark.parametrize(
    "file", sorted((ROOT / "tests/trajectories/loop").iterdir()), ids=lambda f: f.stem
)
def test_the_loop_has_caffes_events(file, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    case = json.loads(file.read_text())
    model = torch.nn.ParameterList([torch.zeros(())])
    config = caffe.parse_solver(case["prototxt"])
    tests = [lambda n: n + float(model.training)] * len(config.test_iter)
    events = caffe.Solver(model.parameters(), config).solve(model, lambda n: 1 * model[0], *tests)
    assert len(events) == len(case["events"])
    for event, expected in zip(events, case["events"], strict=True):
        found = event._asdict() | event.values
        assert found["event"] == expected.pop("event")
        assert {key: found[key] for key in expected} == pytest.approx(expected, rel=1e-5)
        if event.event == "test":
            assert found["output"] == pytest.approx((config.test_iter[found["net"]] - 1) / 2)
    saved = [f"solver_iter_{event.iter}.pt" for event in events if event.event == "snapshot"]
    assert sorted(path.name for path in tmp_path.glob("*.pt")) == sorted(saved)


RUN = """
import os, random, signal, sys, numpy, torch
from symstep import caffe
torch.manual_seed(0)
model = torch.nn.Sequential(torch.nn.Linear(4, 9), torch.nn.BatchNorm1d(9), torch.nn.Dropout())
config = caffe.parse_solver('''type: "Adam" base_lr: 0.1 momentum: 0.9 lr_policy: "multistep"
    gamma: 0.5 stepvalue: [3, 3, 7] max_iter: 10 snapshot: 4 iter_size: 2 display: 1 average_loss: 5
    random_seed: 3 snapshot_prefix: "%s/run"''' % sys.argv[1])
def loss(n):
    return model(torch.randn(8, 4) + random.random() + numpy.random.rand() + n).square().mean()
save = torch.save
def dying_save(content, file):
    if sys.argv[2] == "kill" and solver.iter == 8:
        file.write(b"half")
        file.flush()
        os.kill(os.getpid(), signal.SIGKILL)
    save(content, file)
torch.save = dying_save
solver = caffe.Solver(model.parameters(), config)
events = solver.solve(model, loss, resume=True, progress=False)
print([e.values["loss"] for e in events if e.event == "display" and e.iter >= 4])
"""


def test_a_run_killed_while_saving_resumes_exactly(tmp_path):
    whole = python("-c", RUN, "whole", "", cwd=tmp_path)
    assert python("-c", RUN, "cut", "kill", check=False, cwd=tmp_path).returncode == -signal.SIGKILL
    assert python("-c", RUN, "cut", "", cwd=tmp_path).stdout == whole.stdout
    first, second = (torch.load(tmp_path / name / "run_iter_10.pt") for name in ("whole", "cut"))
    assert_same(first["model"], second["model"])


def solve(tmp_path, settings, model=None, **options):
    """Each pass has the gradient 1, on a weight that starts at 0."""
    text = f'{settings} snapshot_prefix: "{tmp_path}/run" solver_mode: CPU'
    model = model or torch.nn.ParameterDict({"w": torch.zeros(1)})
    solver = caffe.Solver(model.parameters(), caffe.parse_solver(text), backend="torch")
    solver.solve(
        model, lambda n: sum(p.sum() for p in model.parameters()), progress=False, **options
    )
    return next(model.parameters()).sum().item()


FIXED = 'base_lr: 1 lr_policy: "fixed"'


@pytest.mark.parametrize(
    ("edited", "expected"),
    [
        ('base_lr: 0.25 lr_policy: "fixed"', -2.5),
        (f"{FIXED} iter_size: 4", -4),
        ('base_lr: 1 lr_policy: "multistep" stepvalue: 2 gamma: 0.5', -3),
    ],
)
def test_a_resumed_run_follows_the_edited_file(edited, expected, tmp_path):
    solve(tmp_path, f"{FIXED} max_iter: 2")
    assert solve(tmp_path, f"{edited} max_iter: 4", resume=True) == expected


def test_resuming_takes_the_last_runs_snapshot_and_not_an_older_longer_ones(tmp_path):
    solve(tmp_path, f"{FIXED} max_iter: 9")
    solve(tmp_path, 'base_lr: 0.5 lr_policy: "fixed" max_iter: 2')
    assert solve(tmp_path, f"{FIXED} max_iter: 3", resume=True) == -2


def test_snapshots_that_could_not_be_resumed_are_refused_before_anything_changes(tmp_path):
    odd = types.SimpleNamespace(state_dict=lambda: {"order": numpy.arange(3)})
    with pytest.raises(ValueError, match="could not restore 'data'"):
        solve(tmp_path, f"{FIXED} max_iter: 2", saved={"data": odd})
    solve(tmp_path, f"{FIXED} max_iter: 2")
    other = torch.nn.ParameterDict({"v": torch.zeros(1)})
    with pytest.raises(ValueError, match="not a snapshot of this model: `v`"):
        solve(tmp_path, f"{FIXED} max_iter: 3", other, resume=True)


def test_a_frozen_layer_stays_frozen_through_tests():
    model = torch.nn.Sequential(torch.nn.Linear(1, 1), torch.nn.BatchNorm1d(1).eval())
    text = f"{FIXED} max_iter: 2 test_iter: 1 test_interval: 1 snapshot_after_train: false"
    solver = caffe.Solver(model.parameters(), caffe.parse_solver(text), backend="torch")
    solver.solve(model, lambda n: model(torch.ones(2, 1)).sum(), lambda n: 0, progress=False)
    assert [layer.training for layer in model] == [True, False]
