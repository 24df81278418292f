"""The rule language: what an optimizer's author writes, traced into equations."""

from .errors import RuleError
from .functions import (
    amax,
    amin,
    descend,
    first,
    isfinite,
    machine_epsilon,
    mean,
    nonzero,
    norm,
    normal,
    numel,
    rms,
    size,
    total,
    uniform,
    where,
)
from .keywords import Decay, Hyper, NonNegative, Range, option, step_input
from .matrices import call, matmul, reshape, transpose
from .rule import Rule, rule
from .trace import Trace as Trace
from .tracing.operands import Descent
from .tracing.state import State

__all__ = [
    "Decay",
    "Descent",
    "Hyper",
    "NonNegative",
    "Range",
    "Rule",
    "RuleError",
    "State",
    "amax",
    "amin",
    "call",
    "descend",
    "first",
    "isfinite",
    "machine_epsilon",
    "matmul",
    "mean",
    "nonzero",
    "norm",
    "normal",
    "numel",
    "option",
    "reshape",
    "rms",
    "rule",
    "size",
    "step_input",
    "total",
    "transpose",
    "uniform",
    "where",
]
