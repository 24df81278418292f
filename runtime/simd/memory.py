"""Loads, stores and the kernels' tables."""

from collections.abc import Callable
from typing import Any

from llvmlite import binding, ir
from numba import types
from numba.extending import intrinsic

from symstep.codegen.ir import TABLES

from .vector import LANES, Vector, call, convert, gather, lane

# Hardware prefetchers stop at each page. This gains 10 to 15% on an Ice Lake Xeon and 4% on a Zen 3
# EPYC, and each does worse at the other's distance.
_PREFETCH_BYTES = 1024 if binding.get_host_cpu_name().startswith("znver") else 2048
_I32 = ir.IntType(32)
_POSITIONS = Vector(types.int64, LANES)


@intrinsic
def tables(typing: Any, context: Any) -> Any:
    """Unpack an array of addresses into the typed tables, and the shares of the blocks."""
    result = types.Tuple([types.CPointer(getattr(types, t)) for t in (*TABLES.values(), "int64")])

    def generate(target: Any, builder: ir.IRBuilder, signature: Any, args: Any) -> ir.Value:
        pointers = [
            builder.inttoptr(
                builder.load(builder.gep(args[0], [_I32(n)])), target.get_value_type(t)
            )
            for n, t in enumerate(result)
        ]
        return target.make_tuple(builder, result, pointers)

    return result(context), generate


@intrinsic
def scalar_at(typing: Any, address: Any) -> Any:
    result = types.CPointer(types.float64)

    def generate(context: Any, builder: ir.IRBuilder, signature: Any, args: Any) -> ir.Value:
        return builder.inttoptr(args[0], context.get_value_type(result))

    return result(address), generate


@intrinsic
def scalar(typing: Any, number: Any) -> Any:
    return Vector(number, 1)(number), lambda context, builder, _, args: gather(builder, args)


@intrinsic
def item(typing: Any, vector: Any) -> Any:
    return vector.dtype(vector), lambda context, builder, _, args: lane(builder, args[0], 0)


@intrinsic
def positions(typing: Any, offset: Any) -> Any:
    def generate(context: Any, builder: ir.IRBuilder, signature: Any, args: Any) -> ir.Value:
        first = convert(builder, args[0], offset, _POSITIONS)
        return builder.add(first, ir.Constant(_POSITIONS.llvm, list(range(LANES))))

    return _POSITIONS(offset), generate


def live_lanes(builder: ir.IRBuilder, remaining: ir.Value) -> ir.Value:
    lanes = Vector(types.int32, LANES)
    limit = convert(builder, remaining, types.int64, lanes)
    return builder.icmp_signed("<", ir.Constant(lanes.llvm, list(range(LANES))), limit)


def _access(
    builder: ir.IRBuilder,
    vector: Vector,
    place: tuple[ir.Value, ir.Value, ir.Value],
    whole: Callable[[ir.Value], Any],
    masked: Callable[[ir.Value, ir.Value], Any],
) -> list[tuple[ir.Value, ir.Block]]:
    """Mask only a tensor's last vector: without AVX-512, masked accesses are slow."""
    address, offset, remaining = place
    address = builder.add(address, builder.mul(offset, offset.type(vector.dtype.bitwidth // 8)))
    pointer = builder.inttoptr(address, vector.llvm.as_pointer())
    ahead = builder.add(address, address.type(_PREFETCH_BYTES))
    ahead = builder.inttoptr(ahead, ir.IntType(8).as_pointer())
    call(builder, "llvm.prefetch.p0", ir.VoidType(), ahead, _I32(0), _I32(3), _I32(1))
    is_whole = builder.icmp_signed(">=", remaining, remaining.type(LANES))
    with builder.if_else(is_whole, likely=True) as (then, otherwise):
        with then:
            results = [(whole(pointer), builder.block)]
        with otherwise:
            results.append((masked(pointer, live_lanes(builder, remaining)), builder.block))
    return results


@intrinsic
def load(typing: Any, address: Any, dtype: Any, offset: Any, remaining: Any) -> Any:
    vector = Vector(dtype.instance_type, LANES)
    name, zeros = f"llvm.masked.load.{vector.suffix}.p0", ir.Constant(vector.llvm, None)

    def generate(context: Any, builder: ir.IRBuilder, signature: Any, args: Any) -> ir.Value:
        branches = _access(
            builder,
            vector,
            (args[0], args[2], args[3]),
            lambda pointer: builder.load(pointer, align=1),
            lambda pointer, mask: call(builder, name, vector.llvm, pointer, _I32(1), mask, zeros),
        )
        loaded = builder.phi(vector.llvm)
        for value, block in branches:
            loaded.add_incoming(value, block)
        return loaded

    return vector(address, dtype, offset, remaining), generate


@intrinsic
def store(typing: Any, address: Any, value: Any, offset: Any, remaining: Any) -> Any:
    vector = Vector(value.dtype, LANES)
    name = f"llvm.masked.store.{vector.suffix}.p0"

    def generate(context: Any, builder: ir.IRBuilder, signature: Any, args: Any) -> ir.Value:
        values = convert(builder, args[1], value, vector)
        _access(
            builder,
            vector,
            (args[0], args[2], args[3]),
            lambda pointer: builder.store(values, pointer, align=1),
            lambda pointer, mask: call(
                builder, name, ir.VoidType(), values, pointer, _I32(1), mask
            ),
        )
        return context.get_dummy_value()

    return types.none(address, value, offset, remaining), generate
