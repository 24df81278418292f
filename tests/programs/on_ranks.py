"""Run functions from below on forked ranks over gloo. Usage: on_ranks.py RANKS FOLDER CASE..."""

import copy
import sys
from datetime import timedelta
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_state_dict, set_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

import symstep
from symstep import RuleError, rules

sys.path.insert(0, str(Path(__file__).parent.parent))
from support import assert_close, assert_same, parameters

RANKS, FOLDER = int(sys.argv[1]), Path(sys.argv[2])
SMALLEST = {"state_format": "int8", "weight_format": "split8"}


def whole(x):
    return x.full_tensor() if isinstance(x, DTensor) else x


def network(dtype=torch.float64):
    """On three ranks, some shards are uneven and some empty."""
    torch.manual_seed(0)
    layers = torch.nn.Linear(40, 34), torch.nn.Tanh(), torch.nn.Linear(34, 2)
    return torch.nn.Sequential(*layers).to(dtype)


def train(model, optimizer, steps, own=True):
    """Each rank takes its own rows of a batch, unless it stands for a single process."""
    for step in steps:
        x = torch.randn(RANKS, 3, 40, generator=torch.Generator().manual_seed(step))
        optimizer.zero_grad()
        x = (x[dist.get_rank()] if own else x).to(next(model.parameters()).dtype)
        model(x).square().mean().backward()
        optimizer.step()


def assert_replicated(tensors):
    for tensor in tensors:
        copies = [torch.empty_like(tensor) for _ in range(RANKS)]
        dist.all_gather(copies, tensor.detach())
        assert_same(copies, [tensor] * RANKS)


def assert_trains_as_one_process(model, optimizer, rule, **settings):
    alone = network()
    train(model, optimizer, range(3))
    train(
        alone,
        symstep.Optimizer(alone.parameters(), rule, backend="torch", seed=0, **settings),
        range(3),
        False,
    )
    assert_close([whole(p) for p in model.parameters()], list(alone.parameters()))


def ddp():
    for as_view in (False, True):
        model = torch.nn.parallel.DistributedDataParallel(
            network(), gradient_as_bucket_view=as_view
        )
        rule = rules.clipped(rules.lamb)
        assert_trains_as_one_process(model, symstep.Optimizer(model.parameters(), rule), rule)
    model = torch.nn.parallel.DistributedDataParallel(network(torch.bfloat16))
    torch.manual_seed(dist.get_rank())
    train(model, symstep.optim.AdamW(model.parameters(), backend="torch", **SMALLEST), range(3))
    assert_replicated(model.parameters())
    with pytest.raises(ValueError, match="other ranks"):
        symstep.optim.AdamW(model.parameters(), in_backward=True)


def seeds():
    def step(rule, *params):
        for p in params:
            p.grad = torch.ones_like(p)
        (optimizer := symstep.Optimizer(params, rule, lr=1e-3, backend="torch")).step()
        return optimizer

    torch.manual_seed(dist.get_rank())
    shared, own = torch.randn(1024).bfloat16(), torch.randn(8).bfloat16()
    if not dist.get_rank():
        step(rules.sgd, own.clone(), shared.clone())
    optimizer = step(rules.sgld, own, shared)
    shared.fill_(1.5)  # The replicas begin only here.
    optimizer.step()
    assert_replicated([shared])
    shared.fill_(1.5)
    for _ in range(100):
        step(rules.sgd, own, shared)
    assert_replicated([shared])
    assert (shared.float() - 1.4).square().mean().sqrt() < 0.032  # Unbiased, it is 0.026.


