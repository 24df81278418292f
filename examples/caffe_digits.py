"""Train a digit classifier from a Caffe solver file. Run again with --resume after killing it.

The data are the UCI optical digits of Alpaydin and Kaynak, as scikit-learn ships them.
"""

import argparse
from pathlib import Path

import torch
from sklearn.datasets import load_digits
from torch import nn

from symstep import caffe

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("solver", nargs="?", default=Path(__file__).with_name("digits_solver.prototxt"))
parser.add_argument("--resume", action="store_true")
options = parser.parse_args()

torch.manual_seed(0)
model = nn.Sequential(
    *(nn.Conv2d(1, 16, 3, padding=1), nn.ReLU(), nn.Conv2d(16, 32, 3), nn.ReLU(), nn.MaxPool2d(2)),
    *(nn.Flatten(), nn.Dropout(0.3), nn.Linear(288, 10)),
)
groups = [
    {"params": [p for p in model.parameters() if p.ndim > 1]},
    {"params": [p for p in model.parameters() if p.ndim == 1], "lr_mult": 2, "decay_mult": 0},
]
solver = caffe.Solver(groups, caffe.read_solver(options.solver))

digits = load_digits()
images = torch.tensor(digits.images[:, None] / 16, dtype=torch.float32, device=solver.device)
labels = torch.tensor(digits.target, device=solver.device)
TRAINING = 1400


def loss(batch: int) -> torch.Tensor:
    chosen = torch.randint(TRAINING, (64,))
    return nn.functional.cross_entropy(model(images[chosen]), labels[chosen])


def test(batch: int) -> dict[str, torch.Tensor]:
    return {"accuracy": (model(images[TRAINING:]).argmax(1) == labels[TRAINING:]).float().mean()}


solver.solve(model, loss, test, resume=options.resume)
