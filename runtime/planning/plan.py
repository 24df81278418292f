"""The batches and launches of one task, valid until a tensor or a variant of a rule changes."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from symstep.codegen.analysis import model_wide
from symstep.codegen.ir import STATE, WEIGHT, Scope
from symstep.codegen.tasks import Step, Task, View
from symstep.rules.language import Rule, RuleError
from symstep.runtime import cuda
from symstep.runtime.backends import choice
from symstep.runtime.backends.torch.matrices import MatrixLauncher
from symstep.runtime.groups import Group, Owner
from symstep.runtime.launch.batch import KernelBatch
from symstep.runtime.launch.collectives import Collective, combine
from symstep.runtime.launch.gradients import DenseGradients, Finder, NoGradients, grad_of
from symstep.runtime.launch.order import ModelFold, ShardFold, order_of
from symstep.runtime.launch.sparse import SparseGradients
from symstep.runtime.launch.workspace import share_memory
from symstep.runtime.params import flat
from symstep.runtime.params.bind import BoundParam
from symstep.runtime.state.allocate import ParamState, local_state

from .hyperparameters import Hyperparameters, with_inputs
from .validity import Snapshot


class Prepared(NamedTuple):
    """A plan whose tables are filled."""

    plan: "LaunchPlan"
    gradients: list[Sequence[Any]]
    """For each batch, the tensors that its tables point at. Empty if there is nothing to step."""


class LaunchPlan:
    """The compiled kernels of some batches, in order. Building one writes nothing."""

    def __init__(
        self,
        groups: Sequence[Group],
        rules: Mapping[str, Rule],
        bound_params: Sequence[BoundParam],
        batches: Sequence[KernelBatch],
        task: Task,
        needs_gradients: bool,
    ) -> None:
        self.bound_params, self.batches, self._task = bound_params, batches, task
        self._needs_gradients = needs_gradients and isinstance(task, Step)
        share_memory([(batch.workspace, batch.bound_params[0].local.device) for batch in batches])
        self._launchers = [choice.launcher_for(batch.config.backend)(batch) for batch in batches]
        self._readers = list(map(self._reader_for, batches))
        matrices = {b: MatrixLauncher(b) for b in batches if b.bound_params[0].trace.uses_matrices}
        self._work: list[Callable[[], None]] = []
        for item in order_of([batch.program for batch in batches]):
            if isinstance(item, ShardFold):
                self._work += Collective.all_for([(batches[n], share) for n, share in item.shares])
            elif isinstance(item, ModelFold):
                ends = item.sources, item.targets
                columns = ([batches[n].column(ref) for n, ref in end] for end in ends)
                self._work.append(partial(combine, item.fold, *columns))
            else:
                batch = batches[item.program]
                is_matrix = batch.program.kernels[item.kernel].scope is Scope.MATRIX
                launcher = matrices[batch] if is_matrix else self._launchers[item.program]
                self._work.append(partial(launcher.launch, item.kernel))
        self._why_not_captured = _why_not_captured(batches, matrices.values())
        self._agreements = _agreements(batches)
        self._hyperparameters = Hyperparameters(groups, rules, bound_params)
        self._has_inputs = any(rules[group["rule"]].inputs for group in groups)
        self._numbers_in_tables: list[list[Any]] | None = None

    def attach(
        self, owner: Owner, entries: Mapping[Tensor, ParamState], candidates: Sequence[BoundParam]
    ) -> None:
        """Point the tables at the state. `candidates` also has the parameters without any."""
        self.candidates = [bound.param for bound in candidates]
        self.traces = list(dict.fromkeys(bound.trace for bound in candidates))
        for batch in self.batches:
            batch.set_state([local_state(x, entries[x.param]) for x in batch.bound_params])
        self._snapshot = Snapshot(owner, self.bound_params, self._needs_gradients)
        self._lifetimes = cuda.Lifetimes(self._memory())
        sets_flags = not isinstance(self._task, View)
        self._unset = [x for batch in self.batches if sets_flags for x in _unset_flags(batch)]

    def fits(self, owner: Owner, find: Finder = grad_of) -> bool:
        """Whether the parameters, state and settings are still those that it was built for."""
        groups = owner.param_groups
        return self._snapshot.holds(owner, find) and self._hyperparameters.refresh(groups)

    def prepare(self, owner: Owner, inputs: Mapping[str, Any], find: Finder) -> Prepared | None:
        """Check, read the gradients and fill the tables. None if this plan no longer fits."""
        self._lifetimes.extend_to_current_streams()  # Also for a new plan's reading of old state.
        if not self.fits(owner, find):
            return None
        if cuda.is_capturing():
            self._check_capture()
        gradients, has_work = [], False
        for reader in self._readers:
            if (found := reader.read(find)) is None:
                return None
            gradients.append(found)
            has_work |= bool(reader.stepped)
        if not has_work:
            return Prepared(self, [])
        self._set_hyperparameters(inputs)
        for batch in self.batches:
            batch.upload()
        return Prepared(self, gradients)

    def launch(self, gradients: list[Sequence[Any]]) -> None:
        """Run the kernels on the tables as `prepare` left them. Nothing is checked."""
        if not gradients:
            return
        try:
            for batch, reader, found in zip(self.batches, self._readers, gradients, strict=True):
                batch.gradients = found
                # Raw writes are invisible to autograd, which must refuse a stale backward pass.
                if WEIGHT in batch.program.writers:
                    torch.autograd.graph.increment_version(reader.stepped)
            for launch in self._work:
                launch()
        except BaseException:  # A flag is set first, and its state may not have followed.
            for _, _, flag in self._unset:
                flag.zero_()
            raise
        finally:
            for batch in self.batches:
                batch.gradients = ()
        if self._unset:
            self._unset = [(b, row, flag) for b, row, flag in self._unset if not b.active[row]]

    @property
    def numbers(self) -> list[list[Any]]:
        """Each group's hyperparameters, when last looked at."""
        return self._hyperparameters.numbers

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

    def _reader_for(self, batch: KernelBatch) -> NoGradients | DenseGradients | SparseGradients:
        if not self._needs_gradients:
            return NoGradients(batch)
        is_sparse = batch.bound_params[0].signature.sparse_dims
        return SparseGradients(batch) if is_sparse else DenseGradients(batch)

    def _set_hyperparameters(self, inputs: Mapping[str, Any]) -> None:
        numbers = self._hyperparameters.numbers
        numbers = with_inputs(numbers, inputs) if self._has_inputs else numbers
        if numbers is not self._numbers_in_tables:
            for (rule, name), cells in self._agreements.items():
                values = (numbers[group][column] for group, column in cells)
                if len({value if type(value) is float else id(value) for value in values}) > 1:
                    raise ValueError(
                        f"`{name}` feeds the model-wide state of rule {rule!r}, so it must be the "
                        "same in all of that rule's parameter groups."
                    )
            for batch in self.batches:
                batch.set_hyperparameters(numbers)
            self._numbers_in_tables = numbers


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
    cells: dict[tuple[str, str], set[tuple[int, int]]] = {}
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
            cells.setdefault((program.name, name), set()).update(groups)
    return cells
