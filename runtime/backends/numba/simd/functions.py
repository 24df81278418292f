"""Casts, selection and the elementary functions, on vectors."""

from functools import partial
from typing import Any

from llvmlite import binding, ir
from numba import types
from numba.extending import intrinsic

from symstep.codegen.composites.functions import PRIMITIVES
from symstep.runtime.backends.numba.libtorch import address_of

from .processor import processor
from .vector import Emitter, Vector, call, common, convert, gather, lane, lanewise, pick

_INTRINSICS = {"abs": "fabs", "floor": "floor", "ceil": "ceil", "sqrt": "sqrt"}
_SLEEF_ACCURACY = {
    "erfc": "_u15",
    "hypot": "_u05",
    "fmod": "",
    "atan2": "_u35",
    "atan": "_u35",
    "tanh": "_u35",
}
"""In tenths of an ulp, if not 1. The last three are much quicker so, and near CUDA's."""
_REGISTER_BITS = {"+avx512f": 512, "+avx2": 256}


@intrinsic
def cast(typing: Any, value: Any, dtype: Any) -> Any:
    to = Vector(dtype.instance_type, getattr(value, "lanes", 1))
    return to(value, dtype), lambda context, builder, _, args: convert(builder, args[0], value, to)


@intrinsic
def bitcast(typing: Any, value: Any, dtype: Any) -> Any:
    to = Vector(dtype.instance_type, value.lanes)
    return to(value, dtype), lambda context, builder, _, args: builder.bitcast(args[0], to.llvm)


@intrinsic
def where(typing: Any, condition: Any, if_true: Any, if_false: Any) -> Any:
    operands = condition, if_true, if_false
    result = common(if_true, if_false, condition)
    assert result is not None

    def generate(context: Any, builder: ir.IRBuilder, signature: Any, args: Any) -> ir.Value:
        targets = Vector(types.boolean, result.lanes), result, result
        return builder.select(*map(partial(convert, builder), args, operands, targets))

    return result(*operands), generate


def extreme(builder: ir.IRBuilder, symbol: str, a: ir.Value, b: ir.Value) -> ir.Value:
    """The larger or the smaller of two values. NaN wins."""
    takes_a = builder.or_(builder.fcmp_ordered(symbol, a, b), builder.fcmp_unordered("!=", a, a))
    return builder.select(takes_a, a, b)


def _sleef(name: str, bits: int, register_bits: int) -> str:
    accuracy = _SLEEF_ACCURACY.get(name, "_u10")
    return f"Sleef_{name}{'f' if bits == 32 else 'd'}{register_bits // bits}{accuracy}"


def _emit(name: str, context: Any, builder: ir.IRBuilder, vector: Vector, *args: Any) -> ir.Value:
    if name in _INTRINSICS:
        return call(builder, f"llvm.{_INTRINSICS[name]}.{vector.suffix}", vector.llvm, *args)
    if name in ("maximum", "minimum"):
        return extreme(builder, ">" if name == "maximum" else "<", *args)
    bits = vector.dtype.bitwidth
    features = processor().features
    register_bits = next((n for feature, n in _REGISTER_BITS.items() if feature in features), 0)
    symbol = _sleef(name, bits, register_bits)
    if vector.lanes == 1 or not binding.address_of_symbol(symbol):
        symbol, kind = name + "f" * (bits == 32), vector.llvm.element
        lanes = ([lane(builder, arg, index) for arg in args] for index in range(vector.lanes))
        return gather(builder, [call(builder, symbol, kind, *scalars) for scalars in lanes])
    width = register_bits // bits
    results = []
    for start in range(0, vector.lanes, width):
        registers = [pick(builder, arg, range(start, start + width)) for arg in args]
        results.append(call(builder, symbol, registers[0].type, *registers))
    while len(results) > 1:
        width *= 2
        pairs = zip(results[::2], results[1::2], strict=True)
        results = [pick(builder, low, range(width), high) for low, high in pairs]
    return results[0]


def _define(name: str, arity: int) -> Any:
    emit: Emitter = partial(_emit, name)

    def unary(typing: Any, x: Any) -> Any:
        return lanewise(emit, [x])

    def binary(typing: Any, x: Any, y: Any) -> Any:
        return lanewise(emit, [x, y])

    # torch carries SLEEF's vector functions. Cached code finds them again by name.
    for symbol in (_sleef(name, bits, n) for bits in (32, 64) for n in _REGISTER_BITS.values()):
        if address := address_of(symbol):
            binding.add_symbol(symbol, address)
    return intrinsic(unary if arity == 1 else binary)


ELEMENTARY = {name: _define(name, arity) for name, arity in PRIMITIVES.items()}