def zero():
    def build(model, rule, **settings):
        return ZeroRedundancyOptimizer(
            model.parameters(), symstep.Optimizer, rule=rule, backend="torch", seed=0, **settings
        )

    for rule, as_view in ((rules.lamb, False), (rules.sgld, True)):
        model = torch.nn.parallel.DistributedDataParallel(network())
        optimizer = build(model, rule, parameters_as_bucket_view=as_view)
        assert_trains_as_one_process(model, optimizer, rule)
    models = [torch.nn.parallel.DistributedDataParallel(network()) for _ in range(2)]
    first, second = (build(model, rules.nadam) for model in models)
    train(models[0], first, range(2))
    first.consolidate_state_dict()
    dist.broadcast_object_list(saved := [None if dist.get_rank() else first.state_dict()])
    models[1].load_state_dict(models[0].state_dict())
    second.load_state_dict(copy.deepcopy(saved[0]))
    train(models[0], first, range(2)), train(models[1], second, range(2))
    assert_same(*(list(model.parameters()) for model in models))
    with pytest.raises(RuleError, match="ZeroRedundancyOptimizer shows each rank only some"):
        build(models[0], rules.clipped(rules.sgd))
    with pytest.raises(ValueError, match="only this rank's part"):
        build(models[0], rules.schedule_free_sgd).optim.eval()


def torchs_checkpoint():
    theirs, ours = sharded_network(), sharded_network()
    train(theirs, reference := torch.optim.AdamW(theirs.parameters()), range(2))
    dcp.save(both(theirs, reference), checkpoint_id=FOLDER / "torch")
    optimizer = symstep.optim.AdamW(ours.parameters(), backend="torch")
    load(ours, optimizer, "torch", dcp.DefaultLoadPlanner(allow_partial_load=True))
    assert_close(*map(steps_on_given_gradients, (ours, theirs), (optimizer, reference)))


def fsdp1():
    for use_orig_params in (False, True):
        model = FullyShardedDataParallel(
            network(), device_id=torch.device("cpu"), use_orig_params=use_orig_params
        )
        with pytest.raises(RuleError, match="FSDP1"):
            symstep.optim.LAMB(model.parameters())
        train(model, symstep.optim.AdamW(model.parameters(), backend="torch"), range(3))
        train(alone := network(), torch.optim.AdamW(alone.parameters()), range(3), False)
        with FullyShardedDataParallel.summon_full_params(model):
            assert_close(list(model.parameters()), list(alone.parameters()))


def sharded_network(dtype=torch.float64):
    return fully_shard(network(dtype), mesh=init_device_mesh("cpu", (RANKS,)))


def fsdp2():
    for rule, backend in (
        (rules.ema(rules.clipped(rules.lamb)), "numba"),
        (rules.prodigy, "torch"),
    ):
        model = sharded_network()
        optimizer = symstep.Optimizer(model.parameters(), rule, backend=backend)
        assert_trains_as_one_process(model, optimizer, rule)
    with pytest.raises(ValueError, match="DTensor"):
        symstep.optim.AdamW(model.parameters(), flatten=True)


def views_under_fsdp2():
    def build(model):
        return model, symstep.Optimizer(
            model.parameters(), rules.schedule_free_sgd, lr=0.1, backend="torch"
        )

    pairs = build(sharded_network()), build(network())
    for (model, optimizer), own in zip(pairs, (True, False), strict=True):
        for _ in range(2):
            train(model, optimizer, range(2), own)
            with optimizer.view("eval"), torch.no_grad():
                model(torch.ones(40).double())
    expected = list(pairs[1][0].parameters())
    assert_close([whole(p) for p in pairs[0][0].parameters()], expected)
    pairs[0][1].eval()
    dcp.save(both(*pairs[0]), checkpoint_id=FOLDER / "view")
    model, optimizer = build(sharded_network())
    with pytest.raises(ValueError, match="Enter that view"):
        load(model, optimizer, "view")
    optimizer.eval()
    load(model, optimizer, "view")
    optimizer.train()
    assert_close([whole(p) for p in model.parameters()], expected)
    optimizer.eval()
    if not dist.get_rank():  # The other ranks must come to the same decision.
        model[0].weight._local_tensor.data.add_(1)
    edited = whole(model[0].weight)
    optimizer.train(), optimizer.eval()
    assert_close([whole(model[0].weight)], [edited])


