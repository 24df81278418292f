"""Run a program's stages on whole tensors and change none of them, so that autograd can follow.

These are the torch back end's own functions, in the order that every back end launches them.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from symstep.codegen.analysis import model_wide
from symstep.codegen.backends.torch import DIFFERENTIABLE, TORCH, WATCHED
from symstep.codegen.compiler import STEP, compile_program
from symstep.codegen.ir import (
    GRADIENT,
    STATE,
    WEIGHT,
    Fold,
    Node,
    Op,
    Ref,
    Scope,
    Space,
    TensorFact,
)
from symstep.codegen.program import Program, Stage
from symstep.codegen.signature import KernelSignature, whole_tensor_signature
from symstep.codegen.tasks import Step, Task
from symstep.rules.language import RuleError, Trace
from symstep.rules.language.keywords import Input, read_number
from symstep.runtime.launch.order import Launch, ModelFold, order_of

from . import derivatives, library, watching
from .call_trials import first_misfit
from .functions import in_torch
from .library import Slot, completed, scalar, stored, widened
from .matrix_library import CallError
from .watching import Watch


class Job(NamedTuple):
    """One parameter's part in a step."""

    trace: Trace
    weight: Tensor
    gradient: Tensor | None
    state: Mapping[str, Any]
    numbers: Sequence[Any]
    """For `trace.hyperparameters`."""
    noise_key: int
    wide_state: frozenset[str] = frozenset()

    @property
    def is_active(self) -> bool:
        return self.gradient is not None and self.weight.numel() > 0

    @property
    def signature(self) -> KernelSignature:
        dtype = "float64" if self.weight.dtype == torch.float64 else "float32"
        return whole_tensor_signature(self.trace, tuple(self.weight.shape), dtype, self.wide_state)

    @property
    def program(self) -> Program:
        return compile_program(self.trace, self.signature, STEP)

    @property
    def layout(self) -> dict[str, Slot]:
        shape = tuple(self.weight.shape)
        return {
            s.key: Slot(s.domain.shape_for(shape) if s.domain.is_array else None, s.start)
            for s in self.program.state
        }

    @property
    def model_wide(self) -> list[str]:
        return [spec.key for spec in self.program.state if spec.scope is Scope.MODEL]

    def full_state(self) -> dict[str, Any]:
        layout, device = self.layout, self.weight.device
        state = completed(self.state, layout, widened(self.weight))
        return state | {key: state[key].to(device) for key in layout}

    def try_calls(self) -> None:
        """Refuse the functions that a step would refuse."""
        trace, program, device = self.trace, self.program, self.weight.device
        if program.callees and device.type != "meta" and (misfit := first_misfit(program, device)):
            lines = {a.symbol.name: a.location for a in trace.assignments}
            problem = f"in the equation for `{misfit.equation}`, {misfit.problem}"
            location = lines.get(misfit.equation, trace.location)
            raise RuleError(problem, location, trace.name) from misfit.cause


class Result(NamedTuple):
    """A parameter after its step, and the program that took it, if any did."""

    weight: Tensor
    state: dict[str, Any]
    program: Program | None = None


def with_inputs(numbers: Sequence[Any], inputs: Mapping[str, Any]) -> list[Any]:
    """Put in what a step was given. An input that a view cannot read may be absent."""
    return [
        read_number(x.name, inputs.get(x.name, 0.0)) if isinstance(x, Input) else x for x in numbers
    ]


def run(
    jobs: Sequence[Job],
    task: Task = STEP,
    is_differentiated: bool = False,
    watches: Sequence[Watch] = (),
) -> list[Result]:
    """A job with no gradient keeps its weight and state, apart from what is model-wide."""
    tasks: dict[Trace, Task] = dict.fromkeys((job.trace for job in jobs), task)
    if task == STEP:  # Each variant also takes part in the model reductions of the others.
        owed = model_wide.contributions({job.trace: job.program for job in jobs})
        tasks = {trace: Step(contributions) for trace, contributions in owed.items()}
    active = {
        n: _Memory(job, tasks[job.trace], is_differentiated, watches[n] if watches else None)
        for n, job in enumerate(jobs)
        if job.is_active
    }
    memories = list(active.values())
    devices = {job.weight.device.type for job in jobs} - {"cpu", "meta"}
    with torch.autocast(min(devices, default="cpu"), enabled=False):
        for item in order_of([memory.program for memory in memories]):
            if isinstance(item, Launch):
                memories[item.program].run(item.kernel)
            elif isinstance(item, ModelFold):
                shares = [memories[n][ref] for n, ref in item.sources]
                whole = torch.stack([share.to(shares[0].device) for share in shares])
                result = memories[0].fold(item.fold, whole, ())
                for n, ref in item.targets:
                    memories[n][ref] = result.to(memories[n][ref].device)
    results = [
        active[n].result() if n in active else Result(job.weight, job.full_state())
        for n, job in enumerate(jobs)
    ]
    for name, n in {jobs[n].trace.name: n for n in active}.items():
        pairs = zip(jobs, results, strict=True)
        resting = (r.state for job, r in pairs if job.trace.name == name and not job.is_active)
        library.share(jobs[n].model_wide, results[n].state, resting)
    return results


