"""What the variants in one optimizer must agree on: model reductions and model-wide state."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from sympy import Basic

from symstep.codegen.ir import Node, Op, Ref, Scope, Space, reachable
from symstep.codegen.lower.reductions import reduction_key
from symstep.codegen.program import Program
from symstep.codegen.tasks import Contribution
from symstep.rules.language import RuleError, Trace
from symstep.rules.language.errors import Location
from symstep.rules.language.nodes import MatrixFunction, Reduction


class _Use(NamedTuple):
    trace: Trace
    location: Location
    written: Reduction
    portable: Reduction | None
    """The same reduction in terms of `w` and `g`, if it reads nothing else."""


def contributions(programs: Mapping[Trace, Program]) -> dict[Trace, tuple[Contribution, ...]]:
    """For each variant, the model reductions of others that its tensors must take part in."""
    uses: dict[str, list[_Use]] = {}
    for trace, program in programs.items():
        for key, use in _uses(trace, program).items():
            uses.setdefault(key, []).append(use)
    owed: dict[Trace, tuple[Contribution, ...]] = dict.fromkeys(programs, ())
    for users in uses.values():
        first = users[0]
        is_portable = first.portable is not None and len({use.portable for use in users}) == 1
        for trace in programs.keys() - {use.trace for use in users}:
            if is_portable and first.portable is not None:
                owed[trace] += (Contribution(first.trace.name, first.portable),)
            elif trace.name == first.trace.name:
                raise RuleError(
                    f"`{first.written}` spans every group of this rule, but the settings of some "
                    "groups leave it out. Compute it in every branch, or from `w` and `g` alone.",
                    first.location,
                    trace.name,
                )
    return owed


def _uses(trace: Trace, program: Program) -> dict[str, _Use]:
    live = {transfer.key for transfer in program.model_transfers}
    if not live:
        return {}
    portable: dict[Basic, Basic] = {symbol: symbol for symbol in (trace.weight, trace.gradient)}
    for assignment in trace.assignments:
        if _is_portable(assignment.value, portable):
            portable[assignment.symbol] = assignment.value.xreplace(portable)
    start = trace.location
    values = [(a.value, a.location) for a in trace.assignments]
    uses = {}
    for value, location in values + [(variable.initial, start) for variable in trace.state]:
        for reduction in sorted(value.atoms(Reduction), key=lambda found: found.site):
            if (key := reduction_key(trace.name, reduction)) in live:
                is_portable = _is_portable(reduction, portable)
                inlined = reduction.xreplace(portable) if is_portable else None
                uses[key] = _Use(trace, location, reduction, inlined)
    return uses


def _is_portable(value: Basic, portable: Mapping[Basic, Basic]) -> bool:
    """Whether a tensor of any shape, under any rule, can compute it."""
    along_axes = any(reduction.axes is not None for reduction in value.atoms(Reduction))
    return value.free_symbols <= portable.keys() and not (along_axes or value.has(MatrixFunction))


class SharedState(NamedTuple):
    """How a program advances its model-wide state."""

    recipes: dict[str, Any]
    """Equal in two programs if they do so by the same operations."""
    hyperparameters: list[str]


def shared_state(program: Program) -> SharedState:
    refs = {Ref(Space.SCALAR, s.key) for s in program.state if s.scope is Scope.MODEL}
    stores = {p.name: x for stage in program.kernels for p, x in stage.writes.items() if p in refs}
    nodes = reachable(stores.values(), lambda node: node.op is Op.EXCHANGE)
    digests: dict[Node, int] = {}
    for node in nodes:
        operands = () if node.op is Op.EXCHANGE else (digests[arg] for arg in node.args)
        digests[node] = hash((node.op, repr(node.attribute), *operands))
    loaded = [node.get(Ref) for node in nodes if node.op is Op.LOAD]
    return SharedState(
        {key: digests[value] for key, value in stores.items()},
        [ref.name for ref in loaded if ref.space is Space.HYPERPARAMETER],
    )
