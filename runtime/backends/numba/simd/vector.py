"""A vector type for Numba, with Python's operators.

LLVM's own vectoriser gives up on calls and on NaN-safe reductions, and picks a summation order by
run-time alias checks. With explicit vectors every rule is vectorised, in one fixed order. Types
never widen: a Python number beside a vector takes the vector's type, as in Triton.
"""

import operator
from collections.abc import Callable, Sequence
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core.typing.templates import AbstractTemplate, infer_global
from numba.extending import lower_builtin, models, register_model

from symstep.codegen.ir import QUANT_BLOCK

from . import half

LANES = QUANT_BLOCK
"""So a group of codes is one vector, and a CPU has several registers' work in flight."""

_FLOATS = {32: ir.FloatType(), 64: ir.DoubleType()}
_INDEX = ir.IntType(32)


class Vector(types.Type):
    """`LANES` values, or one that stands for all of them."""

    def __init__(self, dtype: types.Type, lanes: int) -> None:
        self.dtype, self.lanes = dtype, lanes
        super().__init__(f"{dtype}x{lanes}")

    @property
    def is_float(self) -> bool:
        """float16 is only ever stored, and is held as its bits: see `half`."""
        return self.dtype in (types.float32, types.float64)

    @property
    def llvm(self) -> ir.VectorType:
        bits = getattr(self.dtype, "bitwidth", 1)
        return ir.VectorType(_FLOATS[bits] if self.is_float else ir.IntType(bits), self.lanes)

    @property
    def suffix(self) -> str:
        """The type as it appears in the names of LLVM's intrinsics."""
        return f"v{self.lanes}{'f' if self.is_float else 'i'}{self.dtype.bitwidth}"


@register_model(Vector)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, vector: Vector) -> None:
        super().__init__(manager, vector, vector.llvm)


def common(*operands: types.Type) -> Vector | None:
    """The type that an operation on these is carried out in."""
    vectors = [operand for operand in operands if isinstance(operand, Vector)]
    return Vector(vectors[0].dtype, max(v.lanes for v in vectors)) if vectors else None


def pick(builder: ir.IRBuilder, a: ir.Value, lanes: Sequence[int], b: ir.Value = None) -> ir.Value:
    """A vector of the listed lanes of `a`, followed by those of `b`."""
    mask = ir.Constant(ir.VectorType(_INDEX, len(lanes)), list(lanes))
    return builder.shuffle_vector(a, a if b is None else b, mask)


def lane(builder: ir.IRBuilder, vector: ir.Value, index: int) -> ir.Value:
    return builder.extract_element(vector, _INDEX(index))


def gather(builder: ir.IRBuilder, scalars: Sequence[ir.Value]) -> ir.Value:
    vector = ir.Constant(ir.VectorType(scalars[0].type, len(scalars)), ir.Undefined)
    for index, scalar in enumerate(scalars):
        vector = builder.insert_element(vector, scalar, _INDEX(index))
    return vector


def call(builder: ir.IRBuilder, name: str, result: ir.Type, *args: ir.Value) -> ir.Value:
    signature = ir.FunctionType(result, [arg.type for arg in args])
    return builder.call(cgutils.get_or_insert_function(builder.module, signature, name), args)


def convert(builder: ir.IRBuilder, value: ir.Value, source: types.Type, to: Vector) -> ir.Value:
    """Turn a number or a vector into another vector type."""
    if not isinstance(source, Vector):
        value, source = gather(builder, [value]), Vector(types.unliteral(source), 1)
    if source.dtype != to.dtype and types.float16 in (source.dtype, to.dtype):
        single = Vector(types.float32, source.lanes)
        if source.dtype == types.float16:
            return convert(builder, half.widen(builder, value), single, to)
        value = half.narrow(builder, convert(builder, value, source, single))
    elif source.dtype != to.dtype:
        if source.is_float != to.is_float:
            change = builder.fptosi if source.is_float else builder.sitofp
        elif source.dtype.bitwidth < to.dtype.bitwidth:
            change = builder.fpext if to.is_float else builder.sext
        else:
            change = builder.fptrunc if to.is_float else builder.trunc
        value = change(value, Vector(to.dtype, source.lanes).llvm)
    return value if source.lanes == to.lanes else pick(builder, value, [0] * to.lanes)


Emitter = Callable[..., ir.Value]


def lanewise(emit: Emitter, operands: Sequence[types.Type], result: Any = None) -> tuple[Any, Any]:
    """Numba's signature and code generator for `emit(context, builder, vector_type, *values)`."""
    vector = common(*operands)
    assert vector is not None

    def generate(context: Any, builder: ir.IRBuilder, signature: Any, args: Any) -> ir.Value:
        values = (convert(builder, x, kind, vector) for x, kind in zip(args, operands, strict=True))
        return emit(context, builder, vector, *values)

    return Vector(result or vector.dtype, vector.lanes)(*operands), generate


def _define_operator(function: Any, emit: Emitter, arity: int = 2, result: Any = None) -> None:
    @infer_global(function)
    class Typing(AbstractTemplate):
        metadata = {"target": "cpu"}  # noqa: RUF012  Tried before the generic ones, which is quicker.

        def generic(self, args: Any, keywords: Any) -> Any:
            return lanewise(emit, args, result)[0] if common(*args) else None

    def lower(context: Any, builder: ir.IRBuilder, signature: Any, args: Any) -> ir.Value:
        return lanewise(emit, signature.args, result)[1](context, builder, signature, args)

    mixed = [(Vector, Vector), (Vector, types.Number), (types.Number, Vector)]
    for operands in mixed if arity == 2 else [(Vector,)]:
        lower_builtin(function, *operands)(lower)


def _instruction(for_floats: str, for_integers: str) -> Emitter:
    def emit(context: Any, builder: ir.IRBuilder, vector: Vector, *args: ir.Value) -> ir.Value:
        return getattr(builder, for_floats if vector.is_float else for_integers)(*args)

    return emit


def _comparison(symbol: str) -> Emitter:
    def emit(context: Any, builder: ir.IRBuilder, vector: Vector, *args: ir.Value) -> ir.Value:
        if not vector.is_float:
            return builder.icmp_signed(symbol, *args)
        return (builder.fcmp_unordered if symbol == "!=" else builder.fcmp_ordered)(symbol, *args)

    return emit


for _function, _floats, _integers in (
    (operator.add, "fadd", "add"),
    (operator.sub, "fsub", "sub"),
    (operator.mul, "fmul", "mul"),
    (operator.truediv, "fdiv", ""),
    (operator.and_, "", "and_"),
    (operator.or_, "", "or_"),
    (operator.xor, "", "xor"),
    (operator.lshift, "", "shl"),
    (operator.rshift, "", "ashr"),
):
    _define_operator(_function, _instruction(_floats, _integers))
for _name, _symbol in {"lt": "<", "le": "<=", "eq": "==", "ne": "!="}.items():
    _define_operator(getattr(operator, _name), _comparison(_symbol), result=types.boolean)
_define_operator(operator.neg, _instruction("fneg", "neg"), arity=1)
_define_operator(operator.invert, _instruction("", "not_"), arity=1)
