"""Run a file that was just written, and compare each of its steps with the rule's own."""

import os
import subprocess
import sys
import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence
from importlib.util import find_spec
from math import prod
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import torch
from torch import Tensor

from symstep.codegen.compiler import STEP
from symstep.codegen.tasks import View
from symstep.rules.language import Rule, RuleError, nodes
from symstep.runtime.backends.torch import pure
from symstep.runtime.backends.torch.library import seed_of
from symstep.workbench.settings import completed, triton_device

from . import dry_run
from .variants import Variant

Trial = dict[str, Any]
"""What `take_steps` takes: plain values, as they may go to another process."""

_SMALL_SHAPE = (3, 4, 2, 5)
_TOLERANCE = 1e-3
"""Of a tensor's largest change. Kernels add in another order, and round roots in their own way."""
_ROUNDINGS = 8 * torch.finfo(torch.float32).eps
"""Of a value near 1. In a kernel, what cancels to almost nothing may be off by as much."""
_LIMITS = ("ValueError: This file is for", "ValueError: Rule", "ValueError: `")
"""How a file refuses settings: past its last question, as the rule does, or out of range."""


class _Mismatch(Exception): ...


def verify(
    text: str,
    title: str,
    rule: Rule,
    settings: Mapping[str, Any],
    variants: Sequence[Variant],
    originals: Mapping[str, Any],
    is_fused: bool,
) -> None:
    """Raise `ValueError` unless the class `title` in `text` steps as the rule does."""
    if is_fused and not find_spec("triton"):
        warnings.warn("The exported file was not checked, as Triton is missing.", stacklevel=4)
        return
    device = triton_device() if is_fused else "cpu"
    values = completed(rule, settings)
    trials = list(_trials(rule, values, settings, variants, device or "cpu"))
    with TemporaryDirectory() as folder, torch.no_grad(), np.errstate(all="ignore"):
        file = Path(folder, "exported.py")
        file.write_text(text, encoding="utf-8")
        runs = (
            _run_here(file, title, trials, originals)
            if device
            else _run_in_interpreter(file, title, trials)
        )
        try:
            for trial, history in zip(trials, runs, strict=True):
                _compare(rule, values, trial, history, _ROUNDINGS if is_fused else 0.0)
        except _Mismatch as error:
            raise ValueError(
                f"Nothing was exported, as the file would not step as rule {rule.name!r} does: "
                f"{error}. A function passed to `call` goes by its source, so its file must be as "
                "it was when it was imported."
            ) from None


def _trials(
    rule: Rule,
    values: Mapping[str, Any],
    given: Mapping[str, Any],
    variants: Sequence[Variant],
    device: str,
) -> Iterator[Trial]:
    """Each rank or shape at the defaults, and with each number that `nonzero` asks of changed."""
    asked: dict[tuple[int, ...], set[str]] = {}
    for trace, shape, _ in variants:
        if trace.shape is None and not trace.uses_matrices:
            shape = (_SMALL_SHAPE * len(shape))[: len(shape)]
        asked.setdefault(shape, set()).update(x.name for q in trace.answers for x in q.free_symbols)
    *others, usual = dict.fromkeys(variant.dtype for variant in variants)
    required = {k: values[k] for k in rule.settable if k not in rule.defaults and k not in given}
    for shape, names in asked.items():
        numbers = sorted(name for name in names if name in rule.settable)
        changes: list[Any] = [(usual, {}), *((dtype, {}) for dtype in others)]
        changes += [(usual, {name: 0.0 if values[name] else 0.25}) for name in numbers]
        for dtype, change in changes:
            try:
                trace = rule.trace(shape, **{**values, **change})
            except RuleError:
                continue
            spans_model = any(x.spans_model for x in trace.atoms(nodes.Reduction))
            if prod(shape):
                yield {
                    "shapes": [shape] * (1 + spans_model),
                    "dtype": dtype,
                    "device": device,
                    "settings": required | change,
                    "inputs": {name: float(values[name]) for name in rule.inputs},
                    "views": list(trace.views),
                }


