"""What a rule costs, and what it allows: read from its compiled program."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

from symstep.codegen import sparsity
from symstep.codegen.bounds import Bands, bands_of
from symstep.codegen.compiler import STEP, plan, variant_of
from symstep.codegen.ir import ELEMENT, GROUP_SIZE, Kind, Scope
from symstep.codegen.program import Exchange, Program, Stage, StateSpec
from symstep.codegen.roles import Role, verdicts
from symstep.codegen.storage import Storage
from symstep.rules.language import Rule, Trace

_NAMES_SHOWN = 6
_PER = {Scope.MODEL: "the model", Scope.TENSOR: "each tensor", Scope.ELEMENT: "each element"}


class Explanation(str):
    """Text that a prompt or a notebook shows without quotes."""

    __repr__ = str.__str__


def explain(subject: Any, /, **settings: Any) -> Explanation:
    """Explain a rule, with settings as for `generate`, or a live optimizer."""
    if isinstance(subject, Rule):
        lines = _about(subject, *variant_of(subject, **settings))
    elif hasattr(subject, "_engine") and not settings:
        lines = _about_optimizer(subject)
    else:
        raise TypeError("`explain` takes a Rule and its settings, or a symstep optimizer alone.")
    return Explanation("\n".join(lines))


def _about_optimizer(optimizer: Any) -> Iterator[str]:
    engine = optimizer._engine
    alike: dict[tuple[Trace, Storage], list[Any]] = {}
    for member in engine.members(optimizer):
        alike.setdefault((member.trace, member.storage), []).append(member)
    entries = (entry for entry in optimizer.state.values() if isinstance(entry, dict))
    held = sum(getattr(value, "nbytes", 0) for entry in entries for value in entry.values())
    yield f"{sum(map(len, alike.values())):,} tensors, with {held:,} bytes of state."
    for (trace, storage), members in alike.items():
        names = [member.label().removeprefix("parameter ") for member in members]
        more = f", and {len(names) - _NAMES_SHOWN} more" * (len(names) > _NAMES_SHOWN)
        rule, group = engine.rules[trace.name], optimizer.param_groups[members[0].group]
        heading, *rest = _about(rule, trace, storage, rule.bind(group).numbers)
        yield from ("", heading, f"Parameters: {', '.join(names[:_NAMES_SHOWN])}{more}", *rest)


def _about(rule: Rule, trace: Trace, storage: Storage, numbers: list[Any]) -> Iterator[str]:
    program = plan(trace, storage, STEP)
    rounding = f" ({storage.weight_format})" * storage.weight.endswith("16")
    yield f"Rule {rule.name}, on {storage.weight} weights{rounding}"
    others = any(spec.scope in (Scope.AXIS, Scope.MATRIX) for spec in program.state)
    size = sum(map(_bytes_per_element, program.state))
    yield f"State: {size:.3g} bytes a parameter" + ", and arrays of other shapes" * others
    yield from _table([_state_row(spec, trace, bands_of(numbers)) for spec in program.state])
    fused = sum(stage.scope is not Scope.MATRIX for stage in program.kernels)
    yield f"A step: {fused} launches, moving {program.bytes_per_element:.3g} bytes a parameter"
    yield from _table([_stage_row(stage) for stage in program.stages])
    yield f"When sharded by rows: {_collectives(trace, storage)}"
    yield f"Can step in backward: {_verdict(program.why_not_in_backward(rule.inputs))}"
    yield f"Lazy rows: {_laziness(trace, program)}"


def _bytes_per_element(spec: StateSpec) -> float:
    sizes = (p.dtype.size / (GROUP_SIZE if p.place.kind is Kind.SCALES else 1) for p in spec.parts)
    return sum(sizes) if spec.domain == ELEMENT else 0


def _state_row(spec: StateSpec, trace: Trace, bands: Bands) -> Sequence[str]:
    extent = list(spec.domain.extent)
    per = _PER.get(spec.scope, f"each index of axes {extent}")
    per = f"each tensor, in the shape {extent}" if spec.scope is Scope.MATRIX else per
    role = verdict.role if (verdict := verdicts(trace, bands).get(spec.key)) else Role.FADING
    is_exact = spec.domain == ELEMENT and role is not Role.FADING
    note = f"compact only if named, as it {role}" if is_exact else ""
    return spec.key, " + ".join(part.dtype for part in spec.parts), f"for {per}", note


def _stage_row(stage: Stage | Exchange) -> Sequence[str]:
    if isinstance(stage, Exchange):
        over = {"the shards" if transfer.axes else "the model" for transfer in stage.transfers}
        return "exchange", f"over {' and '.join(sorted(over))}"
    kinds = {Scope.TENSOR: "scalars", Scope.AXIS: "axes", Scope.ELEMENT: "elements"}
    kept = [p.key or "w" for p in stage.writes if p.kind in (Kind.WEIGHT, Kind.BUFFER, Kind.SCALAR)]
    reduced = sum(
        p.kind is Kind.PARTIAL or bool(getattr(p.key, "fold", None)) for p in stage.writes
    )
    deeds = [f"writes {', '.join(kept)}"] * bool(kept) + [_count(reduced, "reduction")] * bool(
        reduced
    )
    return kinds.get(stage.scope, "matrices, in torch"), "; ".join(deeds)


def _collectives(trace: Trace, storage: Storage) -> str:
    program = plan(trace, replace(storage, sharded=storage.sharded or (0,)), STEP)
    count = sum(
        any(transfer.axes for transfer in stage.transfers)
        if isinstance(stage, Exchange)
        else stage.scope is Scope.MATRIX
        for stage in program.stages
    )
    return f"{_count(count, 'collective')} a step" if count else "no collective"


def _laziness(trace: Trace, program: Program) -> str:
    if obstacle := sparsity.why_not_lazy(trace):
        return _verdict(obstacle)
    is_automatic = sparsity.ignores_zero_gradients(trace, program.array_state)
    return "yes, automatically" if is_automatic else "yes, with lazy=True"


def _verdict(obstacle: str | None) -> str:
    return f"no, as {obstacle}" if obstacle else "yes"


def _count(number: int, noun: str) -> str:
    return f"{number} {noun}{'s' * (number != 1)}"


def _table(rows: Sequence[Sequence[str]]) -> Iterator[str]:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        yield f"  {'  '.join(map(str.ljust, row, widths))}".rstrip()
