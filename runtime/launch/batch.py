"""The tensors that one set of kernels steps together, and the tables that describe them."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from symstep.codegen.emit.dialect import Dialect
from symstep.codegen.ir import ACTIVE, STATE, WEIGHT, Ref, TensorFact
from symstep.codegen.program import TABLES, Program
from symstep.codegen.signature import Rows
from symstep.codegen.tiling import Tiling
from symstep.runtime import cuda
from symstep.runtime.groups import Group
from symstep.runtime.params import facts
from symstep.runtime.params.bind import BoundParam, scalar_device
from symstep.runtime.state.allocate import ParamState

from .workspace import Workspace


class Blocks(NamedTuple):
    """One tiling's stretch of the block table."""

    first: int
    sizes: Any
    """About how many elements each block has."""


class KernelBatch:
    """Each table has a host copy. `publish` sends those that changed to the device."""

    def __init__(
        self,
        program: Program,
        bound_params: Sequence[BoundParam],
        groups: Sequence[Group],
        dialect: Dialect,
    ) -> None:
        self.program, self.bound_params, self.dialect = program, bound_params, dialect
        self.device = scalar_device(bound_params[0].local)
        self.workspace = Workspace(program, bound_params, dialect)
        self.entries: list[ParamState] = []
        self.gradients: Sequence[Any] = ()
        """Those whose addresses the tables hold, for the length of a step."""
        self.active = np.zeros(len(bound_params), dtype=bool)
        self.blocks = {tiling: Blocks(0, np.zeros(0)) for tiling in program.tiling_columns}
        self._groups, self._group_of_row = np.unique(
            [m.group for m in bound_params], return_inverse=True
        )
        self._device_inputs: list[tuple[int, Tensor, Tensor, list[Tensor]]] = []
        self._indices: dict[bytes, Tensor] = {}
        self._has_elements = np.array([0 not in bound.adapter.shape for bound in bound_params])
        self._sizes = {
            tiling: np.array(
                [tiling.sizes(bound.local.shape) for bound in bound_params], dtype=np.int64
            )
            for tiling in program.tiling_columns
        }

        most_blocks = max(1, sum(int(self._block_counts(tiling).sum()) for tiling in self._sizes))
        shapes = {
            "tensors": (len(bound_params), program.row_width),
            "inputs": (len(bound_params), len(program.inputs)),
            "slots": (len(bound_params), len(program.slots)),
            "blocks": (most_blocks,),
            "partials": (most_blocks, len(program.partials)),
        }
        self._host = {name: np.zeros(shapes[name], dtype=dtype) for name, dtype in TABLES.items()}
        with torch.inference_mode(False):
            self.tables = {n: torch.from_numpy(t).to(self.device) for n, t in self._host.items()}
        self._stale = {"tensors", "inputs"}
        sent = {n: torch.from_numpy(self._host[n]) for n in ("tensors", "inputs", "blocks")}
        self._uploads = cuda.Uploads(self.tables, sent) if self.device.type != "cpu" else None

        self.set_addresses(WEIGHT, [bound.local.data_ptr() for bound in bound_params])
        for ref, column in program.part_columns.items():
            self._host["tensors"][:, column] = self.workspace.parts[ref]
        for ref in program.inputs[len(program.hyperparameters) :]:
            values = [
                facts.value_of(TensorFact(ref.name), ref.number, m, groups[m.group]["seed"])
                for m in bound_params
            ]
            self._set("inputs", ref, values)

    def set_state(self, entries: list[ParamState]) -> None:
        self.entries = entries
        for ref in self.program.refs(*STATE):
            self.set_addresses(ref, [entry[ref.name].data_ptr() for entry in entries])
        for ref, offsets in self.workspace.offsets.items():
            self.set_addresses(ref, np.array(offsets) + self.workspace.memory.data_ptr())

    def set_addresses(self, ref: Ref, addresses: Any) -> None:
        self._set("tensors", ref, addresses)

    def set_active(self, active: Any, listed_rows: Any = None) -> None:
        """Cut the tensors that have a gradient into blocks. The others get none."""
        if listed_rows is None and np.array_equal(active, self.active):
            return
        self.active = active
        if ACTIVE in self.program.inputs:
            self._set("inputs", ACTIVE, active)
        rows, first = self._host["tensors"], 0
        for tiling, columns in self.program.tiling_columns.items():
            sizes = self._sizes[tiling]
            if tiling.rows is Rows.LISTED:
                sizes[:, 0] = listed_rows
            counts = self._block_counts(tiling) * active
            rows[:, columns.sizes] = sizes
            rows[:, columns.end_block] = first + np.cumsum(counts)
            rows[:, columns.first_block] = rows[:, columns.end_block] - counts
            owners = np.repeat(np.arange(len(rows)), counts)
            self._host["blocks"][first : first + len(owners)] = owners
            self.blocks[tiling] = Blocks(first, (sizes.prod(1) // np.maximum(counts, 1))[owners])
            first += len(owners)
        self._stale |= {"tensors", "blocks"}

    def set_hyperparameters(self, numbers: Sequence[list[Any]]) -> None:
        """Take each group's numbers. Tensors among them are on an accelerator, and stay there."""
        rows = [numbers[group] for group in self._groups]
        self._device_inputs = []
        if any(type(value) is not float for row in rows for value in row):
            self._watch_device_inputs(rows)
            rows = [[value if type(value) is float else 0.0 for value in row] for row in rows]
        width = len(self.program.hyperparameters)
        self._host["inputs"][:, :width] = np.array(rows).reshape(len(rows), -1)[self._group_of_row]
        self._stale.add("inputs")

    def publish(self) -> None:
        if self._uploads:
            self._uploads.send(self._stale, (self.workspace.memory, self._indices))
            self._stale.clear()
        for column, rows, choices, tensors in self._device_inputs:
            values = torch.stack([t.detach().reshape(()).to(self.device) for t in tensors])
            self.tables["inputs"][rows, column] = values.double()[choices]

    def slot(self, ref: Ref) -> Tensor:
        return self.tables["slots"][:, self.program.column(ref)]

    def _block_counts(self, tiling: Tiling) -> Any:
        return (-(-self._sizes[tiling] // self.dialect.tile(tiling))).prod(1) * self._has_elements

    def _set(self, table: str, ref: Ref, values: Any) -> None:
        self._host[table][:, self.program.column(ref)] = values
        self._stale.add(table)

    def _watch_device_inputs(self, rows: list[list[Any]]) -> None:
        for column, values in enumerate(zip(*rows, strict=True)):
            tensors = {id(value): value for value in values if type(value) is not float}
            if tensors:
                order = {key: n for n, key in enumerate(tensors)}
                choices = np.array([order.get(id(v), -1) for v in values])[self._group_of_row]
                (lanes,) = np.nonzero(choices >= 0)
                if (indices := self._indices.get(choices.tobytes())) is None:
                    host = torch.from_numpy(np.stack([lanes, choices[lanes]]))
                    cuda.upload(indices := torch.empty_like(host, device=self.device), host)
                    self._indices[choices.tobytes()] = indices
                self._device_inputs.append((column, indices[0], indices[1], [*tensors.values()]))
