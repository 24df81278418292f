"""Today's optimizers and the wrappers, against implementations that others wrote."""

import importlib

import pytest
import torch
from support import (
    assert_same,
    clones,
    give_gradients,
    parameters,
    params_of,
    run,
    snapshot,
    through_file,
)

import symstep
from symstep import RuleError, rules
from symstep.codegen.compiler import program_of

MIXED = [(7,), (19, 35), (4, 3, 3, 3)]
DECAY = {"lr": 0.01, "weight_decay": 0.1}
# The rule, its settings, the reference, and what the reference needs besides or instead.
CASES = [
    ("adafactor", DECAY, "torch.optim.Adafactor", {}),
    ("adam_atan2", DECAY, "adam_atan2_pytorch.AdamAtan2", {}),
    ("adabelief", DECAY | {"eps": 1e-4}, "timm.optim.AdaBelief", {"rectify": False}),
    ("adopt", DECAY | {"clip_exp": 0.25}, "timm.optim.Adopt", {"decoupled": True}),
    ("ademamix", DECAY, "pytorch_optimizer.AdEMAMix", {"weight_decouple": True}),
    ("ademamix", {"warmup_steps": 5}, "pytorch_optimizer.AdEMAMix", {"t_alpha_beta3": 5}),
    ("adan", DECAY, "timm.optim.Adan", {}),
    ("stable_adamw", DECAY, "pytorch_optimizer.StableAdamW", {}),
    ("mars", DECAY, "timm.optim.Mars", {}),
    ("madgrad", DECAY, "timm.optim.MADGRAD", {}),
    ("novograd", DECAY, "timm.optim.NvNovoGrad", {}),
    ("sm3", {"momentum": 0.5}, "pytorch_optimizer.SM3", {}),
    ("adamp", DECAY | {"delta": 2.0}, "timm.optim.AdamP", {}),
    ("sign_sgd", DECAY | {"momentum": 0.9}, "pytorch_optimizer.SignSGD", {}),
    ("prodigy", {"weight_decay": 0.1, "d0": 1e-3}, "prodigyopt.Prodigy", {}),
]


def named(path):
    module, _, name = path.rpartition(".")
    pytest.importorskip(module)
    return getattr(importlib.import_module(module), name)


def assert_near(ours, theirs, tolerance=1e-7):
    """In float64, but some references keep scalars in float32."""
    torch.testing.assert_close(params_of(ours), params_of(theirs), rtol=0, atol=tolerance)


def doubles(shapes=MIXED):
    return parameters(shapes, torch.float64)


def descend_a_bowl(*optimizers, steps):
    """Gradients that keep a direction, as Prodigy needs in order to adapt."""
    for _ in range(steps):
        give_gradients(*map(params_of, optimizers))
        for optimizer in optimizers:
            for p in params_of(optimizer):
                p.grad += p.detach()
            optimizer.step()


@pytest.mark.parametrize(("name", "settings", "path", "extra"), CASES, ids=[c[0] for c in CASES])
def test_follows_its_reference(name, settings, path, extra, backend):
    params = doubles()
    theirs = named(path)(clones(params), **settings | extra)
    ours = symstep.Optimizer(params, rules.CATALOGUE[name], backend=backend, **settings)
    (descend_a_bowl if name == "prodigy" else run)(ours, theirs, steps=12)
    assert_near(ours, theirs)
    if name == "prodigy":
        assert ours.state[params[0]]["d"] > 10 * settings["d0"]


@pytest.mark.parametrize(("name", "twin"), [("sgd", "SGD"), ("adamw", "AdamW")])
def test_schedule_free_trains_and_evaluates_as_its_reference(name, twin, backend):
    params, settings = doubles(), DECAY | {"warmup_steps": 3}
    theirs = named(f"schedulefree.{twin}ScheduleFree")(clones(params), **settings)
    ours = symstep.Optimizer(
        params, rules.CATALOGUE[f"schedule_free_{name}"], backend=backend, **settings
    )
    for _ in range(2):
        for mode in ("train", "eval"):
            getattr(ours, mode)(), getattr(theirs, mode)()
            run(ours, theirs, steps=5 * (mode == "train"))
            assert_near(ours, theirs)


@pytest.mark.parametrize(
    ("shapes", "largest"), [([(5,), (6, 6), (6, 6)], 99), ([(4, 9), (9, 4)], 4)]
)
def test_soap_follows_its_reference(shapes, largest, backend):
    """Only sides of full rank have one eigenbasis. The reference's QR is in float32."""
    params, settings = (
        doubles(shapes),
        {"precondition_frequency": 3, "max_precondition_dim": largest},
    )
    theirs = named("pytorch_optimizer.SOAP")(clones(params), **settings)
    ours = symstep.Optimizer(params, rules.soap, backend=backend, **settings)
    run(ours, theirs, steps=9)
    assert_near(ours, theirs, 1e-6)


