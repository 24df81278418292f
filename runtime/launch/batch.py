"""The tensors that one set of kernels steps together, and the tables that describe them."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from symstep.codegen.ir import ACTIVE, STATE, WEIGHT, Ref
from symstep.codegen.launch_config import LaunchConfig
from symstep.codegen.program import Program
from symstep.codegen.signature import Rows
from symstep.codegen.tables import TABLES, table_of
from symstep.codegen.tiling import Tiling
from symstep.runtime import cuda
from symstep.runtime.params.bind import BoundParam, scalar_device

from .workspace import Workspace


class Blocks(NamedTuple):
    """One tiling's rows of the table `blocks`."""

    first: int
    sizes: Any
    """About how many elements each block has."""


class KernelBatch:
    """Parameters that share a program and a device, with the tables that its kernels read.

    The `set_` methods write host copies of the tables, and `upload` sends those that changed.
    """

    def __init__(
        self, program: Program, bound_params: Sequence[BoundParam], config: LaunchConfig
    ) -> None:
        self.program, self.bound_params, self.config = program, bound_params, config
        self._columns = columns = program.columns
        self.device = scalar_device(bound_params[0].local)
        self.workspace = Workspace(program, bound_params, config)
        self.entries: list[dict[str, Tensor]] = []
        """Each parameter's state, as the kernels see it."""
        self.gradients: Sequence[Any] = ()
        """Those whose addresses the tables hold, while the kernels are being launched."""
        self.active = np.zeros(len(bound_params), dtype=bool)
        self.blocks = {tiling: Blocks(0, np.zeros(0)) for tiling in columns.tilings}
        groups = [bound.group for bound in bound_params]
        self._groups, self._group_of_row = np.unique(groups, return_inverse=True)
        self._device_inputs: list[tuple[int, Tensor, Tensor, list[Tensor]]] = []
        self._indices: dict[bytes, Tensor] = {}
        self._has_elements = np.array([0 not in bound.adapter.shape for bound in bound_params])
        self._sizes = {
            tiling: np.array([tiling.sizes(bound.local.shape) for bound in bound_params], np.int64)
            for tiling in columns.tilings
        }

        most_blocks = sum(int(self._block_counts(tiling).sum()) for tiling in columns.tilings)
        heights = {"tensor": len(bound_params), "block": max(1, most_blocks)}
        self._host = {
            name: np.zeros((heights[table.row], columns.widths[name]), table.dtype)
            for name, table in TABLES.items()
        }
        with torch.inference_mode(False):
            self.tables = {n: torch.from_numpy(t).to(self.device) for n, t in self._host.items()}
        sent = {n: torch.from_numpy(t) for n, t in self._host.items() if TABLES[n].is_uploaded}
        self._uploads = cuda.Uploads(self.tables, sent) if self.device.type != "cpu" else None
        self._stale: set[str] = set()

        self.set_column(WEIGHT, [bound.local.data_ptr() for bound in bound_params])
        for ref, column in columns.parts.items():
            self._host["tensors"][:, column] = self.workspace.parts[ref]

    def column(self, ref: Ref) -> Tensor:
        """A view of the values that the kernels read or write, on their device."""
        return self.tables[table_of(ref)][:, self._columns.of(ref)]

    def set_column(self, ref: Ref, values: Any) -> None:
        """Give each parameter its value, or for an array or state its address."""
        self._host[table := table_of(ref)][:, self._columns.of(ref)] = values
        self._stale.add(table)

    def set_state(self, entries: list[dict[str, Tensor]]) -> None:
        self.entries = entries
        for ref in self.program.refs(*STATE):
            self.set_column(ref, [entry[ref.name].data_ptr() for entry in entries])
        for ref, offsets in self.workspace.offsets.items():
            self.set_column(ref, np.array(offsets) + self.workspace.memory.data_ptr())

    def set_active(self, active: Any, listed_rows: Any = None) -> None:
        """Cut the tensors that have a gradient into blocks. The others get none."""
        if listed_rows is None and np.array_equal(active, self.active):
            return
        self.active = active
        if ACTIVE in self._columns.facts:
            self.set_column(ACTIVE, active)
        rows, first = self._host["tensors"], 0
        for tiling, columns in self._columns.tilings.items():
            sizes = self._sizes[tiling]
            if tiling.rows is Rows.LISTED:
                sizes[:, 0] = listed_rows
            counts = self._block_counts(tiling) * active
            rows[:, columns.sizes] = sizes
            rows[:, columns.end_block] = first + np.cumsum(counts)
            rows[:, columns.first_block] = rows[:, columns.end_block] - counts
            owners = np.repeat(np.arange(len(rows)), counts)
            self._host["blocks"][first : first + len(owners)] = owners[:, None]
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
        self._host["inputs"][:, self._columns.hyperparameters] = np.array(rows)[self._group_of_row]
        self._stale.add("inputs")

    def upload(self) -> None:
        if self._uploads:
            self._uploads.send(self._stale, (self.workspace.memory, self._indices))
            self._stale.clear()
        for column, rows, choices, tensors in self._device_inputs:
            values = torch.stack([t.detach().reshape(()).to(self.device) for t in tensors])
            self.tables["inputs"][rows, column] = values.double()[choices]

    def _block_counts(self, tiling: Tiling) -> Any:
        return (-(-self._sizes[tiling] // self.config.tile(tiling))).prod(1) * self._has_elements

    def _watch_device_inputs(self, rows: list[list[Any]]) -> None:
        """Note which rows `upload` must fill from which tensors, without reading those."""
        first = self._columns.hyperparameters.start
        for column, values in enumerate(zip(*rows, strict=True), first):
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
