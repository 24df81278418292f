"""The IR itself as text, for people to read."""

from symstep.codegen.emit.dialect import Dialect

IR = Dialect(
    name="ir",
    inlines=False,
    dtype="{}",
    constant="{0}",
    cast="{dtype}({0})",
    bitcast="bitcast({0}, {dtype})",
    where="where({0}, {1}, {2})",
    call="{name}({args})",
    special={"quant_max": "quant_max({0})", "branch": "({1} if {0} else {2})"},
)
