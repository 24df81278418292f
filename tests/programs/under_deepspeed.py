"""Train, save and resume under DeepSpeed on two CPU ranks. Usage: under_deepspeed.py FOLDER"""

import os
import sys

os.environ["DS_ACCELERATOR"] = "cpu"

import deepspeed
import pytest
import torch
import torch.distributed as dist

import symstep
from symstep import RuleError, rules

FOLDER = sys.argv[1]


def engine_for(stage, build):
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Linear(9, 7), torch.nn.Tanh(), torch.nn.Linear(7, 2))
    matrices, vectors = ([p for p in model.parameters() if p.ndim == n] for n in (2, 1))
    optimizer = build([{"params": matrices}, {"params": vectors, "weight_decay": 0}], lr=0.05)
    config = {
        "train_micro_batch_size_per_gpu": 3,
        "zero_optimization": {"stage": stage, "reduce_bucket_size": 1000},
        "zero_allow_untested_optimizer": True,
    }
    return deepspeed.initialize(model=model, optimizer=optimizer, config=config)[0]


def losses(engine, steps):
    found = []
    for step in steps:
        x = torch.randn(2, 3, 9, generator=torch.Generator().manual_seed(step))
        engine.backward(loss := engine(x[dist.get_rank()]).square().mean())
        engine.step()
        found.append(loss.item())
    return found


def held(engine):
    return [entry["exp_avg"].shape for entry in engine.basic_optimizer.state.values()]


def main(rank):
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE="2")
    store = dist.FileStore(f"{FOLDER}/store", 2)
    dist.init_process_group("gloo", store=store, rank=rank, world_size=2)
    # It would compile an extension for shared memory, which nothing here needs.
    deepspeed.comm.torch.build_shm_op = lambda: None
    for stage in (1, 2, 3):
        expected = losses(theirs := engine_for(stage, torch.optim.AdamW), range(6))
        found = losses(ours := engine_for(stage, symstep.optim.AdamW), range(3))
        ours.save_checkpoint(f"{FOLDER}/{stage}")
        resumed = engine_for(stage, symstep.optim.AdamW)
        resumed.load_checkpoint(f"{FOLDER}/{stage}")
        later = losses(ours, range(3, 6))
        assert losses(resumed, range(3, 6)) == later
        assert found + later == pytest.approx(expected, rel=1e-4)
        assert held(ours) == held(resumed) == held(theirs)
        for rule in (rules.lamb, rules.clipped(rules.adamw), rules.schedule_free_adamw):
            engine = engine_for(
                stage, lambda groups, r=rule, **k: symstep.Optimizer(groups, r, **k)
            )
            with pytest.raises(RuleError, match="flat partitions"):
                losses(engine, range(1))
    dist.destroy_process_group()


torch.set_num_threads(1)
torch.multiprocessing.start_processes(main, nprocs=2, start_method="fork")
