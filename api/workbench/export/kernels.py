"""The Triton kernels of an exported file, and the descriptions that its launcher reads."""

from dataclasses import replace
from typing import Any

from symstep.codegen.backends.triton import TRITON, warps_for
from symstep.codegen.compiler import compile_program
from symstep.codegen.emit.naming import identifier
from symstep.codegen.emit.spelling import quoted
from symstep.codegen.emit.whole_tensors import signature_for
from symstep.codegen.ir import Fold, Ref, Scope, Space, TensorFact
from symstep.codegen.program import Exchange, Program
from symstep.codegen.render import render

from .equations import Equations
from .excerpts import excerpt
from .merging import merged
from .variants import Refusal, Variant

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
        signature = signature_for(leaf.trace, leaf.shape, leaf.dtype)
        if leaf.dtype in ("bfloat16", "float16"):
            signature = replace(signature, weight_format="stochastic")
        program = compile_program(leaf.trace, signature, self._equations.tasks[leaf.trace])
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
        tilings, functions = list(program.tiling_columns), iter(source.kernels)
        launches = []
        for stage in program.stages:
            if isinstance(stage, Exchange):
                launches += [
                    f"Exchange({quoted(self._equations.reduction_name(key, 'model'))}, "
                    f"torch.{'sum' if fold is Fold.SUM else 'amax'}, slot={program.column(slot)})"
                    for key, fold, slot, _ in stage.transfers
                ]
            elif stage.tiling:
                warps = warps_for(stage, _WARP_SIZE)
                tiling = tilings.index(stage.tiling)
                launches.append(f"Launch({next(functions)}, grid={tiling}, warps={warps})")
            else:
                launches.append(f"Launch({next(functions)})")
        facts = program.inputs[len(program.hyperparameters) :]
        fields: dict[str, Any] = {
            "launches": launches,
            "addresses": [_address(program, ref) for ref in program.addresses[2:]],
            "grids": [
                f"Grid(dims={tiling.dims}, tile={TRITON.tile(tiling)})" for tiling in tilings
            ],
            "facts": [_fact(ref) for ref in facts],
        }
        lines = [f"{name} = Program("]
        for field, items in fields.items():
            short = f"    {field}=[{', '.join(items)}],"
            long = [f"    {field}=[", *(f"        {item}," for item in items), "    ],"]
            lines += [short] if len(short) <= 100 else long
        lines += [f"    slots={len(program.slots)},", f"    partials={len(program.partials)},", ")"]
        return [*excerpt(source.text, source.kernels).definitions, "\n".join(lines)]


def _address(program: Program, ref: Ref) -> str:
    if ref.space is not Space.SCRATCH:
        return quoted(ref.name)
    domain, tiling = ref.domain, program.writers[ref].tiling
    axes = None if domain.scope is Scope.ELEMENT else domain.extent
    if not (ref.fold and tiling):
        return f"Scratch(axes={axes})"
    folded = tuple(dim for dim in range(len(tiling.dims)) if dim not in tiling.span(domain))
    return (
        f"Scratch(axes={axes}, grid={list(program.tiling_columns).index(tiling)}, folded={folded})"
    )


def _fact(ref: Ref) -> str:
    fact, axis = TensorFact(ref.name), ref.number
    return str(axis) if fact is TensorFact.SIZE else quoted(str(fact))