class _Memory(dict[Ref, Tensor]):
    """The value of each of one parameter's references. A stage's writes replace them."""

    def __init__(self, job: Job, task: Task, is_differentiated: bool, watch: Watch | None) -> None:
        assert job.gradient is not None
        self.program = program = compile_program(job.trace, job.signature, task)
        self._job, self._state, self._watch = job, job.full_state(), watch
        self._w, self._amax = widened(job.weight), library.amax
        dialect = WATCHED if watch else TORCH
        if is_differentiated:
            dialect, self._amax = DIFFERENTIABLE, derivatives.amax
        self._functions = in_torch(program, dialect)
        self.update({WEIGHT: self._w, GRADIENT: job.gradient.to(self._w.dtype)})
        for name, value in zip(program.hyperparameters, job.numbers, strict=True):
            self[Ref(Space.HYPERPARAMETER, name)] = scalar(value).to(self._w.device)
        job.try_calls()

    def __missing__(self, ref: Ref) -> Tensor:
        w = self._w
        if ref.space in STATE:
            return self._state[ref.name]
        if ref.space is Space.SCRATCH:  # A branch skipped the stage that writes it.
            return w.new_zeros(ref.domain.shape_for(w.shape))
        facts: dict[str, int] = {
            TensorFact.NUMEL: w.numel(),
            TensorFact.NOISE_KEY: self._job.noise_key,
        }
        value = w.shape[ref.number] if ref.name == TensorFact.SIZE else facts.get(ref.name, 1)
        return scalar(value).to(w.device)

    def run(self, kernel: int) -> None:
        stage, function, w = self.program.kernels[kernel], self._functions[kernel], self._w
        is_stacked = stage.scope is Scope.MATRIX
        args: list[Any] = [self._read(stage, node, ref) for node, ref in stage.reads.items()]
        if is_stacked:
            args = [self.program.callees, *map(_for_matrix_stage, args)]
        elif any(node.op is Op.INDEX for node in stage.body):
            args.append(library.positions(w))
        try:
            with watching.shown_to(self._watch, is_stacked):
                results = function(w.device, *args)
        except CallError as error:
            raise error.__cause__ or ValueError(str(error)) from None
        for ref, value in zip(stage.writes, results, strict=True):
            if value is not None:
                self[ref] = self._written(stage, ref, value[0] if is_stacked else value)

    def fold(self, fold: Fold, x: Tensor, shape: Sequence[int]) -> Tensor:
        """Reduce to a shape that broadcasts to that of `x`."""
        axes = tuple(a for a, n in enumerate(x.shape) if not shape or shape[a] != n)
        reducer: Callable[..., Tensor] = library.total if fold is Fold.SUM else self._amax
        return (reducer(x, axes) if axes else x).reshape(shape)

    def result(self) -> Result:
        job, state = self._job, {ref.name: x for ref, x in self.items() if ref.space in STATE}
        state = stored(self._state | state, job.layout, self._w)
        weight = self[WEIGHT] if self[WEIGHT].is_contiguous() else self[WEIGHT].clone()
        return Result(weight.to(job.weight), state, self.program)

    def _read(self, stage: Stage, node: Node, ref: Ref) -> Tensor:
        value = self[ref].to(getattr(torch, node.dtype))
        if stage.scope is Scope.MATRIX:
            value = value.reshape(node.domain.extent)
        if self._watch:
            self._watch(node.serial, value)
        return value

    def _written(self, stage: Stage, ref: Ref, value: Tensor) -> Tensor:
        if ref.fold:
            whole = value.expand(stage.domain.shape_for(self._w.shape))
            return self.fold(ref.fold, whole, ref.domain.shape_for(self._w.shape)).to(
                self[WEIGHT].device
            )
        if ref.space in (Space.SLOT, Space.SCALAR):
            return scalar(value)
        like = (
            ref.domain.shape_for(self._w.shape) if ref.space is Space.SCRATCH else self[ref].shape
        )
        return value.to(self._w.dtype).expand(like)


def _for_matrix_stage(value: Tensor) -> Tensor | bool:
    """A stack of one. A condition is a bool, unless it differs along a batch of `vmap`."""
    if value.dtype is torch.bool and not value.ndim:
        try:
            return bool(value)
        except RuntimeError:
            return value
    return value[None]
