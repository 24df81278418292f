"""The tensors that one set of kernels steps together, and the tables that describe them."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from symstep.codegen.ir import GRADIENT, HEADER, TABLES, WEIGHT, Fact, Kind, Place, Program

from . import cuda, facts
from .groups import Group, Member, scalar_device
from .state import Entry

_NUMEL, _FIRST_BLOCK, _END_BLOCK = map(HEADER.index, ("numel", "first_block", "end_block"))
_ACTIVE = Place(Kind.FACT, (Fact.ACTIVE, 0))


class Bucket:
    """Each table has a host copy. `publish` sends those that changed to the device."""

    def __init__(
        self, program: Program, members: Sequence[Member], groups: Sequence[Group], block: int
    ) -> None:
        self.program, self.members, self.block = program, members, block
        self.device = scalar_device(members[0].param)
        self.entries: list[Entry] = []
        self.active = np.zeros(len(members), dtype=bool)
        self.block_count = 0
        self.block_sizes = np.zeros(0, dtype=np.int64)
        self._groups, self._group_of_row = np.unique(
            [m.group for m in members], return_inverse=True
        )
        self._device_inputs: list[tuple[int, Tensor, Tensor, list[Tensor]]] = []

        numels = np.array([member.param.numel() for member in members], dtype=np.int64)
        most_blocks = max(1, int((-(-numels // block)).sum()))
        shapes = {
            "tensors": (len(members), len(HEADER) + len(program.addresses)),
            "inputs": (len(members), len(program.inputs)),
            "slots": (len(members), len(program.slots)),
            "blocks": (most_blocks,),
            "partials": (most_blocks, len(program.partials)),
        }
        self._host = {name: np.zeros(shapes[name], dtype=dtype) for name, dtype in TABLES.items()}
        with torch.inference_mode(False):
            self.tables = {n: torch.from_numpy(t).to(self.device) for n, t in self._host.items()}
        self._stale = {"tensors", "inputs"}

        self._host["tensors"][:, _NUMEL] = numels
        self._set("tensors", WEIGHT, [member.param.data_ptr() for member in members])
        for place in program.inputs[len(program.hyperparameters) :]:
            values = [facts.value_of(*place.key, m, groups[m.group]["seed"]) for m in members]  # type: ignore[call-arg]
            self._set("inputs", place, values)

    def set_state(self, entries: list[Entry]) -> None:
        self.entries = entries
        for place in self.program.addresses:
            if place not in (WEIGHT, GRADIENT):
                self._set("tensors", place, [entry[place.key].data_ptr() for entry in entries])

    def set_gradient_addresses(self, addresses: Any) -> None:
        self._set("tensors", GRADIENT, addresses)

    def set_active(self, active: Any) -> None:
        """Cut the tensors that have a gradient into blocks. The others get none."""
        if np.array_equal(active, self.active):
            return
        self.active = active
        self._set("inputs", _ACTIVE, active)
        rows = self._host["tensors"]
        counts = -(-rows[:, _NUMEL] // self.block) * active
        rows[:, _END_BLOCK] = np.cumsum(counts)
        rows[:, _FIRST_BLOCK] = rows[:, _END_BLOCK] - counts
        owners = np.repeat(np.arange(len(rows)), counts)
        self.block_count = len(owners)
        self._host["blocks"][: self.block_count] = owners
        starts = (np.arange(self.block_count) - rows[owners, _FIRST_BLOCK]) * self.block
        self.block_sizes = np.minimum(rows[owners, _NUMEL] - starts, self.block)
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
        while self._stale and self.device.type != "cpu":
            name = next(iter(self._stale))
            cuda.upload(self.tables[name], torch.from_numpy(self._host[name]))
            self._stale.remove(name)
        for column, rows, choices, tensors in self._device_inputs:
            values = torch.stack([t.detach().reshape(()).to(self.device) for t in tensors])
            self.tables["inputs"][rows, column] = values.double()[choices]

    def slot(self, place: Place) -> Tensor:
        return self.tables["slots"][:, self.program.column(place)]

    def _set(self, table: str, place: Place, values: Any) -> None:
        self._host[table][:, self.program.column(place)] = values
        self._stale.add(table)

    def _watch_device_inputs(self, rows: list[list[Any]]) -> None:
        for column, values in enumerate(zip(*rows, strict=True)):
            tensors = {id(value): value for value in values if type(value) is not float}
            if tensors:
                order = {key: n for n, key in enumerate(tensors)}
                choices = np.array([order.get(id(v), -1) for v in values])[self._group_of_row]
                (lanes,) = np.nonzero(choices >= 0)
                host = torch.from_numpy(np.stack([lanes, choices[lanes]]))
                cuda.upload(indices := torch.empty_like(host, device=self.device), host)
                self._device_inputs.append((column, indices[0], indices[1], [*tensors.values()]))
