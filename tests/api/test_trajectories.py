"""Trajectories recorded from the real Paddle and Caffe."""

import json

import pytest
import torch
from support import ROOT

from symstep import caffe, paddle

FILES = sorted((ROOT / "tests/trajectories").glob("*.json"))


def recorded(pattern):
    chosen = [file for file in FILES if pattern(file.stem)]
    return pytest.mark.parametrize("file", chosen, ids=lambda file: file.stem)


def start(case):
    dtype = getattr(torch, case["dtype"])
    params = [torch.tensor(values, dtype=dtype) for values in case["params"]]
    if sparse := case.get("sparse"):
        params[sparse["tensor"]] = params[sparse["tensor"]].view(sparse["shape"]).clone()
    return [p.requires_grad_() for p in params]


def give(case, params, step):
    for p, values in zip(params, case["grads"][step], strict=True):
        p.grad = torch.tensor(values, dtype=p.dtype).view_as(p)
    if sparse := case.get("sparse"):
        p, listed = params[sparse["tensor"]], sparse["steps"][step]
        p.grad = torch.sparse_coo_tensor(
            [listed["rows"]], listed["values"], p.shape, dtype=p.dtype, check_invariants=True
        )


def check(case, params, expected):
    """The programs hold hyperparameters in float32, and these runs use the exact decimals."""
    limit = 2e-6 if case["dtype"] == "float64" else 5e-6
    actual = torch.cat([p.detach().flatten() for p in params]).double()
    expected = torch.tensor([x for values in expected for x in values], dtype=torch.float64)
    assert ((actual - expected).abs() / expected.abs().clamp(min=1)).max() <= limit


def regularizer(described):
    return described and getattr(paddle, f"{described['type']}Decay")(described["coeff"])


def paddle_optimizer(name, hyper, params, backend):
    hyper = hyper | {"regularization": regularizer(hyper.get("regularization"))}
    return getattr(paddle, f"{name.removeprefix('paddle.')}Optimizer")(
        params, **hyper, backend=backend
    )


def test_every_recording_is_here():
    assert len(FILES) == 123


@recorded(lambda name: name.startswith("paddle") and "modelaverage" not in name)
def test_paddle(file, backend):
    case = json.loads(file.read_text())
    params = start(case)
    groups = [{"params": [p]} for p in params]
    for group, mult in zip(groups, case.get("lr_mult", ()), strict=False):
        group["lr_mult"] = mult
    for group, own in zip(groups, case.get("param_regularization", ()), strict=False):
        group["regularization"] = regularizer(own)
    rate = torch.tensor(1.0, dtype=torch.float64)
    hyper = case["hyper"] | ({"learning_rate": rate} if "lr" in case else {})
    optimizer = paddle_optimizer(case["optimizer"], hyper, groups, backend)
    for step, expected in enumerate(case["expected"]):
        if "lr" in case:
            rate.fill_(case["lr"][step])
        give(case, params, step)
        optimizer.step()
        check(case, params, expected)


@recorded(lambda name: "modelaverage" in name)
def test_model_average(file, backend):
    case = json.loads(file.read_text())
    params = start(case)
    inner = paddle_optimizer(case["inner"]["optimizer"], case["inner"]["hyper"], params, backend)
    average = paddle.ModelAverage(inner, **case["hyper"], backend=backend)
    for step, expected in enumerate(case["expected"]):
        give(case, params, step)
        inner.step()
        with average.apply():
            check(case, params, case["expected_average"][step])
        check(case, params, expected)


@recorded(lambda name: name.startswith("caffe"))
def test_caffe(file, backend):
    case = json.loads(file.read_text())
    params = start(case)
    groups = [
        {"params": [p], **{key: case[key][n] for key in ("lr_mult", "decay_mult") if key in case}}
        for n, p in enumerate(params)
    ]
    config = caffe.parse_solver(case["prototxt"])
    solver = caffe.Solver(groups, config, backend=backend)
    other = torch.optim.SGD([torch.zeros(1)], lr=config.base_lr)
    scheduler = caffe.PolicyLR(other, config)
    for step, expected in enumerate(case["expected"]):
        rates = [optimizer.param_groups[0]["lr"] for optimizer in (solver, other)]
        assert rates == pytest.approx([case["lr"][step]] * 2, rel=2e-6)
        give(case, params, step)
        for stepper in (solver, other, scheduler):
            stepper.step()
        check(case, params, expected)
