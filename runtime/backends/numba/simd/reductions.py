"""Sums and maxima in float64: over a block's vectors, over the lanes, and over the blocks."""

from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from symstep.codegen.ir import Fold

from .functions import extreme
from .memory import live_lanes
from .vector import LANES, Vector, call, convert, gather, lane, lanewise, pick

_RUNNING = Vector(types.float64, LANES)


def _define(fold: Fold, combine: Callable[..., ir.Value]) -> dict[str, Any]:
    identities = ir.Constant(_RUNNING.llvm, [fold.identity] * LANES)

    @intrinsic
    def start(typing: Any) -> Any:
        return _RUNNING(), lambda *_: identities

    @intrinsic
    def add_to(typing: Any, running: Any, value: Any, remaining: Any) -> Any:
        def generate(context: Any, builder: ir.IRBuilder, signature: Any, args: Any) -> ir.Value:
            combined = combine(builder, args[0], convert(builder, args[1], value, _RUNNING))
            return builder.select(live_lanes(builder, args[2]), combined, args[0])

        return _RUNNING(running, value, remaining), generate

    @intrinsic
    def across_lanes(typing: Any, running: Any) -> Any:
        def generate(context: Any, builder: ir.IRBuilder, signature: Any, args: Any) -> ir.Value:
            values = args[0]
            while half := values.type.count // 2:
                halves = (pick(builder, values, range(at, at + half)) for at in (0, half))
                values = combine(builder, *halves)
            return lane(builder, values, 0)

        return types.float64(running), generate

    @intrinsic
    def finish(typing: Any, partials: Any, column: Any, width: Any, first: Any, end: Any) -> Any:
        def generate(context: Any, builder: ir.IRBuilder, signature: Any, args: Any) -> ir.Value:
            partials, column, width, first, end = args
            result = cgutils.alloca_once_value(builder, ir.DoubleType()(fold.identity))
            with cgutils.for_range(builder, end, start=first) as loop:
                at = builder.gep(partials, [builder.add(builder.mul(loop.index, width), column)])
                builder.store(combine(builder, builder.load(result), builder.load(at)), result)
            return gather(builder, [builder.load(result)])

        return Vector(types.float64, 1)(partials, *[types.int64] * 4), generate

    @intrinsic
    def pair(typing: Any, a: Any, b: Any) -> Any:
        return lanewise(lambda context, builder, vector, *args: combine(builder, *args), [a, b])

    steps = {"start": start, "add_to": add_to, "lane": across_lanes, "finish": finish, "fold": pair}
    return {f"{step}_{fold}": function for step, function in steps.items()}


@intrinsic
def quant_max(typing: Any, value: Any, remaining: Any) -> Any:
    whole = Vector(value.dtype, LANES)

    def generate(context: Any, builder: ir.IRBuilder, signature: Any, args: Any) -> ir.Value:
        values, zeros = convert(builder, args[0], value, whole), ir.Constant(whole.llvm, None)
        live = builder.select(live_lanes(builder, args[1]), values, zeros)
        name = f"llvm.vector.reduce.smax.{whole.suffix}"
        return gather(builder, [call(builder, name, whole.llvm.element, live)])

    return Vector(value.dtype, 1)(value, remaining), generate


REDUCTIONS = {
    **_define(Fold.SUM, lambda builder, a, b: builder.fadd(a, b)),
    **_define(Fold.MAX, lambda builder, a, b: extreme(builder, ">", a, b)),
}
