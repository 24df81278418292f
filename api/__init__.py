"""Write an optimizer as SymPy equations; get fused kernels and a `torch.optim.Optimizer`."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from symstep import rules
from symstep.codegen.compiler import generate
from symstep.rules.language import (
    Decay,
    Descent,
    Hyper,
    NonNegative,
    Range,
    Rule,
    RuleError,
    State,
    amax,
    amin,
    descend,
    first,
    mean,
    nonzero,
    norm,
    numel,
    option,
    rms,
    rule,
    size,
    total,
    where,
)

if TYPE_CHECKING:
    from symstep import optim
    from symstep.runtime.optimizer import Optimizer

__all__ = [
    "Decay",
    "Descent",
    "Hyper",
    "NonNegative",
    "Optimizer",
    "Range",
    "Rule",
    "RuleError",
    "State",
    "amax",
    "amin",
    "descend",
    "first",
    "generate",
    "mean",
    "nonzero",
    "norm",
    "numel",
    "optim",
    "option",
    "rms",
    "rule",
    "rules",
    "size",
    "total",
    "where",
]


def __getattr__(name: str) -> Any:
    """Import torch only for those who ask for an optimizer."""
    if name == "Optimizer":
        return import_module("symstep.runtime.optimizer").Optimizer
    if name == "optim":
        return import_module(f"symstep.{name}")
    raise AttributeError(f"module 'symstep' has no attribute {name!r}")
