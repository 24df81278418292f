"""What the host tells a kernel about each tensor."""

import math

from symstep.codegen.ir import Fact
from symstep.rules.language import RuleError

from . import layout
from .members import Member, index_dims
from .plain.plain_library import seed_of


def value_of(fact: Fact, argument: int, member: Member, seed: int) -> float:
    shape = member.home.shape
    match fact:
        case Fact.ACTIVE:
            return 0.0
        case Fact.NUMEL:
            return math.prod(shape)
        case Fact.INDEX_BASE:
            strides = layout.strides_for(shape, range(len(shape)))
            return sum(at * n for at, n in zip(member.home.offsets, strides, strict=True))
        case Fact.SIZE if -len(shape) <= argument < len(shape):
            return shape[argument]
        case Fact.SIZE:
            with member.blamed():
                raise RuleError(f"`size` asks for axis {argument}. Branch on `w.ndim` first.")
        case Fact.NOISE_KEY:
            return seed_of(seed, member.position)
    dims = index_dims(member.home)
    _, stride, logical_stride = dims[argument]
    if fact is Fact.INVERSE_STRIDE:
        return math.nextafter(1 / stride, 2)  # Rounded up, so that no quotient falls just short.
    # The quotient by this stride also counts in the quotient by the one inside it.
    inner_size, _, inner_logical_stride = dims[argument - 1] if argument else (0, 0, 0)
    return logical_stride - inner_size * inner_logical_stride