def _run_here(
    file: Path, title: str, trials: Sequence[Trial], originals: Mapping[str, Any]
) -> Iterator[Iterable[Any]]:
    try:
        scope = dry_run.load(file)
    except Exception as error:
        raise _Mismatch(f"importing it raises {error!r}") from None
    call, by_copy = scope.get("call"), {scope[name]: f for name, f in originals.items()}
    differing = []

    def checked_call(function: Any, w: Tensor, shapes: Any, *args: Any, needed: Any = True) -> Any:
        """A function that only later steps need is compared with its original now."""
        assert call
        if function in by_copy and not needed:
            outcomes = []
            for candidate in (function, by_copy[function]):
                try:
                    outcomes.append(call(candidate, w, shapes, *args))
                except Exception:  # These values were not meant for it.
                    outcomes.append([])
            if len(outcomes[0]) != len(outcomes[1]) or any(map(_differ, *outcomes)):
                differing.append(function)
        return call(function, w, shapes, *args, needed=needed)

    if call:
        scope["call"] = checked_call
    for trial in trials:
        yield dry_run.take_steps(scope[title], trial)
        for function in differing:
            name = getattr(function, "func", function).__name__.lstrip("_")
            raise _Mismatch(f"its copy of `{name}` gives other results")


def _run_in_interpreter(file: Path, title: str, trials: Sequence[Trial]) -> Iterator[Iterable[Any]]:
    torch.save(trials, data_file := file.with_suffix(".pt"))
    command = [sys.executable, "-P", dry_run.__file__, str(file), title, str(data_file)]
    environment = os.environ | {"TRITON_INTERPRET": "1"}
    done = subprocess.run(command, env=environment, capture_output=True, text=True, check=False)
    if done.returncode:
        raise _Mismatch(f"running it ends with {done.stderr.strip().splitlines()[-1:]}")
    yield from torch.load(data_file)


def _compare(
    rule: Rule, values: Mapping[str, Any], trial: Trial, history: Iterable[Any], floor: float
) -> None:
    """Compare the file's steps with the rule's, each from the file's own last state."""
    binding = rule.bind({**values, **trial["settings"]})
    numbers = pure.with_inputs(binding.numbers, trial["inputs"])
    tasks = [*[STEP] * dry_run.STEPS, *map(View, trial["views"])]
    before: list[Any] = [(weight, {}) for weight in dry_run.random_tensors(trial, 0)]
    for step, (task, found) in enumerate(zip(tasks, history, strict=True), 1):
        where = f"on step {step}" if task == STEP else f"in the view {task.name!r}"  # type: ignore[attr-defined]
        where += f", for shape {list(trial['shapes'][0])}"
        where += "".join(f" and {name}={value}" for name, value in trial["settings"].items())
        if isinstance(found, str) and trial["settings"] and found.startswith(_LIMITS):
            return
        jobs = [
            pure.Job(rule.variant(binding, tuple(w.shape)), w, g, state, numbers, seed_of(0, n))
            for n, ((w, state), g) in enumerate(
                zip(before, dry_run.random_tensors(trial, step), strict=True)
            )
        ]
        try:
            expected = pure.run(jobs, task)  # type: ignore[arg-type]
        except Exception as error:
            # The rule itself may fail on random values, or on the scalar that no one asked for.
            is_refused = isinstance(error, RuleError)
            if not trial["shapes"][0] if is_refused else isinstance(found, str):
                return
            raise
        if isinstance(found, str):
            raise _Mismatch(f"{where}, it raises {found.rstrip('.')}")
        for job, result, (weight, state) in zip(jobs, expected, found, strict=True):
            for key in result.state if task == STEP else ():
                if key not in state or _differ(state[key], result.state[key], floor):
                    raise _Mismatch(f"{where}, its state `{key}` differs")
            if _differ(weight, result.weight, floor, job.weight):
                raise _Mismatch(f"{where}, its weights differ")
        before = found if task == STEP else before


def _differ(found: Tensor, expected: Tensor, floor: float = 0.0, old: Tensor | None = None) -> bool:
    if found.shape != expected.shape or not (expected.numel() and expected.is_floating_point()):
        return not torch.equal(found, expected)
    # Kernels round 16 bits up or down at random.
    spacing = max(_ROUNDINGS, 2 * torch.finfo(expected.dtype).eps)
    change = (expected if old is None else expected - old).nan_to_num(0.0, 0.0, 0.0)
    slack = floor + _TOLERANCE * change.abs().max().item()
    return not torch.allclose(found.to(expected), expected, spacing, slack, equal_nan=True)
