"""Take a few steps with an exported file. As a script it does so under Triton's interpreter."""

import sys
from collections.abc import Iterator
from copy import deepcopy
from pathlib import Path
from typing import Any

import torch

STEPS = 2
"""One that starts the state, and one that reads it."""


def load(file: Path) -> dict[str, Any]:
    scope: dict[str, Any] = {"__name__": __name__}
    exec(compile(file.read_bytes(), file, "exec"), scope)
    return scope


def random_tensors(trial: dict[str, Any], step: int) -> list[torch.Tensor]:
    """The gradients of a step. Those of step 0 are the first weights."""
    generator = torch.Generator().manual_seed(step)
    draws = (torch.randn(shape, generator=generator, device="cpu") for shape in trial["shapes"])
    return [x.to(trial["device"], getattr(torch, trial["dtype"])) for x in draws]


def take_steps(exported: Any, trial: dict[str, Any]) -> Iterator[Any]:
    """The weights and the state after each step, and then each view. An error ends it, as text."""
    params = random_tensors(trial, 0)
    try:
        optimizer = exported(params, **trial["settings"])
        for step in range(1, STEPS + 1):
            for param, gradient in zip(params, random_tensors(trial, step), strict=True):
                param.grad = gradient
            optimizer.step(**trial["inputs"])
            yield [(param.clone(), deepcopy(optimizer.state[param])) for param in params]
        for name in trial["views"]:
            with optimizer.view(name):
                viewed: Any = [(param.clone(), {}) for param in params]
            yield viewed
    except Exception as error:
        yield f"{type(error).__name__}: {error}"


if __name__ == "__main__":
    file, title, data_file = sys.argv[1:]
    exported = load(Path(file))[title]
    torch.save([list(take_steps(exported, trial)) for trial in torch.load(data_file)], data_file)
