"""How each back end spells the IR. All three share Python's operators."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from math import prod

from .grids import FLAT, Grid
from .ir import DType, Op, Scope
from .program import Program, Stage


@dataclass(frozen=True)
class Dialect:
    name: str
    block: int
    """The elements of one unit of work on the flat grid."""
    dtype: str
    constant: str
    cast: str
    bitcast: str
    where: str
    call: str
    widest_tile: int = 2**31
    largest_tile: int = 2**62
    nonfinite: str = 'float("{}")'
    special: Mapping[str | tuple[str, DType], str] = field(default_factory=dict)
    """Spellings that replace the usual one, by operation or by operation and type."""

    def tile(self, grid: Grid) -> tuple[int, ...]:
        return grid.tile(self.widest_tile, self.block if grid == FLAT else self.largest_tile)

    @property
    def template(self) -> str:
        return f"{self.name}.py.j2"


TRITON = Dialect(
    name="triton",
    # Eight elements for each of 128 threads, so that 16-bit buffers get 128-bit accesses too.
    block=1024,
    widest_tile=128,
    largest_tile=2048,
    dtype="tl.{}",
    constant="tl.full((), {0}, {dtype})",
    cast="{0}.to({dtype})",
    bitcast="{0}.to({dtype}, bitcast=True)",
    where="tl.where({0}, {1}, {2})",
    call="libdevice.{name}({args})",
    special={
        "group_max": "group_max({0}, in1)",
        "abs": "tl.abs({0})",
        "floor": "tl.floor({0})",
        "ceil": "tl.ceil({0})",
        "maximum": "tl.maximum({0}, {1}, tl.PropagateNan.ALL)",
        "minimum": "tl.minimum({0}, {1}, tl.PropagateNan.ALL)",
        "sqrt": "tl.sqrt({0})",
        # Triton's plain float32 forms are approximate, and its root flushes subnormals.
        ("sqrt", DType.F32): "tl.sqrt_rn({0})",
        ("div", DType.F32): "tl.div_rn({0}, {1})",
        ("constant", DType.BOOL): "tl.full((), {0}, tl.int1)",
    },
)

_TRITON_WITHIN_2_ULPS = replace(
    TRITON,
    special={k: form for k, form in TRITON.special.items() if k != ("div", DType.F32)}
    | {("sqrt", DType.F32): "libdevice.sqrt({0})"},
)

NUMBA = Dialect(
    name="numba",
    block=16384,
    widest_tile=2048,
    largest_tile=65536,
    dtype="simd.{}",
    constant="simd.cast({0}, {dtype})",
    cast="simd.cast({0}, {dtype})",
    bitcast="simd.bitcast({0}, {dtype})",
    where="simd.where({0}, {1}, {2})",
    call="simd.{name}({args})",
    nonfinite="simd.{}",
    special={"group_max": "simd.group_max({0}, remaining)"},
)

TORCH = Dialect(
    name="torch",
    block=2**18,
    dtype="torch.{}",
    constant="torch.full((), {0}, dtype={dtype}, device=device)",
    cast="{0}.to({dtype})",
    bitcast="{0}.view({dtype})",
    where="torch.where({0}, {1}, {2})",
    call="torch.{name}({args})",
    special={"group_max": "groups.max({0})"},
)

IR = Dialect(
    name="ir",
    block=0,
    dtype="{}",
    constant="{0}",
    cast="{dtype}({0})",
    bitcast="bitcast({0}, {dtype})",
    where="where({0}, {1}, {2})",
    call="{name}({args})",
    special={"group_max": "group_max({0})"},
)

_STAIRS = ("floor", "ceil", "fmod")
DIALECTS = {dialect.name: dialect for dialect in (TRITON, NUMBA, TORCH, IR)}


def dialect_for(stage: Stage, program: Program, backend: Dialect) -> Dialect:
    """Beside compact state, exact division gains nothing, and costs a third of the registers."""
    if stage.scope is Scope.MATRIX and backend is not IR:
        return TORCH
    has_stairs = any(x.op is Op.CALL and x.attribute in _STAIRS for x in stage.body)
    is_rough = backend is TRITON and program.has_rounded_state and not has_stairs
    return _TRITON_WITHIN_2_ULPS if is_rough else backend


def warps_for(stage: Stage, warp_size: int) -> int:
    elements = prod(TRITON.tile(stage.grid)) if stage.grid else 0
    for_a_thread = max(8, 16 // stage.narrowest)  # At least one 16-byte access to each array.
    return max(1, elements // for_a_thread // warp_size)
