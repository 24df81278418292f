"""Measurements that need a process of their own. Each prints one number."""

import sys
import tempfile
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

import symstep

from .timing import interleaved


def peak(device: str, mode: str) -> None:
    """The peak memory, in MB, of training GPT-2 small on 64 tokens."""
    import transformers

    model = transformers.GPT2LMHeadModel(transformers.GPT2Config()).to(device)
    optimizer = symstep.optim.AdamW(model.parameters(), in_backward=mode == "in_backward")
    for tokens in torch.randint(50257, (3, 1, 64), device=device):
        optimizer.zero_grad()
        model(tokens, labels=tokens).loss.backward()
        optimizer.step()
    # Not getrusage, whose peak is inherited from the parent.
    on_host = 1024 * int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0])
    print((torch.cuda.max_memory_allocated() if device == "cuda" else on_host) / 1e6)


def sharded(device: str, package: str) -> None:
    """Milliseconds for AdamW on 1000 tiny tensors under FSDP2, nearly all on the host."""
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    with tempfile.TemporaryDirectory() as folder:
        dist.init_process_group(
            store=dist.FileStore(f"{folder}/store", 1),
            rank=0,
            world_size=1,
            backend="nccl" if device == "cuda" else "gloo",
        )
        model: Any = torch.nn.Sequential(*(torch.nn.Linear(32, 32) for _ in range(500)))
        fully_shard(model, mesh=init_device_mesh(device, (1,)))
        optimizer = (symstep.optim if package == "symstep" else torch.optim).AdamW(
            model.parameters(), fused=True
        )

        def backward() -> None:
            optimizer.zero_grad()
            model(torch.randn(2, 32, device=device)).sum().backward()

        print(interleaved({"step": optimizer.step}, device, 3, backward)["step"].median)
        dist.destroy_process_group()


if __name__ == "__main__":
    {"peak": peak, "sharded": sharded}[sys.argv[1]](*sys.argv[2:])
