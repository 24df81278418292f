"""torch source, with a function for each stage. It also spells every back end's matrix stages."""

from dataclasses import replace

from symstep.codegen.emit.dialect import Dialect
from symstep.codegen.ir import LINALG, DType
from symstep.rules.language.shapes import SENSITIVE

TORCH = Dialect(
    name="torch",
    dtype="torch.{}",
    constant="torch.full((), {0}, dtype={dtype}, device=device)",
    cast="{0}.to({dtype})",
    bitcast="{0}.view({dtype})",
    where="torch.where({0}, {1}, {2})",
    call="torch.{name}({args})",
    special={"quant_max": "quant_blocks.max({0})", "branch": "matrix.branch({args})"},
)

WATCHED = replace(TORCH, around="watch({serial}, {0})")
"""Shows every value to an observer, to find where a NaN arises or digits are lost."""

_CAREFUL = "derivatives.apply(torch.{name}, {args})"
DIFFERENTIABLE = replace(
    TORCH,
    call=_CAREFUL,
    special={
        **TORCH.special,
        **{(name, dtype): _CAREFUL for name in ("mul", "div") for dtype in (DType.F32, DType.F64)},
        **dict.fromkeys(("product", "call", "fold_max"), "derivatives.{name}({args})"),
        **{LINALG + name: "derivatives.guarded(matrix.{name}, {args})" for name in SENSITIVE},
        LINALG + "matrix_power": "derivatives.matrix_power({args})",
    },
)
"""Has a derivative of zero wherever torch's would be NaN or infinite."""