def assert_moved_alike(ours, theirs, start):
    """Five rounds in bfloat16, with 8 bits, magnify a different first rounding to a few percent."""
    for mine, other, before in zip(params_of(ours), params_of(theirs), start, strict=True):
        assert (mine - other).norm() < 0.03 * (other - before).norm()


@pytest.mark.parametrize("settings", [{}, {"nesterov": False, "adjust_lr_fn": "match_rms_adamw"}])
def test_muon_follows_torch(settings, backend):
    start = parameters([(16, 40), (16, 40), (40, 16)])
    ours = symstep.optim.Muon(clones(start), lr=0.02, backend=backend, **settings)
    theirs = torch.optim.Muon(clones(start), lr=0.02, **settings)
    run(ours, theirs, steps=5)
    assert_moved_alike(ours, theirs, start)


def test_muon_applies_its_polynomial_to_the_singular_values(backend):
    p = torch.zeros(9, 2, 2, 1, dtype=torch.float64).to(memory_format=torch.channels_last)
    p.grad = torch.randn_like(p)
    symstep.Optimizer([p], rules.muon, lr=1, precision=None, backend=backend).step()
    u, values, vh = torch.linalg.svd(p.grad.reshape(9, 4) / p.grad.norm(), full_matrices=False)
    for _ in range(5):
        values = 3.4445 * values - 4.775 * values**3 + 2.0315 * values**5
    torch.testing.assert_close(p.reshape(9, 4), -1.5 * (u * values) @ vh)


def test_normuon_follows_its_reference(backend):
    start = parameters([(16, 40), (40, 4, 2, 2)])
    groups = [{"params": clones(start), "use_muon": True}]
    theirs = named("pytorch_optimizer.NorMuon")(groups, lr=0.02, update_scale="match_rms")
    ours = symstep.Optimizer(clones(start), rules.normuon, lr=0.02, backend=backend)
    run(ours, theirs, steps=5)
    assert_moved_alike(ours, theirs, start)


@pytest.mark.parametrize("name", ["Adafactor", "Muon"])
def test_checkpoints_pass_to_torch_and_back(name):
    start = parameters([(1, 9), (16, 40)])
    ours, reference = (
        getattr(package, name)(clones(start)) for package in (symstep.optim, torch.optim)
    )
    for package in (torch.optim, symstep.optim):
        run(ours, reference, steps=2)
        checkpoint, ours = through_file(ours.state_dict()), getattr(package, name)(params_of(ours))
        ours.load_state_dict(checkpoint)
    run(ours, reference, steps=2)
    assert_moved_alike(ours, reference, start)


def test_sgld_samples_at_its_temperature(device):
    p = torch.zeros(20_000)
    optimizer = symstep.Optimizer([p], rules.sgld, lr=0.1, temperature=3.0)
    for _ in range(100):
        p.grad = p.clone()
        optimizer.step()
    # The exact variance of the discrete chain, within four standard errors.
    assert p.var().item() == pytest.approx(3.0 / (1 - 0.1 / 2), rel=0.04)


STACK = rules.ema(rules.lookahead(rules.clipped(rules.cautious(rules.adamw))))


@pytest.mark.parametrize("rule", [STACK, rules.graft(rules.adam, rules.muon)], ids=lambda r: r.name)
def test_wrapped_rules_resume_to_the_bit(rule):
    first = symstep.Optimizer(parameters([(9, 12)], torch.bfloat16), rule, backend="torch", seed=3)
    run(first, steps=4)
    second = symstep.Optimizer(clones(params_of(first)), rule, backend="torch")
    second.load_state_dict(through_file(first.state_dict()))
    run(first, second, steps=8)
    assert_same(snapshot(second), snapshot(first))
    assert params_of(first)[0].isfinite().all()


def centralise(params):
    for p in params:
        named("pytorch_optimizer.centralize_gradient")(p.grad)


def add_decay(params):
    for p in params:
        p.grad += 0.01 * p.detach()


@pytest.mark.parametrize(
    ("wrap", "prepare"),
    [
        (rules.clipped, lambda params: torch.nn.utils.clip_grad_norm_(params, 1.0)),
        (rules.value_clipped, lambda params: torch.nn.utils.clip_grad_value_(params, 1.0)),
        (rules.adaptively_clipped, lambda params: named("timm.utils.adaptive_clip_grad")(params)),
        (rules.centralised, centralise),
        (rules.coupled_decay, add_decay),
    ],
    ids=lambda value: value.__name__,
)
def test_wrappers_of_the_gradient(wrap, prepare, backend):
    params = doubles()
    ours = symstep.Optimizer(params, wrap(rules.sgd), lr=0.1, momentum=0.9, backend=backend)
    theirs = torch.optim.SGD(clones(params), lr=0.1, momentum=0.9)
    for _ in range(4):
        give_gradients(params, params_of(theirs))
        prepare(params_of(theirs))
        ours.step(), theirs.step()
    assert_near(ours, theirs, 1e-12)


