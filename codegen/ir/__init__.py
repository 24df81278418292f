"""The intermediate representation: a graph of typed operations."""

from .graph import Graph
from .nodes import LINALG, Across, CompilerError, Draw, MatrixOp, Node, Op, Statistic, reachable
from .refs import (
    ACTIVE,
    ARRAYS,
    GRADIENT,
    NOISE_KEY,
    QUANT_BLOCK,
    ROWS,
    STATE,
    WEIGHT,
    Ref,
    Space,
    TensorFact,
)
from .types import CONSTANT, ELEMENT, GROUP, MODEL, TENSOR, Domain, DType, Fold, Scope
