"""A plan: the batches and launches of a step, valid until a tensor or a variant changes."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from math import prod
from typing import Any

import torch
from torch import Tensor

from symstep.codegen.analysis import model_wide
from symstep.codegen.compiler import compile_program
from symstep.codegen.ir import STATE, WEIGHT, Scope
from symstep.codegen.launch_config import LaunchConfig
from symstep.codegen.tasks import Probe, Start, Step, Task
from symstep.rules.language import Rule, RuleError, Trace

from . import cuda
from .backends import choice
from .backends.torch.matrices import MatrixLauncher
from .groups import Group
from .launch import sparse
from .launch.batch import KernelBatch
from .launch.gradients import DenseGradients, Finder, Gradients, NoGradients
from .launch.hyperparameters import Settings, with_inputs
from .launch.order import interleave
from .launch.workspace import share_memory
from .params import facts, flat
from .params.bind import BoundParam
from .params.validity import Snapshot
from .state.allocate import ParamState, local_state

LARGEST_MATRIX_BATCH = {"cpu": 2**19, "other": 2**24}
"""In elements. It bounds the temporaries of matrix stages, which a CPU should keep in its cache."""


class LaunchPlan:
    """Building one checks and compiles, and writes nothing."""

    def __init__(
        self,
        groups: Sequence[Group],
        rules: Mapping[str, Rule],
        bound_params: Sequence[BoundParam],
        backend: str | LaunchConfig,
        task: Task,
        needs_gradients: bool,
        probes_of: Callable[[Trace], tuple[Probe, ...]],
    ) -> None:
        self.bound_params, self.task = bound_params, task
        self._needs_gradients = needs_gradients and isinstance(task, Step)
        self.batches = list(_batches(groups, bound_params, backend, task, probes_of))
        share_memory(
            [(batch.workspace, batch.bound_params[0].local.device) for batch in self.batches]
        )
        self._launchers = [choice.launcher_for(b.config.backend)(b) for b in self.batches]
        self._gradients = list(map(self._gradients_for, self.batches))
        matrices = {
            b: MatrixLauncher(b) for b in self.batches if b.bound_params[0].trace.uses_matrices
        }
        self._work: list[Callable[[], None]] = []
        for item in interleave(self.batches):
            if not isinstance(item, tuple):
                self._work.append(item)
            elif (batch := self.batches[item[0]]).program.kernels[item[1]].scope is Scope.MATRIX:
                self._work.append(partial(matrices[batch].launch, item[1]))
            else:
                self._work.append(partial(self._launchers[item[0]].launch, item[1]))
        self._why_not_captured = _why_not_captured(self.batches, matrices.values())
        self._agreements = _agreements(self.batches)
        self._settings = Settings(groups, rules, bound_params)
        self._inputs = any(rules[group["rule"]].inputs for group in groups)
        self._numbers: list[list[Any]] | None = None

    def attach(
        self,
        groups: Sequence[Group],
        state: Mapping[Tensor, ParamState],
        entries: Mapping[Tensor, ParamState],
        candidates: Sequence[BoundParam],
    ) -> None:
        """Point the tables at the bound parameters' entries. `candidates` also has those without state."""
        self.candidates = [bound.param for bound in candidates]
        self.traces = list(dict.fromkeys(bound.trace for bound in candidates))
        for batch in self.batches:
            batch.set_state([local_state(m, entries[m.param]) for m in batch.bound_params])
        self._snapshot = Snapshot(groups, state, self.bound_params, self._needs_gradients)
        self._lifetimes = cuda.Lifetimes(self._memory())
        is_step = isinstance(self.task, Step | Start)
        self._unset = [x for batch in self.batches if is_step for x in _unset_flags(batch)]

    def fits(self, groups: Sequence[Group], state: Mapping[Tensor, ParamState]) -> bool:
        return self._snapshot.holds(groups, state) and self._settings.refresh(groups)

    def run(
        self,
        groups: Sequence[Group],
        state: Mapping[Tensor, ParamState],
        inputs: Mapping[str, Any],
        find: Finder,
    ) -> bool:
        """Do the task. If this plan no longer fits, write nothing and return False."""
        self._lifetimes.extend_to_current_streams()  # Also for a new plan's reading of old state.
        if not self.fits(groups, state):
            return False
        if cuda.is_capturing():
            self._check_capture()
        try:
            for batch, gradients in zip(self.batches, self._gradients, strict=True):
                if (found := gradients.read(find)) is None:
                    return False
                batch.gradients = found
            if any(gradients.stepped for gradients in self._gradients):
                self._send_hyperparameters(inputs)
                self._launch()
        finally:
            for batch in self.batches:
                batch.gradients = ()
        return True

    @property
    def numbers(self) -> list[list[Any]]:
        """Each group's hyperparameters, when last looked at."""
        return self._settings.numbers

    def _check_capture(self) -> None:
        if self._why_not_captured:
            cuda.refuse_capture(self._why_not_captured)
        for device in {batch.device for batch in self.batches}:
            if device.index != torch.cuda.current_device():
                cuda.refuse_capture(
                    f"a graph records one device, and a parameter lies on {device}. Give each "
                    "device an optimizer, and capture with a `stream=` of that device"
                )

    def _memory(self) -> Iterator[Tensor]:
        """All that the optimizer has allocated on GPUs for this plan's kernels."""
        for batch in (batch for batch in self.batches if batch.device.type == "cuda"):
            yield from (*batch.tables.values(), batch.workspace.memory)
            for ref in batch.program.refs(*STATE):
                yield from (flat.allocation_of(entry[ref.name]) for entry in batch.entries)
            yield from (flat.allocation_of(bound.local) for bound in batch.bound_params)

    def _launch(self) -> None:
        for batch in self.batches:
            batch.upload()
        for batch, gradients in zip(self.batches, self._gradients, strict=True):
            # Raw writes are invisible to autograd, which must refuse a stale backward pass.
            if WEIGHT in batch.program.writers:
                torch.autograd.graph.increment_version(gradients.stepped)
        try:
            for launch in self._work:
                launch()
        except BaseException:  # A flag is set first, and its state may not have followed.
            for _, _, flag in self._unset:
                flag.zero_()
            raise
        if self._unset:
            self._unset = [x for x in self._unset if not x[0].active[x[1]]]

    def _gradients_for(self, batch: KernelBatch) -> Gradients:
        if not self._needs_gradients:
            return NoGradients(batch)
        is_sparse = batch.bound_params[0].signature.sparse_dims
        return sparse.SparseGradients(batch) if is_sparse else DenseGradients(batch)

    def _send_hyperparameters(self, inputs: Mapping[str, Any]) -> None:
        numbers = self._settings.numbers
        numbers = with_inputs(numbers, inputs) if self._inputs else numbers
        if numbers is not self._numbers:
            for (rule, name), refs in self._agreements.items():
                values = (numbers[group][column] for group, column in refs)
                if len({value if type(value) is float else id(value) for value in values}) > 1:
                    raise ValueError(
                        f"`{name}` feeds the model-wide state of rule {rule!r}, so it must be the "
                        "same in all of that rule's parameter groups."
                    )
            for batch in self.batches:
                batch.set_hyperparameters(numbers)
            self._numbers = numbers


