"""What a kernel must know about its tensors. Tensors that agree on it share the kernel."""

from dataclasses import dataclass
from enum import StrEnum, auto

from symstep.rules.language.trace import Shape, Trace

from .formats.base import Encoding
from .ir import DType, Graph

LARGE = 64
_SIZE_CLASSES = (1, 4, 8, 32)


class Rows(StrEnum):
    """Which of a parameter's rows a step with a sparse gradient visits."""

    ALL = auto()
    LISTED = auto()


@dataclass(frozen=True)
class KernelSignature:
    """What selects a program beside the rule's variant. Dtypes go by torch's names."""

    weight: str = "float32"
    gradient: str = "float32"
    weight_format: str = "stochastic"
    permuted_dims: int = 0
    """The number of dimensions that the noise needs to find an element's logical index."""
    sum_dtype: DType = DType.F64
    shape: Shape = ()
    """See `shape_key`."""
    order: tuple[int, ...] = ()
    """The axes of `shape`, from the outermost in memory."""
    sparse_dims: int = 0
    """The leading axes that a sparse gradient indexes."""
    rows: Rows | None = None
    wide_state: frozenset[str] = frozenset()
    """State that has a value for each element, whatever the equations need."""
    encodings: tuple[tuple[str, Encoding], ...] = ()
    """The state that is stored in a compact format."""
    sharded: tuple[int, ...] = ()
    """The axes along which this rank holds only a part."""

    @property
    def compute(self) -> DType:
        return DType.F64 if self.weight == "float64" else DType.F32

    def graph(self) -> Graph:
        return Graph(self.compute, self.shape, self.sharded, self.sum_dtype, self.permuted_dims)


def size_class(size: int) -> int:
    """Tiles are fitted to a few classes of size, so that many shapes share a kernel."""
    return next((limit for limit in _SIZE_CLASSES if 0 < size <= limit), LARGE)


def shape_key(trace: Trace, shape: Shape, is_tiled: bool = False) -> Shape:
    """As much of a shape as the kernels depend on: all, the class of each size, or nothing."""
    if trace.uses_matrices:
        return tuple(shape)
    return tuple(map(size_class, shape)) if trace.uses_axes or is_tiled else ()


def whole_tensor_signature(
    trace: Trace, shape: Shape, dtype: str, wide_state: frozenset[str] = frozenset()
) -> KernelSignature:
    """For a tensor that is indexed logically, so that only its dtype and its shape matter."""
    known = shape_key(trace, shape)
    order = tuple(range(len(known)))
    return KernelSignature(dtype, dtype, "nearest", shape=known, order=order, wide_state=wide_state)
