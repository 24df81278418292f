"""torch source, with a function for each stage."""

from symstep.codegen.emit.dialect import Dialect

TORCH = Dialect(
    name="torch",
    dtype="torch.{}",
    constant="torch.full((), {0}, dtype={dtype}, device=device)",
    cast="{0}.to({dtype})",
    bitcast="{0}.view({dtype})",
    where="torch.where({0}, {1}, {2})",
    call="torch.{name}({args})",
    special={"quant_max": "groups.max({0})"},
)
