"""Probes, and `symstep explain`."""

import pytest
import torch
from support import (
    assert_same,
    clones,
    parameters,
    run,
    snapshot,
)

import symstep
from symstep import rules
from symstep.cli import main


def test_probes_measure_each_tensor_in_the_same_passes_and_change_nothing(backend):
    params = parameters([(7,), (33, 67), (2,)], torch.float64)
    rule, names = rules.cautious(rules.sgd), ["bias", "weight", "paused"]
    ours = symstep.Optimizer(zip(names, params, strict=True), rule, momentum=0.9, backend=backend)
    plain = symstep.Optimizer(clones(params), rule, momentum=0.9, backend=backend)
    ours.probe("agrees", "rms(update)", "amax(g)")
    run(ours, plain, steps=2)
    assert_same(snapshot(ours), snapshot(plain))
    passes = [o.describe_step().plan.batches[0].program.bytes_per_element for o in (ours, plain)]
    assert passes[0] == passes[1]
    before, params[2].grad = clones(params), None
    ours.step()
    expected = {}
    for name, p, old in zip(names[:2], params, before, strict=False):
        expected[f"agrees/{name}"] = (p != old).double().mean().item()
        expected[f"rms(update)/{name}"] = (p - old).square().mean().sqrt().item()
        expected[f"amax(g)/{name}"] = p.grad.max().item()
    assert ours.probed() == pytest.approx(expected)
    ours.probe()
    ours.step()
    assert ours.probed() == {}


@pytest.mark.parametrize("width", [3, 16])
def test_probes_see_the_rows_that_a_sparse_gradient_leaves_out(width, backend):
    (p,) = parameters([(20, width)], torch.float64)
    p.grad = torch.zeros_like(p).index_fill_(0, torch.tensor([1, 5]), 2.0).to_sparse(1)
    expected = {"rms(w)/0": p.square().mean().sqrt().item(), "amin(g)/0": 0.0, "g/0": 0.2}
    optimizer = symstep.Optimizer([p], rules.sgd, backend=backend)
    optimizer.probe("rms(w)", "amin(g)", "g")
    optimizer.step()
    assert optimizer.probed() == pytest.approx(expected)


def test_a_lazy_step_gives_the_probes_that_it_can_and_refuses_the_others():
    (p,) = parameters([(20, 3)], torch.float64)
    p.grad = torch.zeros_like(p).index_fill_(0, torch.tensor([1, 5]), 2.0).to_sparse(1)
    optimizer, old = symstep.Optimizer([p], rules.adam, lazy=True, backend="torch"), p.clone()
    optimizer.probe("norm(update)", "g", "correction1")
    optimizer.step()
    expected = {"norm(update)/0": (p - old).norm().item(), "g/0": 0.2, "correction1/0": 0.1}
    assert optimizer.probed() == pytest.approx(expected)
    before = snapshot(optimizer)
    for label in ("rms(w)", "exp_avg", "amin(g)"):
        optimizer.probe(label)
        with pytest.raises(symstep.RuleError, match=r"the probe .* needs every row"):
            optimizer.step()
    assert_same(snapshot(optimizer), before)


def test_scalar_axis_and_matrix_equations_can_be_probed():
    groups = [
        {"params": parameters([(4, 6)]), "rule": r}
        for r in (rules.lamb, rules.adafactor, rules.muon)
    ]
    optimizer = symstep.Optimizer(groups, rules.lamb, backend="torch")
    optimizer.probe("trust", "total(row_var)", "norm(orthogonal)")
    run(optimizer)
    found, factored = optimizer.probed(), optimizer.state[groups[1]["params"][0]]
    assert list(found) == ["trust/0", "total(row_var)/1", "norm(orthogonal)/2"]
    assert found["total(row_var)/1"] == pytest.approx(factored["row_var"].sum().item())
    assert 0.6 * 2 < found["norm(orthogonal)/2"] < 1.2 * 2  # Four singular values near 1.


@pytest.mark.parametrize(("label", "message"), [("thrust", "mean `trust`"), ("median(u)", "rms")])
def test_a_wrong_probe_is_refused(label, message):
    with pytest.raises(ValueError, match=message):
        symstep.optim.LAMB(parameters()).probe(label)


@pytest.mark.parametrize(
    ("arguments", "phrases"),
    [
        (
            "adamw",
            [
                "8 bytes a parameter",
                "28 bytes a parameter",
                "2 launches",
                "backward: yes",
                "no collective",
            ],
        ),
        ("lamb", ["40 bytes", "1 collective", "Lazy rows: no"]),
        ("prodigy", ["backward: no, as it reduces over the whole model"]),
        ("adagrad --state-format int8", ["may never decay", "Lazy rows: yes, automatically"]),
        ("adamw --dtype bfloat16 --state-format int8 --weight-format split8", ["3.25 bytes"]),
        ("muon", ["torch", "2 collectives"]),
    ],
)
def test_explain(arguments, phrases, capsys):
    assert main(["explain", *arguments.split()]) == 0
    text = capsys.readouterr().out
    assert [phrase for phrase in phrases if phrase not in text] == []


def test_explain_tells_which_parameter_got_which_rule_and_format():
    named = list(torch.nn.Linear(64, 8).named_parameters())
    groups = [{"params": named[:1], "rule": rules.muon}, {"params": named[1:]}]
    optimizer = symstep.Optimizer(groups, rules.adamw, state_format="int8")
    muon, adamw = str(symstep.explain(optimizer)).split("Rule adamw")
    assert all(word in muon for word in ("muon", "'weight'", "int8"))
    assert "'bias'" in adamw
    assert "int8" not in adamw
    held = sum(x.nbytes for entry in optimizer.state.values() for x in entry.values())
    assert f"{held} bytes of state" in muon


@pytest.mark.parametrize("option", ["in_backward", "offload"])
def test_probes_cover_a_step_that_is_taken_in_parts(option, monkeypatch):
    monkeypatch.setattr("symstep.runtime.modes.in_backward.SMALLEST_BUCKET", 1)
    monkeypatch.setattr("symstep.runtime.modes.offload.BUCKET_BYTES", 50)
    params = parameters([(20,)] * 3)
    optimizer = symstep.optim.SGD(params, backend="torch", **{option: True})
    optimizer.probe("g")
    for count in (3, 2):
        optimizer.zero_grad()
        sum((n + 1) * p.sum() for n, p in enumerate(params[:count])).backward()
        optimizer.step()
        assert optimizer.probed() == {f"g/{n}": n + 1 for n in range(count)}