def _batches(
    groups: Sequence[Group],
    bound_params: Sequence[BoundParam],
    backend: str | LaunchConfig,
    task: Task,
    probes_of: Callable[[Trace], tuple[Probe, ...]],
) -> Iterator[KernelBatch]:
    owed = model_wide.contributions({bound.trace: bound.program for bound in bound_params})
    alike: dict[tuple[Any, ...], list[BoundParam]] = {}
    for bound in bound_params:
        config, signature = choice.choose(backend, bound.local.device), bound.signature
        if signature.sparse_dims and isinstance(task, Step):
            signature = sparse.choose_rows(
                bound,
                groups[bound.group]["lazy"],
                owed[bound.trace],
                probes_of(bound.trace),
                config.backend,
            )
        # torch indexes a tensor logically, whatever its layout.
        if config.backend == "torch" and not signature.sharded:
            signature = replace(signature, permuted_dims=0)
        key = bound.trace, signature, bound.local.device, bound.adapter.kind, config
        alike.setdefault(key, []).append(bound)
    for (trace, signature, _, _, config), found in alike.items():
        own = task
        if isinstance(task, Step):
            own = replace(task, contributions=owed[trace], probes=probes_of(trace))
        program = compile_program(trace, signature, own)
        size = len(found)
        if trace.uses_matrices:
            most = LARGEST_MATRIX_BATCH["cpu" if found[0].local.is_cpu else "other"]
            size = max(1, most // max(1, prod(found[0].adapter.shape)))
        for start in range(0, len(found), size):
            batch = KernelBatch(program, found[start : start + size], config)
            facts.fill(batch, groups)
            yield batch


def _unset_flags(batch: KernelBatch) -> Iterator[tuple[KernelBatch, int, Tensor]]:
    """The flags of state that has not started, each with its row."""
    for key in filter(None, (spec.flag for spec in batch.program.state)):
        flags = [entry[key] for entry in batch.entries]
        values = torch.stack(flags).tolist()
        yield from ((batch, row, flags[row]) for row, value in enumerate(values) if not value)


def _why_not_captured(
    batches: Sequence[KernelBatch], matrices: Iterable[MatrixLauncher]
) -> str | None:
    if any(batch.device.type == "cpu" for batch in batches):
        return "some parameters lie on the CPU"
    if any(batch.bound_params[0].signature.sparse_dims for batch in batches):
        return "the host counts the rows of a sparse gradient"
    if any(launcher.needs_the_host for launcher in matrices):
        return "the host runs `call`, and chooses the branches of matrix work"
    return None


def _agreements(batches: Sequence[KernelBatch]) -> dict[tuple[str, str], set[tuple[int, int]]]:
    """For each hyperparameter that model-wide state reads, the groups and columns that hold it."""
    recipes: dict[str, dict[str, Any]] = {}
    refs: dict[tuple[str, str], set[tuple[int, int]]] = {}
    for batch in batches:
        program, shared = batch.program, model_wide.shared_state(batch.program)
        if recipes.setdefault(program.name, shared.recipes) != shared.recipes:
            raise RuleError(
                "its parameter groups would advance the model-wide state in different ways. Give "
                "them the same options.",
                batch.bound_params[0].trace.location,
                program.name,
            )
        for name in shared.hyperparameters:
            column = program.hyperparameters.index(name)
            groups = {(bound.group, column) for bound in batch.bound_params}
            refs.setdefault((program.name, name), set()).update(groups)
    return refs