def whole_and_flattened_state_dicts():
    for options in ({"full_state_dict": True}, {"flatten_optimizer_state_dict": True}):
        models = [sharded_network(torch.bfloat16) for _ in range(2)]
        settings = {"momentum": 0.9, "state_format": "int8", "weight_format": "split16"}
        first, second = (
            symstep.optim.SGD(m.parameters(), backend="torch", **settings) for m in models
        )
        train(models[0], first, range(2))
        options = StateDictOptions(**options)
        weights, state = copy.deepcopy(get_state_dict(models[0], first, options=options))
        set_state_dict(
            models[1], second, model_state_dict=weights, optim_state_dict=state, options=options
        )
        assert_same(*map(steps_on_given_gradients, models, (first, second)))


def fsdp2_over_tensor_parallel():
    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("data", "tensor"))
    model, alone = network(), network()
    parallelize_module(model, mesh["tensor"], {"0": ColwiseParallel(), "2": RowwiseParallel()})
    fully_shard(model, mesh=mesh["data"])
    for net in (model, alone):
        train(
            net,
            symstep.Optimizer(
                net.parameters(), rules.graft(rules.adafactor, rules.sgld), backend="torch", seed=0
            ),
            range(3),
            False,
        )
    assert_close([whole(p) for p in model.parameters()], list(alone.parameters()))


def compare_on_mesh(
    mesh, placements, rule, shapes, dtype=torch.float64, check=assert_close, **settings
):
    def placed(x):
        return distribute_tensor(x.detach().clone(), mesh, placements, src_data_rank=None)

    torch.manual_seed(0)
    plain = parameters(shapes, dtype)
    sharded = [torch.nn.Parameter(placed(p)) for p in plain]
    settings = {"backend": "torch", "seed": 0} | settings
    ours, alone = (symstep.Optimizer(params, rule, **settings) for params in (sharded, plain))
    for step in range(3):
        for p, q in zip(sharded, plain, strict=True):
            q.grad = None if step == 1 and q is plain[0] else torch.randn_like(q)
            p.grad = None if q.grad is None else placed(q.grad)
        ours.step(), alone.step()
    check([whole(p) for p in sharded], plain)
    for p, q in zip(sharded, plain, strict=True):
        for key in ours.state[p].keys() & alone.state[q].keys():
            check([whole(ours.state[p][key])], [alone.state[q][key]])
    return ours


def meshes():
    line, square = init_device_mesh("cpu", (4,)), init_device_mesh("cpu", (2, 2))
    shapes = [(9, 40), (9, 40), (1, 33), (5, 2, 3)]
    for mesh, placements in (
        (line, [Shard(0)]),
        (line, [Shard(1)]),
        (line, [Replicate()]),
        (square, [Replicate(), Shard(0)]),
        (square, [Shard(1), Shard(0)]),
    ):
        for rule in (rules.clipped(rules.adafactor), rules.sm3):
            compare_on_mesh(mesh, placements, rule, shapes)
        stacked = {"precision": None, "ns_steps": 1, "three_axes": "stack"}
        compare_on_mesh(mesh, placements, rules.normuon, [*shapes, (5, 2, 3, 1)], **stacked)
        compare_on_mesh(mesh, placements, rules.sgld, shapes, torch.bfloat16, assert_same)
    compare_on_mesh(line, [Shard(0)], rules.soap, [(6, 6)], precondition_frequency=2, eps=0.1)


def fused_back_ends():
    mesh = init_device_mesh("cpu", (RANKS,))
    for backend in ("numba", "triton"):
        compare_on_mesh(mesh, [Shard(0)], rules.adafactor, [(35, 40), (2, 40)], backend=backend)
        shapes, options = [(7, 70), (2, 70)], {"backend": backend, **SMALLEST}
        compare_on_mesh(
            mesh, [Shard(0)], rules.adamw, shapes, torch.bfloat16, assert_same, **options
        )
    compare_on_mesh(
        mesh, [Shard(1)], rules.sgd, [(7, 4)], torch.bfloat16, assert_same, backend="numba", lr=0.1
    )


