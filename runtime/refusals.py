"""Combinations that would give a different result from the equations', and are refused."""

from collections.abc import Sequence
from typing import Any

import torch.distributed as dist

from symstep.codegen.ir import Kind
from symstep.rules.language import Rule, RuleError, nodes
from symstep.rules.language.errors import callers

from .members import Member
from .options import Options

_ZERO = "torch.distributed.optim.zero_redundancy_optimizer"


def partitioning_wrapper() -> Any:
    """The ZeroRedundancyOptimizer that is building this optimizer, if there is one."""
    frames = (f for f in callers() if f.f_globals.get("__name__") == _ZERO)
    return next((frame.f_locals.get("self") for frame in frames), None)


def check(
    members: Sequence[Member], rules: dict[str, Rule], options: Options, is_partitioned: bool
) -> None:
    if options.in_backward and _has_other_ranks():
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


def _has_other_ranks() -> bool:
    return dist.is_available() and dist.is_initialized() and dist.get_world_size() > 1


def _problem(member: Member, rule: Rule, options: Options, is_partitioned: bool) -> str | None:
    program, trace, param = member.program, member.trace, member.param
    if options.in_backward and (reason := program.why_not_in_backward(rule.inputs)):
        return f"in_backward=True cannot be used, as {reason}."
    if is_partitioned and program.model_transfers:
        return (
            "it reduces over the whole model, and ZeroRedundancyOptimizer shows each rank only "
            "some parameters. Clip before the step, or shard with FSDP2."
        )
    if hasattr(param, "_fsdp_flattened") or hasattr(param, "_is_flat_param"):
        reads_shape = trace.rank is not None or trace.atoms(nodes.Numel) | trace.atoms(nodes.Size)
        if (
            reads_shape
            or program.places(Kind.PARTIAL, Kind.SCRATCH)
            or trace.uses_noise
            or options.skip_nonfinite
        ):
            return "it needs whole tensors, and FSDP1 has flattened and cut them. Use FSDP2."
    return None
