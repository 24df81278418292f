"""A plan: the buckets and launches of a step, valid until a tensor or a variant changes."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from math import prod
from typing import Any

import torch
from torch import Tensor

from symstep.codegen import model_wide
from symstep.codegen.compiler import plan
from symstep.codegen.dialects import DIALECTS
from symstep.codegen.ir import WEIGHT, Scope
from symstep.codegen.program import STATE
from symstep.codegen.tasks import Probe, Start, Step, Task
from symstep.rules.language import Rule, RuleError, Trace

from . import backends, cuda, flat, sparse
from .bucket import Bucket
from .exchange import interleave
from .gradients import DenseGradients, Finder, Gradients, NoGradients
from .groups import Group
from .matrices import MatrixLauncher
from .members import Member
from .scratch import share_memory
from .settings import Settings, with_inputs
from .state import Entry, local_state
from .watch import Snapshot

LARGEST_MATRIX_BATCH = {"cpu": 2**19, "other": 2**24}
"""In elements. It bounds the temporaries of matrix stages, which a CPU should keep in its cache."""


class Plan:
    """Building one checks and compiles, and writes nothing."""

    def __init__(
        self,
        groups: Sequence[Group],
        rules: Mapping[str, Rule],
        members: Sequence[Member],
        backend: str,
        task: Task,
        needs_gradients: bool,
        probes_of: Callable[[Trace], tuple[Probe, ...]],
    ) -> None:
        self.members, self.task = members, task
        self._needs_gradients = needs_gradients and isinstance(task, Step)
        self.buckets = list(_buckets(groups, members, backend, task, probes_of))
        share_memory([(bucket.scratch, bucket.members[0].local.device) for bucket in self.buckets])
        self._launchers = [backends.launcher_for(b.dialect.name)(b) for b in self.buckets]
        self._gradients = list(map(self._gradients_for, self.buckets))
        matrices = {b: MatrixLauncher(b) for b in self.buckets if b.members[0].trace.uses_matrices}
        self._work: list[Callable[[], None]] = []
        for item in interleave(self.buckets):
            if not isinstance(item, tuple):
                self._work.append(item)
            elif (bucket := self.buckets[item[0]]).program.kernels[item[1]].scope is Scope.MATRIX:
                self._work.append(partial(matrices[bucket].launch, item[1]))
            else:
                self._work.append(partial(self._launchers[item[0]].launch, item[1]))
        self._why_not_captured = _why_not_captured(self.buckets, matrices.values())
        self._agreements = _agreements(self.buckets)
        self._settings = Settings(groups, rules, members)
        self._inputs = any(rules[group["rule"]].inputs for group in groups)
        self._numbers: list[list[Any]] | None = None

    def attach(
        self,
        groups: Sequence[Group],
        state: Mapping[Tensor, Entry],
        entries: Mapping[Tensor, Entry],
        candidates: Sequence[Member],
    ) -> None:
        """Point the tables at the members' entries. `candidates` also has those without state."""
        self.candidates = [member.param for member in candidates]
        self.traces = list(dict.fromkeys(member.trace for member in candidates))
        for bucket in self.buckets:
            bucket.set_state([local_state(m, entries[m.param]) for m in bucket.members])
        self._snapshot = Snapshot(groups, state, self.members, self._needs_gradients)
        self._lifetimes = cuda.Lifetimes(self._memory())
        is_step = isinstance(self.task, Step | Start)
        self._unset = [x for bucket in self.buckets if is_step for x in _unset_flags(bucket)]

    def fits(self, groups: Sequence[Group], state: Mapping[Tensor, Entry]) -> bool:
        return self._snapshot.holds(groups, state) and self._settings.refresh(groups)

    def run(
        self,
        groups: Sequence[Group],
        state: Mapping[Tensor, Entry],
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
            for bucket, gradients in zip(self.buckets, self._gradients, strict=True):
                if (found := gradients.read(find)) is None:
                    return False
                bucket.gradients = found
            if any(gradients.stepped for gradients in self._gradients):
                self._send_hyperparameters(inputs)
                self._launch()
        finally:
            for bucket in self.buckets:
                bucket.gradients = ()
        return True

    @property
    def numbers(self) -> list[list[Any]]:
        """Each group's hyperparameters, when last looked at."""
        return self._settings.numbers

    def _check_capture(self) -> None:
        if self._why_not_captured:
            cuda.refuse_capture(self._why_not_captured)
        for device in {bucket.device for bucket in self.buckets}:
            if device.index != torch.cuda.current_device():
                cuda.refuse_capture(
                    f"a graph records one device, and a parameter lies on {device}. Give each "
                    "device an optimizer, and capture with a `stream=` of that device"
                )

    def _memory(self) -> Iterator[Tensor]:
        """All that the optimizer has allocated on GPUs for this plan's kernels."""
        for bucket in (bucket for bucket in self.buckets if bucket.device.type == "cuda"):
            yield from (*bucket.tables.values(), bucket.scratch.memory)
            for place in bucket.program.places(*STATE):
                yield from (flat.allocation_of(entry[place.key]) for entry in bucket.entries)
            yield from (flat.allocation_of(member.local) for member in bucket.members)

    def _launch(self) -> None:
        for bucket in self.buckets:
            bucket.publish()
        for bucket, gradients in zip(self.buckets, self._gradients, strict=True):
            # Raw writes are invisible to autograd, which must refuse a stale backward pass.
            if WEIGHT in bucket.program.writers:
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

    def _gradients_for(self, bucket: Bucket) -> Gradients:
        if not self._needs_gradients:
            return NoGradients(bucket)
        is_sparse = bucket.members[0].storage.sparse_dims
        return sparse.SparseGradients(bucket) if is_sparse else DenseGradients(bucket)

    def _send_hyperparameters(self, inputs: Mapping[str, Any]) -> None:
        numbers = self._settings.numbers
        numbers = with_inputs(numbers, inputs) if self._inputs else numbers
        if numbers is not self._numbers:
            for (rule, name), places in self._agreements.items():
                values = (numbers[group][column] for group, column in places)
                if len({value if type(value) is float else id(value) for value in values}) > 1:
                    raise ValueError(
                        f"`{name}` feeds the model-wide state of rule {rule!r}, so it must be the "
                        "same in all of that rule's parameter groups."
                    )
            for bucket in self.buckets:
                bucket.set_hyperparameters(numbers)
            self._numbers = numbers


def _buckets(
    groups: Sequence[Group],
    members: Sequence[Member],
    backend: str,
    task: Task,
    probes_of: Callable[[Trace], tuple[Probe, ...]],
) -> Iterator[Bucket]:
    owed = model_wide.contributions({member.trace: member.program for member in members})
    alike: dict[tuple[Any, ...], list[Member]] = {}
    for member in members:
        name, storage = backends.choose(backend, member.local.device), member.storage
        if storage.sparse_dims and isinstance(task, Step):
            storage = sparse.choose_rows(
                member,
                groups[member.group]["lazy"],
                owed[member.trace],
                probes_of(member.trace),
                name,
            )
        # torch indexes a tensor logically, whatever its layout.
        if name == "torch" and not storage.sharded:
            storage = replace(storage, permuted_dims=0)
        key = member.trace, storage, member.local.device, member.home.kind, name
        alike.setdefault(key, []).append(member)
    for (trace, storage, _, _, name), batch in alike.items():
        own = task
        if isinstance(task, Step):
            own = replace(task, contributions=owed[trace], probes=probes_of(trace))
        program = plan(trace, storage, own)
        size = len(batch)
        if trace.uses_matrices:
            most = LARGEST_MATRIX_BATCH["cpu" if batch[0].local.is_cpu else "other"]
            size = max(1, most // max(1, prod(batch[0].home.shape)))
        for start in range(0, len(batch), size):
            yield Bucket(program, batch[start : start + size], groups, DIALECTS[name])


def _unset_flags(bucket: Bucket) -> Iterator[tuple[Bucket, int, Tensor]]:
    """The flags of state that has not started, each with its row."""
    for key in filter(None, (spec.flag for spec in bucket.program.state)):
        flags = [entry[key] for entry in bucket.entries]
        values = torch.stack(flags).tolist()
        yield from ((bucket, row, flags[row]) for row, value in enumerate(values) if not value)


def _why_not_captured(buckets: Sequence[Bucket], matrices: Iterable[MatrixLauncher]) -> str | None:
    if any(bucket.device.type == "cpu" for bucket in buckets):
        return "some parameters lie on the CPU"
    if any(bucket.members[0].storage.sparse_dims for bucket in buckets):
        return "the host counts the rows of a sparse gradient"
    if any(launcher.needs_the_host for launcher in matrices):
        return "the host runs `call`, and chooses the branches of matrix work"
    return None


def _agreements(buckets: Sequence[Bucket]) -> dict[tuple[str, str], set[tuple[int, int]]]:
    """For each hyperparameter that model-wide state reads, the groups and columns that hold it."""
    recipes: dict[str, dict[str, Any]] = {}
    places: dict[tuple[str, str], set[tuple[int, int]]] = {}
    for bucket in buckets:
        program, shared = bucket.program, model_wide.shared_state(bucket.program)
        if recipes.setdefault(program.name, shared.recipes) != shared.recipes:
            raise RuleError(
                "its parameter groups would advance the model-wide state in different ways. Give "
                "them the same options.",
                bucket.members[0].trace.location,
                program.name,
            )
        for name in shared.hyperparameters:
            column = program.hyperparameters.index(name)
            groups = {(member.group, column) for member in bucket.members}
            places.setdefault((program.name, name), set()).update(groups)
    return places