def collectives_are_batched():
    mesh = init_device_mesh("cpu", (RANKS,))
    shapes = [(n + 1, 40) for n in range(12)] + [(9,)]
    for rule, expected in ((rules.adamw, 0), (rules.clipped(rules.lamb), 2)):
        optimizer = compare_on_mesh(mesh, [Shard(0)], rule, shapes)
        with mock.patch.object(dist, "all_reduce", wraps=dist.all_reduce) as spy:
            optimizer.step()
        assert spy.call_count == expected


def one_ranks_nan_stops_all_and_partial_gradients_are_summed():
    mesh = init_device_mesh("cpu", (RANKS,))
    p = torch.nn.Parameter(distribute_tensor(torch.zeros(7), mesh, [Shard(0)]))
    optimizer = symstep.optim.SGD([p], lr=1, skip_nonfinite=True, backend="torch")
    p.grad = torch.ones_like(p)
    p.grad.to_local()[0] = torch.nan if dist.get_rank() == 1 else 1
    optimizer.step()
    p.grad = DTensor.from_local(torch.ones(7), mesh, [Partial()])
    optimizer.step()
    assert_same(
        [whole(p), optimizer.state_dict()["state"][0]["step"].item()],
        [torch.full((7,), -1.0 * RANKS), 1.0],
    )


CHECKPOINTED = {
    "compact": lambda params: symstep.optim.AdamW(params, backend="torch", **SMALLEST),
    "factored": lambda params: symstep.Optimizer(
        params, rules.ema(rules.adafactor), backend="torch"
    ),
    "momentum": lambda params: symstep.optim.SGD(params, momentum=0.9, backend="torch"),
}


def checkpointed(name):
    model = sharded_network(torch.bfloat16) if RANKS > 1 else network(torch.bfloat16)
    return model, CHECKPOINTED[name](model.parameters())


def steps_on_given_gradients(model, optimizer):
    torch.manual_seed(1)
    for _ in range(2):
        for p in model.parameters():
            grad = torch.randn(p.shape).to(p.dtype)
            p.grad = distribute_tensor(grad, p.device_mesh, p.placements) if RANKS > 1 else grad
        optimizer.step()
    return [whole(p).detach() for p in model.parameters()]


def save():
    for name in CHECKPOINTED:
        model, optimizer = checkpointed(name)
        train(model, optimizer, range(3))
        dcp.save(both(model, optimizer), checkpoint_id=FOLDER / name)
        expected = steps_on_given_gradients(model, optimizer)
        if not dist.get_rank():
            torch.save(expected, FOLDER / f"{name}.pt")


def both(model, optimizer):
    return dict(zip(("model", "optimizer"), get_state_dict(model, optimizer), strict=True))


def load(model, optimizer, name, planner=None):
    saved = both(model, optimizer)
    dcp.load(saved, checkpoint_id=FOLDER / name, planner=planner)
    set_state_dict(
        model, optimizer, model_state_dict=saved["model"], optim_state_dict=saved["optimizer"]
    )


def resume():
    for name in CHECKPOINTED:
        model, optimizer = checkpointed(name)
        load(model, optimizer, name)
        assert_same(steps_on_given_gradients(model, optimizer), torch.load(FOLDER / f"{name}.pt"))


def main(rank):
    store = dist.FileStore(str(FOLDER / f"store of {RANKS}"), RANKS)
    dist.init_process_group(
        "gloo", store=store, rank=rank, world_size=RANKS, timeout=timedelta(seconds=120)
    )
    for case in sys.argv[3:]:
        globals()[case]()
    dist.barrier()
    dist.destroy_process_group()


torch.set_num_threads(1)
symstep.optim.SGD([torch.zeros(1)])  # The ranks inherit the imports.
torch.multiprocessing.start_processes(main, nprocs=RANKS, start_method="fork")
