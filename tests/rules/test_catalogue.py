"""Today's optimizers and the wrappers, against implementations that others wrote."""

import importlib

import numpy as np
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


TWINS = "SGD ASGD Adam AdamW Adamax NAdam RAdam Adagrad Adadelta RMSprop Rprop"
EVERY_CASE = [
    *CASES,
    *((twin.lower(), {"lr": 0.01}, f"torch.optim.{twin}", {}) for twin in TWINS.split()),
    ("lion", DECAY, "timm.optim.Lion", {}),
    ("lamb", DECAY, "timm.optim.Lamb", {"always_adapt": True, "max_grad_norm": None}),
    ("lars", DECAY | {"momentum": 0.9}, "timm.optim.Lars", {"always_adapt": True}),
    ("schedule_free_sgd", DECAY, "schedulefree.SGDScheduleFree", {}),
    ("schedule_free_adamw", DECAY, "schedulefree.AdamWScheduleFree", {}),
    (
        "soap",
        {"precondition_frequency": 3, "max_precondition_dim": 7},
        "pytorch_optimizer.SOAP",
        {},
    ),
]
WITH_EPS = [case for case in EVERY_CASE if "eps" in rules.CATALOGUE[case[0]].keywords]


def pair(name, settings, path, extra):
    params = doubles([(7,), (6, 35)] if name == "soap" else MIXED)
    theirs = named(path)(clones(params), **settings | extra)
    getattr(theirs, "train", lambda: None)()
    return symstep.Optimizer(params, rules.CATALOGUE[name], backend="torch", **settings), theirs


@pytest.mark.parametrize(
    ("name", "settings", "path", "extra"), WITH_EPS, ids=[c[0] for c in WITH_EPS]
)
def test_eps_stands_where_its_reference_has_it(name, settings, path, extra):
    """It is as large as the gradients, and a second run shows that a tenth less is noticed."""
    eps = np.array((2.0, 2.0) if name == "adafactor" else 2.0)
    ours, theirs = pair(name, settings | {"eps": eps.tolist()}, path, extra)
    off = symstep.Optimizer(
        clones(params_of(ours)),
        rules.CATALOGUE[name],
        backend="torch",
        **settings | {"eps": (0.9 * eps).tolist()},
    )
    descend_a_bowl(ours, theirs, off, steps=8)
    assert_near(ours, theirs)
    with pytest.raises(AssertionError):
        assert_near(off, theirs)


@pytest.mark.parametrize(
    ("name", "settings", "path", "extra"), EVERY_CASE, ids=[c[0] for c in EVERY_CASE]
)
def test_a_warm_up_from_zero_and_a_pause_follow_the_reference(name, settings, path, extra):
    ours, theirs = pair(name, settings, path, extra)
    rate = ours.param_groups[0]["lr"]
    for share in (0, 0, 0.5, 1, 1, 1, 0, 1, 1):
        ours.param_groups[0]["lr"] = theirs.param_groups[0]["lr"] = share * rate
        if name == "madgrad" and not share:  # timm's adds eps even to a rate of 0.
            theirs.param_groups[0]["lr"] = -theirs.defaults["eps"]
        descend_a_bowl(ours, theirs, steps=1)
    assert_near(ours, theirs)


def test_prodigy_leaves_a_resting_group_out_of_its_estimate(backend):
    def groups(params):
        return [{"params": params[:1], "lr": 0.0}, {"params": params[1:]}]

    params = doubles()
    ours = symstep.Optimizer(groups(params), rules.prodigy, d0=1e-3, backend=backend)
    theirs = named("prodigyopt.Prodigy")(groups(clones(params)), d0=1e-3)
    for rate in (0.0, 1.0):
        ours.param_groups[0]["lr"] = theirs.param_groups[0]["lr"] = rate
        descend_a_bowl(ours, theirs, steps=4)
    assert_near(ours, theirs)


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


@pytest.mark.parametrize(
    "settings", [{}, {"nesterov": False, "adjust_lr_fn": "match_rms_adamw", "eps": 1e3}]
)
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


@pytest.mark.parametrize("eps", [1e-10, 0.3])
def test_normuon_follows_its_reference(eps, backend):
    start = parameters([(16, 40), (40, 4, 2, 2)])
    groups = [{"params": clones(start), "use_muon": True}]
    theirs = named("pytorch_optimizer.NorMuon")(groups, lr=0.02, eps=eps, update_scale="match_rms")
    ours = symstep.Optimizer(clones(start), rules.normuon, lr=0.02, eps=eps, backend=backend)
    run(ours, theirs, steps=5)
    assert_moved_alike(ours, theirs, start)


MATRIX_RULES = [
    (rules.muon, {"precision": None}),
    (rules.normuon, {"precision": None}),
    (rules.soap, {"precondition_frequency": 2, "max_precondition_dim": 4}),
]


@pytest.mark.parametrize(("rule", "settings"), MATRIX_RULES, ids=["muon", "normuon", "soap"])
def test_three_axes_are_what_the_user_says_and_else_refused(rule, settings, backend):
    stacks, filters = doubles([(3, 4, 6), (3, 4, 6), (2, 6, 4), (2, 4, 4)]), doubles([(4, 2, 3)])
    for word, message in ((None, r'"stack".*"filter".*\[3, 4, 6\]'), ("experts", "got 'experts'")):
        with pytest.raises(RuleError, match=message):
            run(symstep.Optimizer(stacks, rule, three_axes=word))

    def as_matrices(tensors):
        return [matrix for stack in tensors[:-1] for matrix in stack] + [tensors[-1].flatten(1)]

    groups = [{"params": stacks}, {"params": filters, "three_axes": "filter"}]
    ours = symstep.Optimizer(groups, rule, three_axes="stack", backend=backend, **settings)
    apart = symstep.Optimizer(
        clones(as_matrices(params_of(ours))), rule, backend="torch", **settings
    )
    for _ in range(4):
        give_gradients(params_of(ours))
        stacks[0].grad[0] *= 100  # One busy expert must not shrink the others' steps.
        for p, gradient in zip(
            params_of(apart), as_matrices([p.grad for p in params_of(ours)]), strict=True
        ):
            p.grad = gradient
        ours.step(), apart.step()
    torch.testing.assert_close(as_matrices(params_of(ours)), params_of(apart), rtol=0, atol=1e-10)


def test_the_muon_class_steps_each_expert_as_torch_does():
    (stack,) = start = parameters([(3, 16, 40)])
    ours = symstep.optim.Muon(clones(start), lr=0.1, three_axes="stack", backend="torch")
    theirs = torch.optim.Muon(clones(stack), lr=0.1)
    give_gradients(params_of(ours))
    for p, gradient in zip(params_of(theirs), params_of(ours)[0].grad, strict=True):
        p.grad = gradient.clone()
    ours.step(), theirs.step()
    expected = torch.stack(params_of(theirs))
    assert (params_of(ours)[0] - expected).norm() < 0.03 * (expected - stack).norm()


def test_a_checkpoint_from_before_three_axes_takes_the_optimizers_word():
    first = symstep.optim.Muon(parameters([(4, 2, 3)]), three_axes="filter", backend="torch")
    run(first)
    checkpoint = through_file(first.state_dict())
    del checkpoint["param_groups"][0]["three_axes"]
    second = symstep.optim.Muon(clones(params_of(first)), three_axes="filter", backend="torch")
    second.load_state_dict(checkpoint)
    run(first, second)
    assert_same(snapshot(second), snapshot(first))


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
