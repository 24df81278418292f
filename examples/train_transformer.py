"""Define a new optimizer, look at its kernel, and train a small transformer with it."""

import argparse
import copy
import statistics
import time
from collections.abc import Iterable
from pydoc_data.topics import topics

import torch
from rich.console import Console
from rich.progress import Progress, TextColumn
from rich.syntax import Syntax
from sympy import atan2, sqrt
from torch import nn

import symstep
from symstep import descend, mean, rule, where

CONTEXT, WIDTH, LAYERS, BATCH = 64, 128, 4, 16


@rule
def careful(w, g, s, *, lr=4e-3, betas=(0.9, 0.99), weight_decay=0.01):
    """Adam with no epsilon, stepping only where momentum and gradient agree."""
    beta1, beta2 = betas
    s.m = beta1 * s.m + (1 - beta1) * g
    s.v = beta2 * s.v + (1 - beta2) * g**2
    s.u = atan2(s.m / (1 - beta1**s.t), sqrt(s.v / (1 - beta2**s.t)))
    s.agrees = where(s.m * g > 0, 1, 0)
    return descend(lr * s.u * s.agrees / (mean(s.agrees) + 0.01), lr * weight_decay * w)


class CarefulInPlainTorch(torch.optim.Optimizer):
    """The same rule, as one would write it without symstep."""

    def __init__(self, params: Iterable[nn.Parameter]) -> None:
        super().__init__(params, careful.defaults)

    @torch.no_grad()
    def step(self) -> None:
        for group in self.param_groups:
            lr, (beta1, beta2) = group["lr"], group["betas"]
            for w in group["params"]:
                g, state = w.grad, self.state[w]
                if not state:
                    state.update(t=0, m=torch.zeros_like(w), v=torch.zeros_like(w))
                t = state["t"] = state["t"] + 1
                m = state["m"].mul_(beta1).add_(g, alpha=1 - beta1)
                v = state["v"].mul_(beta2).addcmul_(g, g, value=1 - beta2)
                u = torch.atan2(m / (1 - beta1**t), (v / (1 - beta2**t)).sqrt_())
                agrees = (m * g > 0).float()
                w.mul_(1 - lr * group["weight_decay"])
                w.addcmul_(u, agrees.div_(agrees.mean() + 0.01), value=-lr)


class Transformer(nn.Module):
    """Predicts the next byte."""

    def __init__(self) -> None:
        super().__init__()
        self.bytes = nn.Embedding(256, WIDTH)
        self.positions = nn.Parameter(torch.randn(CONTEXT, WIDTH))
        self.layers = nn.ModuleList(
            nn.TransformerEncoderLayer(WIDTH, 4, 4 * WIDTH, 0.0, batch_first=True, norm_first=True)
            for _ in range(LAYERS)
        )
        self.head = nn.Sequential(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 256))

    def forward(self, text: torch.Tensor) -> torch.Tensor:
        x = self.bytes(text) + self.positions
        mask = nn.Transformer.generate_square_subsequent_mask(CONTEXT, text.device)
        for layer in self.layers:
            x = layer(x, mask, is_causal=True)
        return self.head(x)


def backward_on_a_batch(model: nn.Module, corpus: torch.Tensor) -> float:
    starts = torch.randint(len(corpus) - CONTEXT, (BATCH, 1))
    batch = corpus[starts + torch.arange(CONTEXT + 1)]
    loss = nn.functional.cross_entropy(model(batch[:, :-1]).flatten(0, 1), batch[:, 1:].flatten())
    model.zero_grad()
    loss.backward()
    return loss.item()


def timed_step(optimizer: torch.optim.Optimizer) -> float:
    wait = torch.cuda.synchronize if torch.cuda.is_available() else lambda: None
    wait()
    start = time.perf_counter()
    optimizer.step()
    wait()
    return time.perf_counter() - start


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=200)
    steps = max(2, parser.parse_args().steps)
    console = Console(highlight=False)
    console.rule("The rule, as a Triton kernel")
    console.print(Syntax(symstep.generate(careful), "python", theme="ansi_dark"), soft_wrap=True)

    device = "cuda" if torch.cuda.is_available() else "cpu"
    console.rule(f"Training on Python's manual, with {'Triton' if device == 'cuda' else 'Numba'}")
    torch.manual_seed(0)
    corpus = torch.tensor(list("".join(topics.values()).encode()), device=device)
    model = Transformer().to(device)
    shadow = copy.deepcopy(model)
    optimizer = symstep.Optimizer(model.parameters(), careful, flatten=True)
    plain = CarefulInPlainTorch(shadow.parameters())

    losses, fused_times, plain_times = [], [], []
    columns = *Progress.get_default_columns(), TextColumn("loss {task.fields[loss]:.3f}")
    with Progress(*columns, console=console) as progress:
        task = progress.add_task("Training", total=steps, loss=float("nan"))
        for step in range(1, steps + 1):
            losses.append(backward_on_a_batch(model, corpus))
            fused_times.append(timed_step(optimizer))
            # The shadow gets the same gradients, so it should end with the same weights.
            for weight, twin in zip(model.parameters(), shadow.parameters(), strict=True):
                twin.grad = weight.grad
            plain_times.append(timed_step(plain))
            progress.update(task, advance=1, loss=losses[-1])
            if step == 1 or step % 25 == 0:
                console.print(f"step {step:4}  loss {losses[-1]:.3f}")

    pairs = zip(model.parameters(), shadow.parameters(), strict=True)
    difference = max((weight - twin).abs().max().item() for weight, twin in pairs)
    fused, eager = (1e3 * statistics.median(times[1:]) for times in (fused_times, plain_times))
    console.print(f"Loss: {losses[0]:.2f} -> {losses[-1]:.2f}")
    console.print(
        f"Step: symstep {fused:.2f} ms, plain PyTorch {eager:.2f} ms ({eager / fused:.1f}x)"
    )
    console.print(f"Largest difference between their weights: {difference:.1e}")


if __name__ == "__main__":
    main()
