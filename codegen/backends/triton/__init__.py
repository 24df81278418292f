"""Triton source."""

from dataclasses import replace

from symstep.codegen.emit.dialect import Dialect
from symstep.codegen.ir import DType, Op
from symstep.codegen.program import Program, Stage


def _for_stage(stage: Stage, program: Program) -> Dialect:
    """Beside compact state, exact division gains nothing, and costs a third of the registers."""
    has_stairs = any(x.op is Op.CALL and x.name in ("floor", "ceil", "fmod") for x in stage.body)
    return _WITHIN_2_ULPS if program.has_rounded_state and not has_stairs else TRITON


TRITON = Dialect(
    name="triton",
    dtype="tl.{}",
    constant="tl.full((), {0}, {dtype})",
    cast="{0}.to({dtype})",
    bitcast="{0}.to({dtype}, bitcast=True)",
    where="tl.where({0}, {1}, {2})",
    call="libdevice.{name}({args})",
    for_stage=_for_stage,
    special={
        "quant_max": "quant_max({0}, in1)",
        "abs": "tl.abs({0})",
        "floor": "tl.floor({0})",
        "ceil": "tl.ceil({0})",
        "maximum": "tl.maximum({0}, {1}, tl.PropagateNan.ALL)",
        "minimum": "tl.minimum({0}, {1}, tl.PropagateNan.ALL)",
        "sqrt": "tl.sqrt({0})",
        # Triton's default float32 forms are approximate, and its root flushes subnormals.
        ("sqrt", DType.F32): "tl.sqrt_rn({0})",
        ("div", DType.F32): "tl.div_rn({0}, {1})",
        ("constant", DType.BOOL): "tl.full((), {0}, tl.int1)",
    },
)

_WITHIN_2_ULPS = replace(
    TRITON,
    special={k: form for k, form in TRITON.special.items() if k != ("div", DType.F32)}
    | {("sqrt", DType.F32): "libdevice.sqrt({0})"},
)
