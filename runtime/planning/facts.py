"""What the host tells a kernel about each tensor: its size, position and seed."""

import math
from collections.abc import Sequence

from symstep.codegen.ir import TensorFact
from symstep.rules.language import RuleError
from symstep.runtime.backends.torch.library import seed_of
from symstep.runtime.groups import Group
from symstep.runtime.launch.batch import KernelBatch
from symstep.runtime.params import layout
from symstep.runtime.params.bind import BoundParam, index_dims


def fill(batch: KernelBatch, groups: Sequence[Group]) -> None:
    for ref in batch.program.columns.facts:
        fact = TensorFact(ref.name)
        batch.set_column(ref, [_value_of(fact, ref.number, x, groups) for x in batch.bound_params])


def _value_of(fact: TensorFact, argument: int, bound: BoundParam, groups: Sequence[Group]) -> float:
    shape = bound.adapter.shape
    match fact:
        case TensorFact.ACTIVE:
            return 0.0
        case TensorFact.NUMEL:
            return math.prod(shape)
        case TensorFact.INDEX_BASE:
            strides = layout.strides_for(shape, range(len(shape)))
            return sum(at * n for at, n in zip(bound.adapter.offsets, strides, strict=True))
        case TensorFact.SIZE if -len(shape) <= argument < len(shape):
            return shape[argument]
        case TensorFact.SIZE:
            with bound.blamed():
                raise RuleError(f"`size` asks for axis {argument}. Branch on `w.ndim` first.")
        case TensorFact.NOISE_KEY:
            return seed_of(groups[bound.group]["seed"], bound.position)
    dims = index_dims(bound.adapter)
    _, stride, logical_stride = dims[argument]
    if fact is TensorFact.INVERSE_STRIDE:
        return math.nextafter(1 / stride, 2)  # Rounded up, so that no quotient falls just short.
    # The quotient by this stride also counts in the quotient by the one inside it.
    inner_size, _, inner_logical_stride = dims[argument - 1] if argument else (0, 0, 0)
    return logical_stride - inner_size * inner_logical_stride
