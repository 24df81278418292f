"""Combinations that would give a different result from the equations', and are refused."""

from collections.abc import Sequence

from symstep.codegen.ir import Space
from symstep.rules.language import Rule, RuleError, nodes
from symstep.runtime.callers import has_other_ranks
from symstep.runtime.internals import is_of_fsdp1
from symstep.runtime.options import Options

from .bind import BoundParam

_FLATTENERS = "FSDP1 and DeepSpeed hand the optimizer flat partitions"


def check(
    bound_params: Sequence[BoundParam],
    rules: dict[str, Rule],
    options: Options,
    is_partitioned: bool,
) -> None:
    if options.in_backward and has_other_ranks():
        raise ValueError("in_backward=True would step before other ranks' gradients are added in.")
    if options.skip_nonfinite and (options.in_backward or is_partitioned):
        other = "in_backward=True" if options.in_backward else "ZeroRedundancyOptimizer"
        raise ValueError(
            f"skip_nonfinite=True needs every gradient at once, and {other} hides some."
        )
    for bound in bound_params:
        if problem := _problem(bound, rules[bound.trace.name], options, is_partitioned):
            with bound.blamed():
                raise RuleError(problem)


def _problem(bound: BoundParam, rule: Rule, options: Options, is_partitioned: bool) -> str | None:
    program, trace = bound.program, bound.trace
    if options.in_backward and (reason := program.why_not_in_backward(rule.inputs)):
        return f"in_backward=True cannot be used, as {reason}."
    if is_partitioned and program.model_transfers:
        return (
            "it reduces over the whole model, and ZeroRedundancyOptimizer shows each rank only "
            "some parameters. Clip before the step, or shard with FSDP2."
        )
    if bound.is_flattened:
        reads_shape = trace.rank is not None or trace.atoms(nodes.Numel) | trace.atoms(nodes.Size)
        reduces = program.transfers or program.refs(Space.PARTIAL, Space.SCRATCH)
        if reads_shape or reduces or trace.uses_noise or options.skip_nonfinite:
            return f"it needs whole tensors, and {_FLATTENERS}. Use FSDP2."
        if options.in_backward or (trace.views and not is_of_fsdp1(bound.param)):
            return f"a view or in_backward=True needs the model's own weights, and {_FLATTENERS}."
    return None
