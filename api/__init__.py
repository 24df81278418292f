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
    call,
    descend,
    first,
    isfinite,
    machine_epsilon,
    matmul,
    mean,
    nonzero,
    norm,
    normal,
    numel,
    option,
    reshape,
    rms,
    rule,
    size,
    step_input,
    total,
    transpose,
    uniform,
    where,
)

if TYPE_CHECKING:
    from symstep import caffe as caffe
    from symstep import optim, paddle
    from symstep.runtime.modes.functional import functional
    from symstep.runtime.optimizer import Optimizer
    from symstep.runtime.params.unflatten import unflatten
    from symstep.workbench.algorithm import latex
    from symstep.workbench.check.stress import check
    from symstep.workbench.compare.sweep import compare
    from symstep.workbench.difference import difference
    from symstep.workbench.explanation import explain
    from symstep.workbench.export.writer import export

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
    "call",
    "check",
    "compare",
    "descend",
    "difference",
    "explain",
    "export",
    "first",
    "functional",
    "generate",
    "isfinite",
    "latex",
    "machine_epsilon",
    "matmul",
    "mean",
    "nonzero",
    "norm",
    "normal",
    "numel",
    "optim",
    "option",
    "paddle",
    "reshape",
    "rms",
    "rule",
    "rules",
    "size",
    "step_input",
    "total",
    "transpose",
    "unflatten",
    "uniform",
    "where",
]


_ON_DEMAND = {
    "Optimizer": "runtime.optimizer",
    "check": "workbench.check.stress",
    "compare": "workbench.compare.sweep",
    "difference": "workbench.difference",
    "explain": "workbench.explanation",
    "export": "workbench.export.writer",
    "functional": "runtime.modes.functional",
    "latex": "workbench.algorithm",
    "unflatten": "runtime.params.unflatten",
}


def __getattr__(name: str) -> Any:
    """Import torch only for those who ask for something that needs it."""
    if name in _ON_DEMAND:
        return getattr(import_module(f"symstep.{_ON_DEMAND[name]}"), name)
    if name in ("optim", "paddle", "caffe"):
        return import_module(f"symstep.{name}")
    raise AttributeError(f"module 'symstep' has no attribute {name!r}")
