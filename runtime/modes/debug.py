"""Find the equation that would first give NaN or infinity, before a step is taken."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from symstep.codegen.ir import WEIGHT, DType, Node, Op, Ref, Space, reachable
from symstep.rules.language import Trace
from symstep.rules.language.errors import Location
from symstep.runtime.backends.torch import pure
from symstep.runtime.backends.torch.watching import Watch
from symstep.runtime.description import StepDescription
from symstep.runtime.internals import sparse_parts
from symstep.runtime.params.bind import BoundParam

from . import live

_ELEMENTWISE = set(Op) - {Op.REDUCE, Op.EXCHANGE, Op.MATRIX}
_OPERATIONS = {
    Op.DIV: "a division",
    Op.MUL: "a product",
    Op.ADD: "a sum",
    Op.SUB: "a difference",
    Op.REDUCE: "a reduction",
    Op.EXCHANGE: "a reduction over the model",
    Op.MATRIX: "a matrix function",
    Op.BROADCAST: "rounding a scalar to the elements' type",
}


class Fault(NamedTuple):
    """`equation` is None if the fault came in with the weight, the gradient or the state."""

    parameter: str
    rule: str
    location: Location | None
    equation: str | None
    problem: str

    def __str__(self) -> str:
        if self.equation is None:
            return f"For {self.parameter}, {self.problem}."
        where = f"{self.location}, rule {self.rule!r}"
        return f"{where}: for {self.parameter}, `{self.equation}` {self.problem}."


class NonFiniteError(FloatingPointError):
    """A step would store NaN or infinity. `fault` says where it arises."""

    def __init__(self, fault: Fault) -> None:
        super().__init__(fault)
        self.fault = fault


def require_finite_step(optimizer: Any, inputs: Mapping[str, Any]) -> None:
    """Raise `NonFiniteError` if the next step would store NaN or infinity. Nothing is written."""
    step = live.describe(optimizer)
    if (fault := first_fault(step, inputs)) and not _is_skipped(step, inputs):
        raise NonFiniteError(fault)


def _is_skipped(step: StepDescription, inputs: Mapping[str, Any]) -> bool:
    if not step.options.skip_nonfinite:
        return False
    grads = (job.gradient for job in live.jobs_of(step, inputs).values())
    return any(grad is not None and not grad.isfinite().all() for grad in grads)


@torch.no_grad()
def first_fault(step: StepDescription, inputs: Mapping[str, Any]) -> Fault | None:
    """Take the step in plain torch, and if it ends badly, again while watching each operation."""
    found = live.jobs_of(step, inputs)
    jobs, visited = list(found.values()), [_visited(step, bound) for bound in found]
    try:
        results = pure.run(jobs)
    except RuntimeError:  # A decomposition raises on NaN.
        if fault := next(_bad_inputs(found), None):
            return fault
        raise
    spoilt = [dict(_spoilt(*parts)) for parts in zip(jobs, results, visited, strict=True)]
    return _blame(found, spoilt) if any(spoilt) else None


def _blame(found: Mapping[BoundParam, pure.Job], spoilt: Sequence[dict[Ref, Tensor]]) -> Fault:
    jobs, labels = list(found.values()), [bound.label for bound in found]
    seen: list[dict[int, Tensor]] = [{} for _ in jobs]
    results = pure.run(jobs, watches=[_watch(masks) for masks in seen])
    kernels = (result.program.kernels if result.program else [] for result in results)
    writes = [{ref: x for stage in stages for ref, x in stage.writes.items()} for stages in kernels]
    origins = {}
    for n, (written, masks) in enumerate(zip(writes, seen, strict=True)):
        nodes = reachable(written.values())
        roots = {written[ref]: mask for ref, mask in spoilt[n].items() if ref in written}
        # A parameter may spoil a model reduction, and come out well itself.
        exchanges = (x for x in nodes if x.op is Op.EXCHANGE and x.serial in masks)
        if origin := _origin(nodes, roots | {x: masks[x.serial] for x in exchanges}, masks):
            origins[n] = origin
    if origins:
        n = min(origins, key=lambda n: _precedence(origins[n]))
        return _fault(labels[n](), jobs[n].trace, origins[n])
    # No operation is at fault: a value is left as it was, stored as it was given, or rounded.
    n, ref = next((n, ref) for n, refs in enumerate(spoilt) for ref in refs)
    trace = jobs[n].trace
    if ref not in writes[n]:
        return _came_in(labels[n](), trace, ref)
    problem = f"leaves the range of {jobs[n].weight.dtype}" if ref == WEIGHT else "is not finite"
    where = line_of(trace, ref.name or trace.new_weight.name)
    return Fault(labels[n](), trace.name, *where, problem)


def _precedence(origin: Node) -> tuple[bool, bool, int]:
    """What came in bad is first. A model reduction is last, as it may pass on another's fault."""
    return origin.op is not Op.LOAD, origin.op is Op.EXCHANGE, origin.serial


