"""The rule language: what an optimizer's author writes, traced into equations."""

from .errors import RuleError
from .functions import (
    amax,
    amin,
    descend,
    first,
    mean,
    nonzero,
    norm,
    numel,
    rms,
    size,
    total,
    where,
)
from .hyperparameters import Decay, Hyper, NonNegative, Range, option
from .rule import Rule, rule
from .trace import Trace
from .tracer import Descent, State

__all__ = [
    "Decay",
    "Descent",
    "Hyper",
    "NonNegative",
    "Range",
    "Rule",
    "RuleError",
    "State",
    "Trace",
    "amax",
    "amin",
    "descend",
    "first",
    "mean",
    "nonzero",
    "norm",
    "numel",
    "option",
    "rms",
    "rule",
    "size",
    "total",
    "where",
]
