"""What a rule costs, and what it allows: read from its compiled program."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

from symstep.codegen.analysis import sparsity
from symstep.codegen.analysis.bounds import Bands, bands_of
from symstep.codegen.analysis.compressibility import Role, verdicts
from symstep.codegen.compiler import STEP, compile_program, variant_of
from symstep.codegen.ir import ELEMENT, QUANT_BLOCK, Scope, Space
from symstep.codegen.program import Exchange, Program, Stage
from symstep.codegen.signature import KernelSignature
from symstep.codegen.state import StateSpec
from symstep.rules.language import Rule, Trace

from .ambiguity import ambiguous_powers

_NAMES_SHOWN = 6
_PER = {Scope.MODEL: "the model", Scope.TENSOR: "each tensor", Scope.ELEMENT: "each element"}


class Explanation(str):
    """Text that a prompt or a notebook shows without quotes."""

    __repr__ = str.__str__


def explain(subject: Any, /, **settings: Any) -> Explanation:
    """What a step costs and allows: its state, launches, memory traffic and collectives.

    `subject` is a rule, with settings as for `generate`, or a symstep optimizer.
    """
    if isinstance(subject, Rule):
        lines = _about(subject, *variant_of(subject, **settings))
    elif hasattr(subject, "describe_step") and not settings:
        lines = _about_optimizer(subject)
    else:
        raise TypeError("`explain` takes a Rule and its settings, or a symstep optimizer alone.")
    return Explanation("\n".join(lines))


def _about_optimizer(optimizer: Any) -> Iterator[str]:
    step = optimizer.describe_step()
    alike: dict[tuple[Trace, KernelSignature], list[Any]] = {}
    for bound in step.bound_params:
        alike.setdefault((bound.trace, bound.signature), []).append(bound)
    entries = (entry for entry in optimizer.state.values() if isinstance(entry, dict))
    held = sum(getattr(value, "nbytes", 0) for entry in entries for value in entry.values())
    yield f"{sum(map(len, alike.values())):,} tensors, with {held:,} bytes of state."
    for (trace, signature), bound_params in alike.items():
        names = [bound.label().removeprefix("parameter ") for bound in bound_params]
        more = f", and {len(names) - _NAMES_SHOWN} more" * (len(names) > _NAMES_SHOWN)
        rule, group = step.rules[trace.name], optimizer.param_groups[bound_params[0].group]
        heading, *rest = _about(rule, trace, signature, rule.bind(group).numbers)
        yield from ("", heading, f"Parameters: {', '.join(names[:_NAMES_SHOWN])}{more}", *rest)


def _about(
    rule: Rule, trace: Trace, signature: KernelSignature, numbers: list[Any]
) -> Iterator[str]:
    program = compile_program(trace, signature, STEP)
    rounding = f" ({signature.weight_format})" * signature.weight.endswith("16")
    yield f"Rule {rule.name}, on {signature.weight} weights{rounding}"
    others = any(spec.scope in (Scope.AXIS, Scope.MATRIX) for spec in program.state)
    size = sum(map(_bytes_per_element, program.state))
    yield f"State: {size:.3g} bytes a parameter" + ", and arrays of other shapes" * others
    yield from _table([_state_row(spec, trace, bands_of(numbers)) for spec in program.state])
    fused = sum(stage.scope is not Scope.MATRIX for stage in program.kernels)
    yield f"A step: {fused} launches, moving {program.bytes_per_element:.3g} bytes a parameter"
    yield from _table([_stage_row(stage) for stage in program.stages])
    yield f"When sharded by rows: {_collectives(trace, signature)}"
    yield f"Can step in backward: {_verdict(program.why_not_in_backward(rule.inputs))}"
    yield f"Lazy rows: {_laziness(trace, program)}"
    yield from map(str, ambiguous_powers(trace))


def _bytes_per_element(spec: StateSpec) -> float:
    sizes = (p.dtype.size / (QUANT_BLOCK if p.ref.space is Space.SCALES else 1) for p in spec.parts)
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
    kept = [
        p.name or "w" for p in stage.writes if p.space in (Space.WEIGHT, Space.BUFFER, Space.SCALAR)
    ]
    reduced = sum(bool(p.fold) for p in stage.writes)
    deeds = [f"writes {', '.join(kept)}"] * bool(kept) + [_count(reduced, "reduction")] * bool(
        reduced
    )
    return kinds.get(stage.scope, "matrices, in torch"), "; ".join(deeds)


def _collectives(trace: Trace, signature: KernelSignature) -> str:
    program = compile_program(trace, replace(signature, sharded=signature.sharded or (0,)), STEP)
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
