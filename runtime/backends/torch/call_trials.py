"""Try the functions that a rule passes to `call` on dummy values, before anything is written."""

from collections.abc import Mapping
from functools import lru_cache
from typing import Any, NamedTuple

import torch
from torch import Tensor

from symstep.codegen.ir import MatrixOp, Node, Op
from symstep.codegen.program import Program

from . import matrix_library
from .matrix_library import CallError

_SPREAD = 1e-4
"""Of a result's largest value. Two runs may differ by less if they only add in another order."""
_REPEATS = 32
"""For a function that draws from torch's generator, as a coin may fall the same way twice."""


class Misfit(NamedTuple):
    equation: str
    problem: str
    cause: BaseException | None


def callee_of(program: Program, node: Node) -> Any:
    number = node.get(MatrixOp).options.get("callee") if node.op is Op.MATRIX else None
    return None if number is None else program.callees[number]


@lru_cache(maxsize=256)
def first_misfit(program: Program, device: torch.device) -> Misfit | None:
    """The first function that cannot take its operands, returns something else, or is random."""
    found = {node for stage in program.kernels for node in stage.body if callee_of(program, node)}
    dtypes: dict[Node, list[torch.dtype]] = {}
    for node in sorted(found, key=lambda node: node.serial):
        fixed = node.get(MatrixOp).options | {"callee": callee_of(program, node)}
        if any(_is_result(x) and x.args[0] not in dtypes for x in node.args):
            continue  # The function before it took no dummy, so the operand's type is unknown.
        try:
            with torch.no_grad(), torch.autocast(device.type, enabled=False):
                if node.name != "call":
                    matrix_library.as_numbers(_dummy(node.args[0], dtypes, "meta"), **fixed)
                elif results := _try_out(node, fixed, dtypes, device):
                    dtypes[node] = [result.dtype for result in results]
        except CallError as error:
            return Misfit(node.owner, str(error), error.__cause__)
    return None


def _try_out(
    node: Node, fixed: Mapping[str, Any], dtypes: Mapping[Node, Any], device: torch.device
) -> list[Tensor] | None:
    """A failure on shapes alone is the function's. One on dummy values may be theirs."""
    results = None
    try:
        results = matrix_library.call(*(_dummy(x, dtypes, "meta") for x in node.args), **fixed)
    except CallError as error:
        if "meta" not in str(error.__cause__).lower():
            raise
    operands = [_dummy(x, dtypes, device) for x in node.args]
    generator = torch.get_rng_state()
    try:
        results = matrix_library.call(*operands, **fixed)
        repeats = 1 if torch.equal(generator, torch.get_rng_state()) else _REPEATS
        again = (matrix_library.call(*operands, **fixed) for _ in range(repeats))
        is_steady = all(all(map(_agree, results, others)) for others in again)
    except CallError as error:
        # A scalar that only a step knows, such as a rank, may decide the shapes.
        if error.__cause__ or any(not x.domain.extent and _constant(x) is None for x in node.args):
            return results
        raise
    if not is_steady:
        raise CallError(
            "gives other results each time, so replicas would drift apart and a run would not "
            "resume. Pass it `normal()` or `uniform()`, or seed a generator in it from `s.t`.",
            fixed["callee"],
            0,
        )
    return results


def _agree(a: Tensor, b: Tensor) -> bool:
    if not (a.numel() and (a.is_floating_point() or a.is_complex())):
        return torch.equal(a, b)
    largest = a.abs().nan_to_num(0.0, 0.0).max().item()
    return torch.allclose(a, b, rtol=0, atol=_SPREAD * largest, equal_nan=True)


def _is_result(node: Node) -> bool:
    return node.op is Op.MATRIX and node.name == "pick"


def _constant(node: Node) -> float | None:
    while node.op in (Op.CAST, Op.BROADCAST):
        node = node.args[0]
    return node.value if node.op is Op.CONSTANT else None


def _dummy(node: Node, dtypes: Mapping[Node, Any], device: Any) -> Tensor:
    """A batch of one. Constants are themselves, and a square matrix is positive definite."""
    shape, dtype = (1, *node.domain.extent), getattr(torch, node.dtype)
    if _is_result(node):
        dtype = dtypes[node.args[0]][node.get(MatrixOp).options["result"]]
    if (value := _constant(node)) is not None:
        return torch.full(shape, value, dtype=dtype, device="cpu" if device == "meta" else device)
    if device == "meta" or len(shape) == 1:
        return torch.full(shape, int(dtype.is_floating_point), dtype=dtype, device=device)
    # Not `rand`, which `vmap` refuses. Multiples of the golden ratio have no ties either.
    x = torch.arange(1, torch.Size(shape).numel() + 1, dtype=torch.float64, device="cpu")
    x = x.mul_(0.6180339887498949).frac_().view(shape)
    if len(shape) > 2 and shape[-1] == shape[-2]:
        x = (x + x.mT) / (2 * shape[-1]) + torch.eye(shape[-1], device="cpu")
    return x.to(dtype).to(device)
