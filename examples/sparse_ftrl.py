"""Train a sparse logistic model with FTRL-Proximal, which leaves most weights exactly zero.

The task is to tell a line of Python's manual from a line of its source, by its hashed words.
"""

import inspect
import random
import re
import zlib
from pydoc_data.topics import topics

import torch
from rich.progress import track

import symstep

FEATURES, BATCH = 2**20, 32


def examples(text: str, label: int) -> list[tuple[list[int], int]]:
    lines = (re.findall(r"\w+|\S", line) for line in sorted(set(text.splitlines())))
    hashed = ({zlib.crc32(word.encode()) % FEATURES for word in words} for words in lines)
    return [(sorted(features), label) for features in hashed if len(features) > 4]


def scores_and_labels(batch: list[tuple[list[int], int]]) -> tuple[torch.Tensor, torch.Tensor]:
    features = torch.tensor([feature for row, _ in batch for feature in row])
    starts = torch.tensor([0, *(len(row) for row, _ in batch[:-1])]).cumsum(0)
    return model(features, starts)[:, 0], torch.tensor([float(label) for _, label in batch])


source = "".join(map(inspect.getsource, (inspect, random, re, torch.optim.lr_scheduler)))
data = examples("".join(topics.values()), 0) + examples(source, 1)
random.Random(0).shuffle(data)
held_out, training = data[:1000], data[1000:] * 3

model = torch.nn.EmbeddingBag(FEATURES, 1, mode="sum", sparse=True)
torch.nn.init.zeros_(model.weight)
optimizer = symstep.Optimizer(model.parameters(), symstep.rules.ftrl, lr=0.5, l1=1.0, lazy=True)

for start in track(range(0, len(training), BATCH), "Training"):
    scores, labels = scores_and_labels(training[start : start + BATCH])
    optimizer.zero_grad()
    torch.nn.functional.binary_cross_entropy_with_logits(scores, labels, reduction="sum").backward()
    optimizer.step()

scores, labels = scores_and_labels(held_out)
seen = optimizer.state[model.weight]["n"] > 0
print(f"Held-out accuracy: {((scores > 0) == labels).float().mean():.3f}")
print(f"Exact zeros: {(model.weight[seen] == 0).sum()} of the {seen.sum()} weights that were seen")
