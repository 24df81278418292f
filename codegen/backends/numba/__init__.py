"""Numba source, on the vector type of `runtime/backends/numba/simd`."""

from symstep.codegen.emit.dialect import Dialect

NUMBA = Dialect(
    name="numba",
    dtype="simd.{}",
    constant="simd.cast({0}, {dtype})",
    cast="simd.cast({0}, {dtype})",
    bitcast="simd.bitcast({0}, {dtype})",
    where="simd.where({0}, {1}, {2})",
    call="simd.{name}({args})",
    nonfinite="simd.{}",
    special={"quant_max": "simd.quant_max({0}, remaining)"},
)