@pytest.mark.parametrize("maximize", [False, True])
def test_cautious_and_decoupled_decay_keep_the_decay_apart(maximize, backend):
    params, rule = doubles(), rules.cautious(rules.decoupled_decay(rules.adam))
    ours = symstep.Optimizer(params, rule, decay=0.5, maximize=maximize, backend=backend)
    reference = named("timm.optim.AdamWLegacy")
    theirs = reference(
        clones(params), weight_decay=0.5, caution=True, maximize=maximize, foreach=False
    )
    run(ours, theirs, steps=6)
    assert_near(ours, theirs)


def test_lookahead_follows_its_reference(backend):
    params = doubles()
    ours = symstep.Optimizer(params, rules.lookahead(rules.adam), sync_period=3, backend=backend)
    theirs = named("pytorch_optimizer.Lookahead")(torch.optim.Adam(clones(params)), k=3)
    run(ours, theirs, steps=8)
    assert_near(ours, theirs, 1e-12)


def test_the_clipped_recipe_with_an_average_is_torchs_in_40_bytes(backend):
    model = torch.nn.ParameterList(doubles())
    swa = torch.optim.swa_utils
    average = swa.AveragedModel(model, multi_avg_fn=swa.get_ema_multi_avg_fn(0.9))
    average.update_parameters(model)
    rule = rules.clipped(rules.ema(rules.adamw))
    ours = symstep.Optimizer(clones(model), rule, ema_decay=0.9, backend=backend)
    theirs = torch.optim.AdamW(model.parameters())
    for _ in range(4):
        give_gradients(params_of(ours), list(model))
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        ours.step(), theirs.step(), average.update_parameters(model)
    with ours.view("ema"):
        torch.testing.assert_close(params_of(ours), list(average.parameters()), rtol=0, atol=1e-12)
    assert_near(ours, theirs, 1e-12)
    assert program_of(rule).bytes_per_element == 40


def test_graft_takes_one_length_and_another_direction(backend):
    start = doubles()
    rule = rules.graft(rules.adam, rules.nadam)
    ours = symstep.Optimizer(
        clones(start), rule, lr=0.1, direction_betas=(0.5, 0.6), backend=backend
    )
    size, direction = (
        torch.optim.Adam(clones(start), 0.1),
        torch.optim.NAdam(clones(start), betas=(0.5, 0.6)),
    )
    for _ in range(3):
        before = [clones(params_of(optimizer)) for optimizer in (ours, size, direction)]
        run(ours, size, direction)
    moves = [
        [p - q for p, q in zip(params_of(o), b, strict=True)]
        for o, b in zip((ours, size, direction), before, strict=True)
    ]
    for mine, length, heading in zip(*moves, strict=True):
        torch.testing.assert_close(mine, length.norm() * heading / heading.norm())
    assert {"exp_avg", "direction_exp_avg", "mu_product"} <= ours.state[params_of(ours)[0]].keys()


def test_an_average_follows_the_final_weights_and_clashing_names_get_a_prefix():
    p = torch.zeros(1)
    p.grad = torch.ones(1)
    rule = rules.ema(rules.lookahead(rules.ema(rules.sgd)))
    optimizer = symstep.Optimizer(
        [p], rule, lr=8, sync_period=1, ema_decay=0.5, outer_ema_decay=0.75
    )
    optimizer.step()
    assert [p.item(), *(optimizer.state[p][key].item() for key in ("ema", "outer_ema"))] == [
        -4,
        -2,
        -1,
    ]
    with optimizer.view("outer_ema"):
        assert p.item() == -1


def test_a_wrapper_does_not_capture_the_state_of_a_users_rule():
    @symstep.rule
    def mine(w, g, s):
        s.clip = s.clip + 1
        return w - s.clip * g

    p = torch.zeros(1)
    p.grad = torch.ones(1)
    symstep.Optimizer([p], rules.clipped(mine), max_norm=5).step()
    assert p.item() == -1
    with pytest.raises(RuleError, match="'mine' returns a bare weight"):
        symstep.Optimizer([p.requires_grad_()], rules.cautious(mine))


def test_muon_beside_adamw_is_clipped_by_one_norm(backend):
    def groups(params, wrap):
        return [
            {"params": params[1:], "rule": wrap(rules.muon), "precision": None},
            {"params": params[:1]},
        ]

    params = doubles()
    ours = symstep.Optimizer(
        groups(params, rules.clipped), rules.clipped(rules.adamw), eps=0.01, backend=backend
    )
    plain = symstep.Optimizer(
        groups(clones(params), lambda r: r), rules.adamw, eps=0.01, backend=backend
    )
    for scale in (1, 5):
        give_gradients(params_of(ours), params_of(plain), scale=scale)
        torch.nn.utils.clip_grad_norm_(params_of(plain), 1.0)
        ours.step(), plain.step()
    assert_near(ours, plain, 1e-12)


def test_graft_climbs_when_asked_to_maximize():
    p = torch.zeros(1)
    p.grad = torch.ones(1)
    symstep.Optimizer(
        [p], rules.graft(rules.sgd, rules.lion), lr=1, maximize=True, backend="torch"
    ).step()
    assert p.item() == 1
