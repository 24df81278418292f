"""Combinations that would give a different result from the equations', and are refused."""

from collections.abc import Sequence

from symstep.codegen.ir import Kind
from symstep.rules.language import Rule, RuleError, nodes

from .callers import has_other_ranks
from .members import Member, is_of_fsdp1
from .options import Options

_FLATTENERS = "FSDP1 and DeepSpeed hand the optimizer flat partitions"


def check(
    members: Sequence[Member], rules: dict[str, Rule], options: Options, is_partitioned: bool
) -> None:
    if options.in_backward and has_other_ranks():
        raise ValueError("in_backward=True would step before other ranks' gradients are added in.")
    if options.skip_nonfinite and (options.in_backward or is_partitioned):
        other = "in_backward=True" if options.in_backward else "ZeroRedundancyOptimizer"
        raise ValueError(
            f"skip_nonfinite=True needs every gradient at once, and {other} hides some."
        )
    for member in members:
        if problem := _problem(member, rules[member.trace.name], options, is_partitioned):
            with member.blamed():
                raise RuleError(problem)


def _problem(member: Member, rule: Rule, options: Options, is_partitioned: bool) -> str | None:
    program, trace = member.program, member.trace
    if options.in_backward and (reason := program.why_not_in_backward(rule.inputs)):
        return f"in_backward=True cannot be used, as {reason}."
    if is_partitioned and program.model_transfers:
        return (
            "it reduces over the whole model, and ZeroRedundancyOptimizer shows each rank only "
            "some parameters. Clip before the step, or shard with FSDP2."
        )
    if member.is_flattened:
        reads_shape = trace.rank is not None or trace.atoms(nodes.Numel) | trace.atoms(nodes.Size)
        reduces = program.transfers or program.places(Kind.PARTIAL, Kind.SCRATCH)
        if reads_shape or reduces or trace.uses_noise or options.skip_nonfinite:
            return f"it needs whole tensors, and {_FLATTENERS}. Use FSDP2."
        if options.in_backward or (trace.views and not is_of_fsdp1(member.param)):
            return f"a view or in_backward=True needs the model's own weights, and {_FLATTENERS}."
    return None
