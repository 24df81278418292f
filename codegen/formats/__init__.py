"""Storage formats, one to a module, and the names by which users ask for them."""

from collections.abc import Mapping
from typing import NamedTuple

from symstep.codegen.ir import CompilerError, DType

from .base import Encoding
from .floats import BFloat16, Floats
from .int8 import Codes
from .split import Residual


class WeightFormat(NamedTuple):
    """How a 16-bit weight is rounded, and what is kept of the bits that it loses."""

    is_random: bool
    residual: Residual | None = None


STATE_FORMATS: dict[str, type[Encoding]] = {"float32": Floats, "bfloat16": BFloat16, "int8": Codes}
WEIGHT_FORMATS = {
    "stochastic": WeightFormat(True),
    "nearest": WeightFormat(False),
    "split16": WeightFormat(False, Residual(DType.I8, has_low_byte=True)),
    "split8": WeightFormat(True, Residual(DType.I8)),
}


def recognise(key: str, dtypes: Mapping[str, str], like: Encoding) -> Encoding | None:
    """The encoding in which an entry with these keys and dtypes holds a state, if it has it."""
    if isinstance(like, Residual):
        return Residual.recognise(key, dtypes)
    kinds = (kind for kind in STATE_FORMATS.values() if kind is not Floats)
    claims = [claim for kind in kinds if (claim := kind.recognise(key, dtypes))]
    if len(claims) > 1:
        raise CompilerError(f"{claims} cannot be told apart by their keys and dtypes")
    return claims[0] if claims else Floats.recognise(key, dtypes)
