"""Train under FSDP2 with a rule that has norms: torchrun --nproc-per-node 2 examples/fsdp2.py"""

import os

import torch
import torch.distributed as dist
from sympy import Max, Min, sign
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import symstep
from symstep import descend, norm, rms, rule


@rule
def relative_sign(w, g, s, *, lr=0.03, beta=0.9, max_norm=1.0):
    """Signs of the clipped momentum, in steps that are a share of each tensor's size."""
    s.clip = Min(1, max_norm / norm(g, over="model"))
    s.m = beta * s.m + (1 - beta) * s.clip * g
    return descend(lr * Max(rms(w), 0.01) * sign(s.m))


def main():
    device = "cuda" if torch.cuda.is_available() else "cpu"
    mesh = init_device_mesh(device, (int(os.environ["WORLD_SIZE"]),))
    torch.manual_seed(0)
    teacher = torch.nn.Linear(32, 4, device=device).requires_grad_(False)
    layers = torch.nn.Linear(32, 128), torch.nn.GELU(), torch.nn.Linear(128, 4)
    model = fully_shard(torch.nn.Sequential(*layers), mesh=mesh)
    optimizer = symstep.Optimizer(model.parameters(), relative_sign)

    torch.manual_seed(1 + dist.get_rank())
    for step in range(61):
        x = torch.randn(64, 32, device=device)
        loss = torch.nn.functional.mse_loss(model(x), teacher(x))
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        if step % 10 == 0 and dist.get_rank() == 0:
            print(f"step {step:2}, loss {loss.item():.4f}")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
