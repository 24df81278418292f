"""Loads, stores and the kernels' tables."""

from collections.abc import Iterator
from typing import Any

from llvmlite import binding, ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from symstep.codegen.tables import TABLES

from .vector import LANES, Vector, call, convert, gather, lane

# Hardware prefetchers stop at each page. This gains 10 to 15% on an Ice Lake Xeon and 4% on a Zen 3
# EPYC, and each does worse at the other's distance.
_PREFETCH_BYTES = 1024 if binding.get_host_cpu_name() in ("znver2", "znver3") else 2048
_CACHE_LINE = 64
_I32 = ir.IntType(32)
_POSITIONS = Vector(types.int64, LANES)


@intrinsic
def tables(typing: Any, context: Any) -> Any:
    """Unpack an array of addresses into the typed tables, and the shares of the blocks."""
    dtypes = [*(table.dtype for table in TABLES.values()), "int64"]
    result = types.Tuple([types.CPointer(getattr(types, dtype)) for dtype in dtypes])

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


def _steps(builder: ir.IRBuilder, first: ir.Value, stride: ir.Value) -> ir.Value:
    first, stride = (convert(builder, x, types.int64, _POSITIONS) for x in (first, stride))
    return builder.add(first, builder.mul(stride, ir.Constant(_POSITIONS.llvm, [*range(LANES)])))


@intrinsic
def positions(typing: Any, offset: Any, stride: Any) -> Any:
    return _POSITIONS(types.int64, types.int64), lambda context, builder, _, a: _steps(builder, *a)


def live_lanes(builder: ir.IRBuilder, remaining: ir.Value) -> ir.Value:
    lanes = Vector(types.int32, LANES)
    limit = convert(builder, remaining, types.int64, lanes)
    return builder.icmp_signed("<", ir.Constant(lanes.llvm, list(range(LANES))), limit)


class _Access:
    """`remaining` elements, `stride` apart. A literal stride of 0 or 1 needs no gather."""

    def __init__(self, builder: ir.IRBuilder, vector: Vector, stride: Any, *args: ir.Value) -> None:
        address, offset, step, self._remaining = args
        self._builder, self._vector = builder, vector
        size = offset.type(vector.dtype.bitwidth // 8)
        self._address = builder.add(address, builder.mul(offset, size))
        self._is_dense = getattr(stride, "literal_value", None) in (0, 1)
        if self._is_dense:
            self._pointer = builder.inttoptr(self._address, vector.llvm.as_pointer())
        else:
            pointers = ir.VectorType(vector.llvm.element.as_pointer(), LANES)
            addresses = _steps(builder, self._address, builder.mul(step, size))
            self._pointer = builder.inttoptr(addresses, pointers)

    def load(self) -> ir.Value:
        builder, zeros = self._builder, ir.Constant(self._vector.llvm, None)
        loaded = cgutils.alloca_once(builder, zeros.type)
        builder.store(zeros, loaded)
        for mask in self._cases():
            if mask is None:
                builder.store(builder.load(self._pointer, align=1), loaded)
            else:
                name, args = self._masked("load", "gather"), (self._pointer, _I32(1), mask, zeros)
                builder.store(call(builder, name, zeros.type, *args), loaded)
        return builder.load(loaded)

    def store(self, values: ir.Value) -> None:
        for mask in self._cases():
            if mask is None:
                self._builder.store(values, self._pointer, align=1)
            else:
                name = self._masked("store", "scatter")
                call(self._builder, name, ir.VoidType(), values, self._pointer, _I32(1), mask)

    def _masked(self, dense: str, strided: str) -> str:
        suffix = self._vector.suffix
        if self._is_dense:
            return f"llvm.masked.{dense}.{suffix}.p0"
        return f"llvm.masked.{strided}.{suffix}.v{LANES}p0"

    def _cases(self) -> Iterator[ir.Value | None]:
        """Mask only a row's last vector: without AVX-512, masked accesses are slow."""
        builder, remaining, lanes = self._builder, self._remaining, self._vector.lanes
        is_whole = builder.icmp_signed(">=", remaining, remaining.type(lanes))
        with builder.if_else(is_whole, likely=True) as (then, otherwise):
            with then:
                if self._is_dense and lanes > 1:
                    self._prefetch()
                every = ir.Constant(ir.VectorType(ir.IntType(1), lanes), [1] * lanes)
                yield None if self._is_dense else every
            with otherwise:
                if lanes > 1:
                    with builder.if_then(builder.icmp_signed(">", remaining, remaining.type(0))):
                        yield live_lanes(builder, remaining)

    def _prefetch(self) -> None:
        builder = self._builder
        for line in range(0, LANES * self._vector.dtype.bitwidth // 8, _CACHE_LINE):
            ahead = builder.add(self._address, self._address.type(_PREFETCH_BYTES + line))
            ahead = builder.inttoptr(ahead, ir.IntType(8).as_pointer())
            call(builder, "llvm.prefetch.p0", ir.VoidType(), ahead, _I32(0), _I32(3), _I32(1))


def _vector_for(dtype: Any, stride: Any) -> Vector:
    """Numba finds generated code by its signature, so a literal stride must stay in that."""
    return Vector(dtype, 1 if getattr(stride, "literal_value", None) == 0 else LANES)


@intrinsic(prefer_literal=True)
def load(typing: Any, address: Any, dtype: Any, offset: Any, stride: Any, remaining: Any) -> Any:
    vector = _vector_for(dtype.instance_type, stride)

    def generate(context: Any, builder: ir.IRBuilder, signature: Any, args: Any) -> ir.Value:
        return _Access(builder, vector, stride, args[0], *args[2:]).load()

    return vector(address, dtype, types.int64, stride, types.int64), generate


@intrinsic(prefer_literal=True)
def store(typing: Any, address: Any, value: Any, offset: Any, stride: Any, remaining: Any) -> Any:
    vector = _vector_for(value.dtype, stride)

    def generate(context: Any, builder: ir.IRBuilder, signature: Any, args: Any) -> ir.Value:
        values = convert(builder, args[1], value, vector)
        _Access(builder, vector, stride, args[0], *args[2:]).store(values)
        return context.get_dummy_value()

    return types.none(address, value, types.int64, stride, types.int64), generate
