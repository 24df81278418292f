"""Fine-tune distilgpt2 in each storage format, and plot the losses.

The text is Python's reference manual, which comes with the interpreter.
"""

import argparse
import copy
import json
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import torch
import transformers
from matplotlib import pyplot

import symstep

MODEL = "distilbert/distilgpt2"
RATES = {"adamw": 2e-5, "lion": 4e-6}
FORMATS = {
    "float32": ("float32", "nearest"),
    "nearest": ("float32", "nearest"),
    "stochastic": ("float32", "stochastic"),
    "split16, bfloat16 state": ("bfloat16", "split16"),
    "split8, int8 state": ("int8", "split8"),
}
"""The formats of the state and of the weights, which are bfloat16 in all but the first."""
LENGTH, ROWS, HELD_OUT = 64, 2, 24


def train(start: Any, rows: torch.Tensor, rule: str, label: str, steps: int) -> dict[int, float]:
    """The held-out loss at a few steps. It is always computed in float32."""
    model = copy.deepcopy(start).to(torch.float32 if label == "float32" else torch.bfloat16)
    formats: Any = dict(zip(("state_format", "weight_format"), FORMATS[label], strict=True))
    chosen = symstep.rules.CATALOGUE[rule]
    optimizer = symstep.Optimizer(model.parameters(), chosen, lr=RATES[rule], seed=0, **formats)
    held_out, batches, losses = rows[:HELD_OUT], rows[HELD_OUT:].split(ROWS), {}
    for step in range(steps + 1):
        if step % max(1, steps // 4) == 0:
            with torch.no_grad():
                losses[step] = copy.deepcopy(model).float()(held_out, labels=held_out).loss.item()
        batch = batches[step % len(batches)]
        optimizer.zero_grad()
        model(batch, labels=batch).loss.backward()
        optimizer.step()
    return losses


def plot(results: dict[str, dict[str, dict[int, float]]], file: Path) -> None:
    figure, axes = pyplot.subplots(
        2, len(results), figsize=(9, 5), sharex=True, layout="constrained"
    )
    for (rule, runs), (top, bottom) in zip(results.items(), axes.T, strict=True):
        for label, losses in runs.items():
            top.plot(list(losses), list(losses.values()), label=label)
            gaps = [100 * (loss / runs["float32"][step] - 1) for step, loss in losses.items()]
            bottom.plot(list(losses), gaps)
        top.set(title=rule, ylabel="held-out loss")
        bottom.axhspan(-1, 1, color="0.93", zorder=0)
        bottom.set(xlabel="step", ylabel="% above float32")
    figure.legend(*axes[0, 0].get_legend_handles_labels(), loc="outside lower center", ncols=5)
    figure.savefig(file, dpi=90)


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.fine_tune", description=__doc__)
    parser.add_argument("--out", type=Path, required=True, help="the folder for the results")
    parser.add_argument("--steps", type=int, default=200)
    options = parser.parse_args()
    options.out.mkdir(parents=True, exist_ok=True)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    start = (
        transformers.AutoModelForCausalLM.from_pretrained(MODEL).to(device).eval()
    )  # No dropout.
    text = " ".join(" ".join(dict.fromkeys("\n\n".join(topics.values()).split("\n\n"))).split())
    tokens = torch.tensor(transformers.AutoTokenizer.from_pretrained(MODEL)(text)["input_ids"])
    rows = tokens.unfold(0, LENGTH, LENGTH)
    rows = rows[torch.randperm(len(rows), generator=torch.manual_seed(0))].to(device)
    results: dict[str, dict[str, dict[int, float]]] = {rule: {} for rule in RATES}
    for rule, runs in results.items():
        for label in FORMATS:
            runs[label] = train(start, rows, rule, label, options.steps)
            last, wanted = (list(runs[name].values())[-1] for name in (label, "float32"))
            print(f"{rule}, {label}: {last:.4f} ({last / wanted - 1:+.2%})", flush=True)
    (options.out / "fine-tune.json").write_text(json.dumps(results, indent=1) + "\n")
    plot(results, options.out / "fine-tune.png")


if __name__ == "__main__":
    main()
