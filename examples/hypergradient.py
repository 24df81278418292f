"""Tune Adam's learning rate by the gradient of the final loss with respect to it.

Each trial trains a small network for a few steps, and autograd goes back through all of them.
"""

import torch
from torch import Tensor
from torch.func import functional_call, grad, grad_and_value

import symstep

INNER_STEPS, TRIALS = 12, 15

torch.manual_seed(0)
model = torch.nn.Sequential(torch.nn.Linear(2, 16), torch.nn.Tanh(), torch.nn.Linear(16, 1))
start = {name: p.detach() for name, p in model.named_parameters()}
training, held_out = torch.randn(2, 256, 2)
adam = symstep.functional(symstep.rules.adam)


def loss(weights: dict[str, Tensor], x: Tensor) -> Tensor:
    target = x[:, :1].sin() + 0.5 * x[:, 1:]
    return (functional_call(model, weights, x) - target).square().mean()


def log_loss_after_training(log_lr: Tensor) -> Tensor:
    weights, state = start, adam.init(start)
    for _ in range(INNER_STEPS):
        weights, state = adam(weights, grad(loss)(weights, training), state, lr=log_lr.exp())
    return loss(weights, held_out).log()


log_lr = torch.tensor(1e-3).log()
tuner = symstep.optim.Rprop([log_lr], lr=0.5, backend="torch")
for trial in range(TRIALS):
    log_lr.grad, log_loss = grad_and_value(log_loss_after_training)(log_lr)
    print(f"Trial {trial:2}: lr {log_lr.exp():.4f}, held-out loss {log_loss.exp():.4f}")
    tuner.step()
