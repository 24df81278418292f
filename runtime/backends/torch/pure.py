"""Step whole tensors by generated functions of plain torch, changing none of them."""

from collections.abc import Callable, Generator, Iterable, Mapping, Sequence
from functools import lru_cache
from graphlib import TopologicalSorter
from typing import Any, NamedTuple

import torch
from torch import Tensor

from symstep.codegen.analysis import model_wide
from symstep.codegen.compiler import STEP, compile_program
from symstep.codegen.emit import whole_tensors
from symstep.codegen.emit.spelling import Purpose
from symstep.codegen.ir import Fold, Op, Scope, reachable
from symstep.codegen.lower.step import Dataflow, lower
from symstep.codegen.program import Program
from symstep.codegen.signature import KernelSignature
from symstep.codegen.tasks import Step, Task
from symstep.rules.language import RuleError, Trace
from symstep.rules.language.keywords import Input, read_number

from . import derivatives, library
from .call_trials import first_misfit
from .library import Slot, completed, scalar, stored, together, widened

Watch = Callable[[int, Any], None]
"""Is shown the serial and the value of each operation."""
Order = tuple[tuple[Fold, str], ...]
"""The fold and the key of each model reduction, after those that it needs."""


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
        return whole_tensors.signature_for(self.trace, self.weight.shape, dtype, self.wide_state)

    @property
    def layout(self) -> dict[str, Slot]:
        specs = compile_program(self.trace, self.signature, STEP).state
        shape = tuple(self.weight.shape)
        return {
            spec.key: Slot(
                spec.domain.shape_for(shape) if spec.domain.is_array else None,
                whole_tensors.start_of(spec),
            )
            for spec in specs
        }

    @property
    def model_wide(self) -> list[str]:
        specs = compile_program(self.trace, self.signature, STEP).state
        return [spec.key for spec in specs if spec.scope is Scope.MODEL]

    def try_calls(self) -> None:
        """Refuse the functions that a step would refuse."""
        program, device = compile_program(self.trace, self.signature, STEP), self.weight.device
        if program.callees and device.type != "meta" and (misfit := first_misfit(program, device)):
            refs = {a.symbol.name: a.location for a in self.trace.assignments}
            problem = f"in the equation for `{misfit.equation}`, {misfit.problem}"
            location = refs.get(misfit.equation, self.trace.location)
            raise RuleError(problem, location, self.trace.name) from misfit.cause

    def full_state(self) -> dict[str, Any]:
        layout, device = self.layout, self.weight.device
        state = completed(self.state, layout, widened(self.weight))
        return state | {key: state[key].to(device) for key in layout}


class Compiled(NamedTuple):
    function: Callable[..., Any]
    dataflow: Dataflow
    body: whole_tensors.Body
    order: Order


class Result(NamedTuple):
    weight: Tensor
    state: dict[str, Any]


def with_inputs(numbers: Sequence[Any], inputs: Mapping[str, Any]) -> list[Any]:
    """Put in what a step was given. An input that a view cannot read may be absent."""
    return [
        read_number(x.name, inputs.get(x.name, 0.0)) if isinstance(x, Input) else x for x in numbers
    ]


@lru_cache(maxsize=512)
def compiled(
    trace: Trace, signature: KernelSignature, task: Task, purpose: Purpose, order: Order
) -> Compiled:
    dataflow = lower(trace, signature, task)
    callees = {f"_callee_{n}": c.function for n, c in enumerate(dataflow.graph.callees)}
    outside = whole_tensors.Outside(list(callees), reduction_order=[key for _, key in order])
    body = whole_tensors.write(trace, dataflow, purpose, outside)
    names = ["w", "g", "state", whole_tensors.NOISE_KEY, "watch"]
    names += whole_tensors.parameter_names(trace)
    source = "\n    ".join([f"def _step({', '.join(names)}):", *body.lines])
    scope: dict[str, Any] = (
        vars(library) | callees | {"finite": derivatives, "call": derivatives.call}
    )
    exec(compile(source, "<symstep plain torch>", "exec"), scope)
    return Compiled(scope["_step"], dataflow, body, order)


