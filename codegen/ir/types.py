"""The type of a value: its dtype, and the domain that it varies over."""

from enum import IntEnum, StrEnum, auto
from typing import NamedTuple


class DType(StrEnum):
    """By torch's names."""

    BOOL = "bool"
    I8 = "int8"
    U8 = "uint8"
    """Only in `optimizer.state`. Kernels see the same bits as `I8`."""
    I16 = "int16"
    I32 = "int32"
    I64 = "int64"
    BF16 = "bfloat16"
    """Only in matrix stages. Fused kernels handle it as bits."""
    F16 = "float16"
    F32 = "float32"
    F64 = "float64"

    @property
    def is_float(self) -> bool:
        return "float" in self

    @property
    def size(self) -> int:
        """In bytes."""
        return next((bits // 8 for bits in (64, 32, 16) if self.endswith(str(bits))), 1)


class Scope(IntEnum):
    """How finely a value varies. An operation takes the finest scope among its operands."""

    CONSTANT = auto()
    GROUP = auto()
    """Depends on a parameter group's hyperparameters alone."""
    MODEL = auto()
    TENSOR = auto()
    AXIS = auto()
    """Varies along some of the parameter's axes, as a mean over each row does."""
    ELEMENT = auto()
    MATRIX = auto()
    """Has a shape of its own, and is computed by torch."""


class Domain(NamedTuple):
    """A scope, with the axes of an `AXIS` value or the shape of a `MATRIX` value."""

    scope: Scope
    extent: tuple[int, ...] = ()

    @property
    def is_array(self) -> bool:
        return self.scope >= Scope.AXIS

    def shape_for(self, parameter: tuple[int, ...]) -> tuple[int, ...]:
        if self.scope is Scope.AXIS:
            return tuple(n if axis in self.extent else 1 for axis, n in enumerate(parameter))
        return tuple(parameter) if self.scope is Scope.ELEMENT else self.extent

    def __str__(self) -> str:
        has_extent = self.scope in (Scope.AXIS, Scope.MATRIX)
        return self.scope.name.lower() + str(list(self.extent)) * has_extent


CONSTANT, GROUP, MODEL = Domain(Scope.CONSTANT), Domain(Scope.GROUP), Domain(Scope.MODEL)
TENSOR, ELEMENT = Domain(Scope.TENSOR), Domain(Scope.ELEMENT)


class Fold(StrEnum):
    """How a reduction combines two values."""

    SUM = auto()
    MAX = auto()
    """NaN wins."""

    @property
    def identity(self) -> float:
        return 0.0 if self is Fold.SUM else float("-inf")
