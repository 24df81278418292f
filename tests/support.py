import io
import os
import subprocess
import sys
from pathlib import Path

import torch

ROOT = Path(__file__).parent.parent

# A scalar, an empty tensor, a part of a vector, and more than one Triton block with a tail.
RAGGED = [(), (0, 3), (7,), (3, 5), (33, 67)]
SHAPE = (4, 9, 6, 5)
LAYOUTS = {
    "contiguous": lambda x: x.contiguous(),
    "channels_last": lambda x: x.contiguous(memory_format=torch.channels_last),
    "reversed": lambda x: x.permute(3, 2, 1, 0).contiguous().permute(3, 2, 1, 0),
    "misaligned": lambda x: torch.empty(x.numel() + 1, dtype=x.dtype)[1:].view(x.shape).copy_(x),
}


def parameters(shapes=RAGGED, dtype=torch.float32):
    return [torch.randn(shape).to(dtype).requires_grad_() for shape in shapes]


def clones(params, dtype=None):
    return [p.detach().to(dtype, copy=True).requires_grad_() for p in params]


def give_gradients(*models, scale=1.0):
    """Give the same random gradient to the matching parameter of each model."""
    for twins in zip(*models, strict=True):
        grad = (torch.randn(twins[0].shape) * scale).to(twins[0].dtype)
        for twin in twins:
            twin.grad = torch.empty_like(twin).copy_(grad)


def params_of(optimizer):
    return [p for group in optimizer.param_groups for p in group["params"]]


def run(*optimizers, steps=1):
    for _ in range(steps):
        give_gradients(*map(params_of, optimizers))
        for optimizer in optimizers:
            optimizer.step()


def assert_close(actual, expected):
    """The two round in different orders: each step may add an ulp or so of a weight near 1."""
    tolerance = 1e-12 if actual[0].dtype == torch.float64 else 1e-5
    torch.testing.assert_close(actual, expected, rtol=tolerance, atol=tolerance, check_dtype=False)


def assert_same(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0, equal_nan=True)


def through_file(checkpoint):
    file = io.BytesIO()
    torch.save(checkpoint, file)
    file.seek(0)
    return torch.load(file, weights_only=True)


def snapshot(optimizer):
    state = [dict(optimizer.state.get(p, {})) for p in params_of(optimizer)]
    return through_file([[p.detach() for p in params_of(optimizer)], state])


def python(*arguments, check=True, cwd=None, **variables):
    """Run Python afresh, with Triton's compiler and not its interpreter."""
    environment = {k: v for k, v in os.environ.items() if k != "TRITON_INTERPRET"} | variables
    command = [sys.executable, *map(str, arguments)]
    done = subprocess.run(command, env=environment, cwd=cwd, capture_output=True, text=True)
    assert not check or done.returncode == 0, done.stdout + done.stderr
    return done