def compile_all(jobs: Sequence[Job], purpose: Purpose, task: Task = STEP) -> list[Compiled]:
    """A step's functions also take part in the model reductions of the other variants."""
    tasks = dict.fromkeys((job.trace for job in jobs), task)
    if task == STEP:
        programs = {job.trace: compile_program(job.trace, job.signature, STEP) for job in jobs}
        tasks = {trace: Step(owed) for trace, owed in model_wide.contributions(programs).items()}
    order = _order(
        dict.fromkeys(compile_program(job.trace, job.signature, tasks[job.trace]) for job in jobs)
    )
    return [compiled(job.trace, job.signature, tasks[job.trace], purpose, order) for job in jobs]


def _order(programs: Iterable[Program]) -> Order:
    """One order that suits all, as a function waits at each reduction that it meets."""
    sorter: TopologicalSorter[tuple[Fold, str]] = TopologicalSorter()
    for program in (program for program in programs if program.model_transfers):
        written = (x for stage in program.kernels for x in stage.writes.values())
        needs = {x: reachable(x.args) for x in reachable(written) if x.op is Op.EXCHANGE}
        for transfer in program.model_transfers:
            sorter.add((transfer.fold, transfer.key))
        for node, earlier in needs.items():
            others = (x for x in earlier if x in needs and x.attribute != node.attribute)
            sorter.add(node.attribute[:2], *(x.attribute[:2] for x in others))
    return tuple(sorter.static_order())


def _in_order(run: Any, order: Order, device: torch.device) -> Generator[Any, Tensor, Tensor]:
    """A run that joins every reduction, with a neutral share in those of other rules."""
    answers: dict[str, Tensor] = {}

    def advanced(answer: Tensor | None) -> Any:
        try:
            asked = run.send(answer)
        except StopIteration as stop:
            return stop.value
        return advanced(answers[asked[0]]) if asked[0] in answers else asked

    asked = run if isinstance(run, Tensor) else advanced(None)
    for fold, key in order:
        is_own = not isinstance(asked, Tensor) and asked[0] == key
        share = asked[2] if is_own else scalar(fold.identity).to(device)
        answers[key] = (yield key, torch.sum if fold is Fold.SUM else torch.amax, share).to(device)
        asked = advanced(answers[key]) if is_own else asked
    return asked


def run(
    jobs: Sequence[Job], purpose: Purpose, task: Task = STEP, watches: Sequence[Watch] = ()
) -> list[Result]:
    """A job with no gradient keeps its weight and state, apart from what is model-wide."""
    states = [job.full_state() for job in jobs]
    functions = compile_all(jobs, purpose, task)
    active = [n for n, job in enumerate(jobs) if job.is_active]

    def start(n: int) -> Any:
        job = jobs[n]
        assert job.gradient is not None
        job.try_calls()
        w = widened(job.weight)
        key, *numbers = (scalar(x).to(w.device) for x in (job.noise_key, *job.numbers))
        watch = watches[n] if watches else None
        run = functions[n].function(w, job.gradient.to(w.dtype), states[n], key, watch, *numbers)
        return _in_order(run, functions[n].order, w.device)

    weights = [job.weight for job in jobs]
    devices = {jobs[n].weight.device.type for n in active}
    with torch.autocast(min(devices - {"cpu", "meta"}, default="cpu"), enabled=False):
        new_weights = together([start(n) for n in active])
    for n, new in zip(active, new_weights, strict=True):
        old = jobs[n].weight
        weights[n] = (new if new.shape == old.shape else new.expand(old.shape).clone()).to(old)
        states[n] = stored(states[n], jobs[n].layout, widened(old))
    for name, n in {jobs[n].trace.name: n for n in active}.items():
        resting = (
            s for j, s in zip(jobs, states, strict=True) if j.trace.name == name and not j.is_active
        )
        library.share(jobs[n].model_wide, states[n], resting)
    return list(map(Result, weights, states))
