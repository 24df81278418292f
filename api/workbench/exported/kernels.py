"""The Triton kernels of an exported file, and the descriptions that its launcher reads."""

from dataclasses import replace
from typing import Any

from symstep.codegen.compiler import plan
from symstep.codegen.dialects import TRITON, warps_for
from symstep.codegen.ir import Fact, Fold, Kind, Place, Scope
from symstep.codegen.naming import identifier
from symstep.codegen.plain.merging import merged
from symstep.codegen.plain.spelling import quoted
from symstep.codegen.plain.variants import Refusal, Variant
from symstep.codegen.plain.whole_tensors import storage_for
from symstep.codegen.program import Exchange, Program
from symstep.codegen.source import render

from .equations import Equations
from .excerpts import excerpt

_WARP_SIZE = 32


class Kernels:
    def __init__(self, equations: Equations) -> None:
        self._equations = equations
        self._programs: dict[tuple[str, ...], str] = {}
        self.definitions: list[str] = []
        self.descriptions: list[str] = []
        self.choice = merged(equations.tree, self._lines)
        """The body of the function that gives a parameter its program."""

    def _lines(self, leaf: Variant | Refusal) -> list[str] | None:
        if isinstance(leaf, Refusal):
            return None
        storage = storage_for(leaf.trace, leaf.shape, leaf.dtype)
        if leaf.dtype in ("bfloat16", "float16"):
            storage = replace(storage, weight_format="stochastic")
        program = plan(leaf.trace, storage, self._equations.tasks[leaf.trace])
        key = tuple(self._definitions(program, "PROGRAM"))
        if key not in self._programs:
            suffix = f"_v{len(self._programs) + 1}" if self._programs else ""
            self._programs[key] = f"PROGRAM{suffix.upper()}"
            program = replace(program, name=identifier(program.name) + suffix)
            *fresh, description = self._definitions(program, self._programs[key])
            self.descriptions.append(description)
            self.definitions += [text for text in fresh if text not in self.definitions]
        return [f"return {self._programs[key]}"]

    def _definitions(self, program: Program, name: str) -> list[str]:
        source = render(program, "triton")
        grids, functions = list(program.grid_columns), iter(source.kernels)
        launches = []
        for stage in program.stages:
            if isinstance(stage, Exchange):
                launches += [
                    f"Exchange({quoted(self._equations.reduction_name(key, 'model'))}, "
                    f"torch.{'sum' if fold is Fold.SUM else 'amax'}, slot={program.column(slot)})"
                    for key, fold, slot, _ in stage.transfers
                ]
            elif stage.grid:
                warps = warps_for(stage, _WARP_SIZE)
                grid = grids.index(stage.grid)
                launches.append(f"Launch({next(functions)}, grid={grid}, warps={warps})")
            else:
                launches.append(f"Launch({next(functions)})")
        facts = program.inputs[len(program.hyperparameters) :]
        fields: dict[str, Any] = {
            "launches": launches,
            "addresses": [_address(program, place) for place in program.addresses[2:]],
            "grids": [f"Grid(dims={grid.dims}, tile={TRITON.tile(grid)})" for grid in grids],
            "facts": [_fact(place) for place in facts],
        }
        lines = [f"{name} = Program("]
        for field, items in fields.items():
            short = f"    {field}=[{', '.join(items)}],"
            long = [f"    {field}=[", *(f"        {item}," for item in items), "    ],"]
            lines += [short] if len(short) <= 100 else long
        lines += [f"    slots={len(program.slots)},", f"    partials={len(program.partials)},", ")"]
        return [*excerpt(source.text, source.kernels).definitions, "\n".join(lines)]


def _address(program: Program, place: Place) -> str:
    if place.kind is not Kind.SCRATCH:
        return quoted(place.key)
    domain, grid = place.key.domain, program.writers[place].grid
    axes = None if domain.scope is Scope.ELEMENT else domain.extent
    if not (place.key.fold and grid):
        return f"Scratch(axes={axes})"
    folded = tuple(dim for dim in range(len(grid.dims)) if dim not in grid.span(domain))
    return f"Scratch(axes={axes}, grid={list(program.grid_columns).index(grid)}, folded={folded})"


def _fact(place: Place) -> str:
    fact, axis = place.key
    return str(axis) if fact is Fact.SIZE else quoted(str(fact))
