"""Convert between vectors of float32 and the bits of float16.

For a processor that has no instruction for it, LLVM would call a library that Numba does not load,
and the process would crash. There the conversions are written out in integers.
"""

from llvmlite import ir

from .processor import processor

_SINGLE, _HALF, _I32, _I16 = ir.FloatType(), ir.HalfType(), ir.IntType(32), ir.IntType(16)
_BIAS = 127 - 15 << 23
"""The difference between the exponents' offsets, in its place in a float32."""


def widen(builder: ir.IRBuilder, bits: ir.Value) -> ir.Value:
    singles, halves, words = (ir.VectorType(x, bits.type.count) for x in (_SINGLE, _HALF, _I32))
    if _has_instructions():
        return builder.fpext(builder.bitcast(bits, halves), singles)
    word = builder.zext(bits, words)
    magnitude = builder.and_(word, words(0x7FFF))
    normal = builder.add(builder.shl(magnitude, words(13)), words(_BIAS))
    subnormal = builder.fmul(builder.sitofp(magnitude, singles), singles(2.0**-24))
    is_subnormal = builder.icmp_signed("<", magnitude, words(0x0400))
    is_finite = builder.icmp_signed("<", magnitude, words(0x7C00))
    result = builder.select(is_subnormal, builder.bitcast(subnormal, words), normal)
    result = builder.select(is_finite, result, builder.add(normal, words(_BIAS)))
    sign = builder.shl(builder.xor(word, magnitude), words(16))
    return builder.bitcast(builder.or_(result, sign), singles)


def narrow(builder: ir.IRBuilder, values: ir.Value) -> ir.Value:
    """Round to the nearest, and a tie to the even."""
    singles = values.type
    halves, words, shorts = (ir.VectorType(x, singles.count) for x in (_HALF, _I32, _I16))
    if _has_instructions():
        return builder.bitcast(builder.fptrunc(values, halves), shorts)
    word = builder.bitcast(values, words)
    magnitude = builder.and_(word, words(0x7FFFFFFF))
    is_odd = builder.and_(builder.lshr(magnitude, words(13)), words(1))
    nudged = builder.add(builder.add(magnitude, is_odd), words(0xFFF - _BIAS))
    # Just above one half, float32 has the spacing of float16's subnormals.
    lifted = builder.fadd(builder.bitcast(magnitude, singles), singles(0.5))
    result = words(0x7E00)  # NaN.
    for limit, below in (
        (0x7F800001, words(0x7C00)),
        (127 + 16 << 23, builder.lshr(nudged, words(13))),
        (127 - 14 << 23, builder.and_(builder.bitcast(lifted, words), words(0x7FF))),
    ):
        result = builder.select(builder.icmp_signed("<", magnitude, words(limit)), below, result)
    sign = builder.lshr(builder.xor(word, magnitude), words(16))
    return builder.trunc(builder.or_(result, sign), shorts)


def _has_instructions() -> bool:
    target = processor()
    return "+f16c" in target.features or target.triple.startswith(("aarch64", "arm64"))
