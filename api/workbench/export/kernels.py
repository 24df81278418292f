"""The Triton kernels of an exported file, and the descriptions that its launcher reads."""

from collections.abc import Iterable, Iterator
from dataclasses import replace

from symstep.codegen.compiler import compile_program
from symstep.codegen.emit.naming import identifier
from symstep.codegen.ir import GRADIENT, STATE, WEIGHT, Fold, Ref, Scope, Space, TensorFact
from symstep.codegen.launch_config import DEFAULT_CONFIGS
from symstep.codegen.program import Exchange, Program
from symstep.codegen.render import render
from symstep.codegen.signature import whole_tensor_signature
from symstep.codegen.tables import TABLES, TilingColumns
from symstep.codegen.tiling import Tiling

from .equations import Equations
from .excerpts import excerpt
from .literals import quoted
from .merging import merged
from .variants import Refusal, Variant

_CONFIG = DEFAULT_CONFIGS["triton"]
_WARP_SIZE = 32


class Kernels:
    """The source of each distinct program among a rule's variants."""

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
        signature = whole_tensor_signature(leaf.trace, leaf.shape, leaf.dtype)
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
        source, columns = render(program, "triton", _CONFIG), program.columns
        state = (f"{columns.of(ref)}: {quoted(ref.name)}" for ref in program.refs(*STATE))
        fields = {
            "launches": _wrapped("[]", self._launches(program, source.kernels)),
            "tables": _wrapped("{}", (_table(key, width) for key, width in columns.widths.items())),
            "tilings": _wrapped("[]", (_tiling(*item) for item in columns.tilings.items())),
            "weight": columns.of(WEIGHT),
            "gradient": columns.of(GRADIENT),
            "state": _wrapped("{}", state),
            "scratch": _wrapped("{}", (_scratch(program, x) for x in program.refs(Space.SCRATCH))),
            "hyperparameters": columns.hyperparameters,
            "facts": _wrapped("{}", (f"{n}: {_fact(ref)}" for ref, n in columns.facts.items())),
        }
        body = "".join(f"    {field}={text},\n" for field, text in fields.items())
        return [*excerpt(source.text, source.kernels).definitions, f"{name} = Program(\n{body})"]

    def _launches(self, program: Program, kernels: list[str]) -> Iterator[str]:
        functions = iter(kernels)
        for stage in program.stages:
            if isinstance(stage, Exchange):
                for key, fold, slot, _ in stage.transfers:
                    name = quoted(self._equations.reduction_name(key, "model"))
                    function = "torch.sum" if fold is Fold.SUM else "torch.amax"
                    yield f"Exchange({name}, {function}, slot={program.columns.of(slot)})"
            elif stage.tiling:
                tiling = list(program.columns.tilings).index(stage.tiling)
                warps = _CONFIG.warps(stage, _WARP_SIZE)
                yield f"Launch({next(functions)}, tiling={tiling}, warps={warps})"
            else:
                yield f"Launch({next(functions)})"


def _wrapped(brackets: str, items: Iterable[str]) -> str:
    """A list or a dict as a field's value, on one line if it fits there."""
    items = list(items)
    inside = ", ".join(items)
    if len(inside) > 80:
        inside = "".join(f"\n        {item}," for item in items) + "\n    "
    return brackets[0] + inside + brackets[1]


def _table(name: str, width: int) -> str:
    return f"{quoted(name)}: Table(torch.{TABLES[name].dtype}, {quoted(TABLES[name].row)}, {width})"


def _tiling(tiling: Tiling, columns: TilingColumns) -> str:
    fields = {"dims": tiling.dims, "tile": _CONFIG.tile(tiling), **columns._asdict()}
    return f"Tiling({', '.join(f'{field}={value}' for field, value in fields.items())})"


def _scratch(program: Program, ref: Ref) -> str:
    columns, tiling = program.columns, program.writers[ref].tiling
    text = f"axes={None if ref.domain.scope is Scope.ELEMENT else ref.domain.extent}"
    if ref.fold and tiling:
        text += f", tiling={list(columns.tilings).index(tiling)}"
        text += f", folded={tiling.folded(ref.domain)}, parts={columns.parts[ref]}"
    return f"{columns.of(ref)}: Scratch({text})"


def _fact(ref: Ref) -> str:
    fact, axis = TensorFact(ref.name), ref.number
    return str(axis) if fact is TensorFact.SIZE else quoted(str(fact))