def line_of(trace: Trace, name: str) -> tuple[Location, str]:
    """The line and the text of the equation for a symbol or a state of this name."""
    finals = {variable.name: variable.final.name for variable in trace.state}
    for wanted in (name, finals.get(name)):
        for a in trace.assignments:
            if a.symbol.name == wanted:
                return a.location, f"{a.symbol} = {a.value}"
    return trace.location, name


def _bad_inputs(jobs: Mapping[BoundParam, pure.Job]) -> Iterator[Fault]:
    for bound, job in jobs.items():
        for kind, value in ((Space.GRADIENT, job.gradient), (Space.WEIGHT, job.weight)):
            if value is not None and not value.isfinite().all():
                yield _came_in(bound.label(), job.trace, Ref(kind))


def _came_in(parameter: str, trace: Trace, ref: Ref) -> Fault:
    what = f"the state `{ref.name}`" if ref.name else f"the {ref.space}"
    return Fault(parameter, trace.name, None, None, f"{what} is not finite before the step")


def _visited(step: StepDescription, bound: BoundParam) -> Tensor | bool:
    """A lazy step leaves alone the rows that a sparse gradient does not list."""
    param = bound.param
    grad = param.grad
    if grad is None or not (grad.is_sparse and step.groups[bound.group]["lazy"]):
        return True
    mask = torch.zeros_like(param, dtype=torch.bool)
    mask[tuple(sparse_parts(grad)[0])] = True
    return mask


def _spoilt(job: pure.Job, result: pure.Result, visited: Any) -> Iterator[tuple[Ref, Tensor]]:
    """Where the step stores what is not finite. State may keep an infinity that it starts at."""
    if not job.is_active:
        return
    masks = {WEIGHT: ~result.weight.isfinite()}
    for key, (shape, start) in job.layout.items():
        value = result.state[key]
        kind = Space.SCALAR if shape is None else Space.BUFFER
        masks[Ref(kind, key)] = ~value.isfinite() & (value != start)
    for ref, mask in masks.items():
        mask = mask & visited if mask.shape == job.weight.shape else mask
        if mask.any():
            yield ref, mask


def _watch(masks: dict[int, Tensor]) -> Watch:
    """Keep each condition, and where each number is not finite."""

    def watch(serial: int, value: Any) -> None:
        if isinstance(value, list):
            value = torch.cat([x.flatten() for x in value]).sum()
        if isinstance(value, Tensor) and value.dtype is torch.bool:
            masks[serial] = value
        elif isinstance(value, Tensor) and (bad := ~value.isfinite()).any():
            masks[serial] = bad

    return watch


def _origin(nodes: list[Node], roots: dict[Node, Tensor], seen: dict[int, Tensor]) -> Node | None:
    """Follow bad elements back, through only those arms of a `where` that were taken."""
    wanted, origins = dict(roots), []
    for node in reversed(nodes):
        if node not in wanted or node.dtype is DType.BOOL or node.serial not in seen:
            continue
        mask = _fitted(wanted[node], seen[node.serial]) & seen[node.serial]
        is_hyperparameter = node.op is Op.LOAD and node.get(Ref).space is Space.HYPERPARAMETER
        if not mask.any() or is_hyperparameter:  # An infinite limit is no fault in itself.
            continue
        origins.append(node)
        args = node.args
        shares = [mask if node.op in _ELEMENTWISE else mask.any()] * len(args)
        if node.op is Op.WHERE and args[0].serial in seen:
            shares[1:] = mask & seen[args[0].serial], mask & ~seen[args[0].serial]
        for arg, share in zip(args, shares, strict=True):
            if arg.serial in seen:
                wanted[arg] = _fitted(share, seen[arg.serial]) | wanted.get(arg, False)
    return min(origins, key=lambda node: (node.op is not Op.LOAD, node.serial), default=None)


def _fitted(mask: Tensor, like: Tensor) -> Tensor:
    """Whether any element of a mask falls on each element of a tensor that was broadcast."""
    try:
        return torch.broadcast_tensors(mask, like)[0].int().sum_to_size(like.shape) > 0
    except RuntimeError:
        return mask.any().expand(like.shape)


def _fault(parameter: str, trace: Trace, origin: Node) -> Fault:
    if origin.op is Op.LOAD:
        return _came_in(parameter, trace, origin.get(Ref))
    operation = origin.name if origin.op is Op.CALL else _OPERATIONS.get(origin.op)
    problem = "gives NaN or infinity" + (f", first in {operation}" if operation else "")
    return Fault(parameter, trace.name, *line_of(trace, origin.owner), problem)
