"""Each rule against an implementation that someone else wrote."""

import copy
import inspect

import pytest
import torch
from support import (
    ROOT,
    assert_close,
    clones,
    parameters,
    params_of,
    python,
    run,
    through_file,
)

import symstep

# One busy configuration for each of torch's optimizers.
TORCH = {
    "SGD": {"lr": 0.05, "momentum": 0.9, "dampening": 0.3, "weight_decay": 0.1},
    "Adam": {"lr": 0.01, "weight_decay": 0.1, "amsgrad": True},
    "AdamW": {"lr": 0.01, "betas": (0.8, 0.9)},
    "Adamax": {"lr": 0.01, "maximize": True},
    "NAdam": {"lr": 0.01, "weight_decay": 0.1, "decoupled_weight_decay": True},
    "RAdam": {"lr": 0.01, "weight_decay": 0.1},
    "Adagrad": {"lr": 0.1, "lr_decay": 0.1, "initial_accumulator_value": 0.3},
    "Adadelta": {"rho": 0.8},
    "RMSprop": {"momentum": 0.5, "centered": True, "alpha": 0.9},
    "Rprop": {"step_sizes": (1e-3, 0.02)},
    "ASGD": {"lr": 0.1, "t0": 3, "lambd": 0.01},
}
TIMM = [
    ("Lion", {"lr": 0.01, "weight_decay": 0.1}, "Lion", {}),
    ("LAMB", {"lr": 0.01}, "Lamb", {"always_adapt": True, "max_grad_norm": None}),
    ("LAMB", {"weight_decay": 0}, "Lamb", {"always_adapt": True, "max_grad_norm": None}),
    ("LARS", {"momentum": 0.9, "weight_decay": 0.1}, "Lars", {"always_adapt": True}),
    ("LARS", {"momentum": 0.5, "nesterov": True}, "Lars", {"always_adapt": True}),
]


def pair(name, dtype=torch.float32, backend="auto", **settings):
    params = parameters(dtype=dtype)
    ours = getattr(symstep.optim, name)(params, backend=backend, **copy.deepcopy(settings))
    hints = {"capturable", "fused", "foreach"}
    theirs = getattr(torch.optim, name)(
        clones(params), **{k: v for k, v in settings.items() if k not in hints}
    )
    return ours, theirs


def assert_agree(ours, theirs):
    assert_close(params_of(ours), params_of(theirs))
    for mine, other in zip(params_of(ours), params_of(theirs), strict=True):
        for key, value in theirs.state[other].items():
            assert_close([ours.state[mine][key].to(value)], [value])


@pytest.fixture(scope="session")
def configurations(tmp_path_factory):
    pytest.importorskip("expecttest")
    file = tmp_path_factory.mktemp("torch") / "configurations.pt"
    python(ROOT / "tests/programs/torch_configurations.py", file)
    return torch.load(file)


@pytest.fixture
def float64_scalars():
    """torch keeps NAdam's product and ASGD's rate in the default dtype."""
    torch.set_default_dtype(torch.float64)
    yield
    torch.set_default_dtype(torch.float32)


@pytest.mark.parametrize("name", TORCH)
def test_follows_torch(name, backend):
    ours, theirs = pair(name, backend=backend, **TORCH[name])
    run(ours, theirs, steps=20)
    assert_agree(ours, theirs)


@pytest.mark.parametrize("name", TORCH)
def test_follows_torch_in_float64(name, backend, float64_scalars):
    ours, theirs = pair(name, torch.float64, backend, **TORCH[name])
    run(ours, theirs, steps=8)
    assert_agree(ours, theirs)


@pytest.mark.parametrize("name", TORCH)
def test_follows_torch_in_its_own_configurations(name, backend, configurations):
    assert len(configurations[name]["valid"]) > 3
    for settings in configurations[name]["valid"]:
        ours, theirs = pair(name, backend=backend, **settings)
        run(ours, theirs, steps=7)
        assert_agree(ours, theirs)


@pytest.mark.parametrize("name", TORCH)
def test_refuses_what_torch_refuses(name, configurations):
    assert configurations[name]["invalid"]
    for settings, error, message in configurations[name]["invalid"]:
        if not settings.keys() & {"foreach", "fused", "capturable"}:
            with pytest.raises(Exception, match=message) as caught:
                getattr(symstep.optim, name)(parameters(), **settings)
            assert caught.type.__name__ == error


@pytest.mark.parametrize(("name", "settings", "twin", "extra"), TIMM)
def test_follows_timm(name, settings, twin, extra, backend):
    reference = getattr(pytest.importorskip("timm.optim"), twin)
    params = [*parameters([(), (7,), (33, 67)]), torch.zeros(5, requires_grad=True)]
    ours = getattr(symstep.optim, name)(params, backend=backend, **settings)
    theirs = reference(clones(params), **settings, **extra)
    run(ours, theirs, steps=20)
    assert_close(params, params_of(theirs))


@pytest.mark.parametrize("name", TORCH)
def test_signature_and_defaults_are_torchs(name):
    ours, theirs = pair(name)
    assert ours.defaults == theirs.defaults
    expected = list(inspect.signature(type(theirs)).parameters.values())[1:]
    assert (
        list(inspect.signature(type(ours)).parameters.values())[1 : len(expected) + 1] == expected
    )
    assert type(ours).rule.defaults.items() <= theirs.defaults.items()


def test_implementation_hints_change_nothing():
    ours, theirs = pair("Adam", foreach=True, fused=True, capturable=True, lr=torch.tensor(0.01))
    run(ours, theirs, steps=3)
    assert_agree(ours, theirs)


@pytest.mark.parametrize("name", TORCH)
@pytest.mark.parametrize("steps_before", [0, 3])
def test_checkpoints_pass_to_torch_and_back(name, steps_before, device):
    ours, reference = pair(name, **TORCH[name])
    run(ours, reference, steps=steps_before)
    for package in (torch.optim, symstep.optim):
        checkpoint = through_file(ours.state_dict())
        ours = getattr(package, name)(params_of(ours))
        ours.load_state_dict(checkpoint)
        run(ours, reference, steps=3)
        assert_agree(ours, reference)


@pytest.mark.parametrize("name", TORCH)
def test_loads_a_torch_checkpoint_taken_before_any_step(name):
    ours, theirs = pair(name, **TORCH[name])
    run(ours, steps=1)
    for mine, other in zip(params_of(ours), params_of(theirs), strict=True):
        mine.data.copy_(other)
    ours.load_state_dict(theirs.state_dict())
    run(ours, theirs, steps=3)
    assert_agree(ours, theirs)


def test_a_network_trains_to_the_same_losses(backend):
    inputs, targets = torch.randn(64, 3, 6, 6), torch.randint(4, (64,))
    layers = torch.nn.Conv2d(3, 8, 3), torch.nn.Tanh(), torch.nn.Flatten(), torch.nn.Linear(128, 4)
    first = torch.nn.Sequential(*layers).to(memory_format=torch.channels_last).double()
    second = copy.deepcopy(first)

    def train(model, optimizer):
        schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.03, total_steps=25)
        for _ in range(25):
            optimizer.zero_grad()
            loss = torch.nn.functional.cross_entropy(model(inputs.double()), targets)
            loss.backward()
            optimizer.step()
            schedule.step()
            yield loss.detach()

    ours = list(
        train(first, symstep.optim.AdamW(first.parameters(), backend=backend, flatten=True))
    )
    assert_close(ours, list(train(second, torch.optim.AdamW(second.parameters()))))
    assert_close(list(first.parameters()), list(second.parameters()))
    assert ours[-1] < ours[0] / 2
