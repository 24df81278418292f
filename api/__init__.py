"""Write an optimizer as SymPy equations; get fused kernels and a `torch.optim.Optimizer`.

Define a rule with `@rule`, or take one from `symstep.rules`, and step a model with
`Optimizer(model.parameters(), rule)`. `symstep.optim`, `paddle` and `caffe` have ready classes with
those libraries' signatures. torch is imported only when a name that needs it is first used.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

import symstep.rules.language as language  # In this form, pyright follows its `__all__`.
from symstep import rules
from symstep.codegen.compiler import generate
from symstep.rules.language import *  # noqa: F403  Its `__all__` is the one list of the language.

if TYPE_CHECKING:
    from symstep import caffe, optim, paddle
    from symstep.runtime.modes.functional import functional
    from symstep.runtime.optimizer import Optimizer
    from symstep.runtime.params.unflatten import unflatten
    from symstep.workbench.algorithm import latex
    from symstep.workbench.check.stress import check
    from symstep.workbench.compare.sweep import compare
    from symstep.workbench.difference import difference
    from symstep.workbench.explanation import explain
    from symstep.workbench.export.writer import export

__version__ = "0.2.0.dev0"

__all__ = ["Optimizer", "functional", "generate", "unflatten"]
__all__ += ["check", "compare", "difference", "explain", "export", "latex"]
__all__ += ["caffe", "optim", "paddle", "rules"]
__all__ += language.__all__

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
    if name in _ON_DEMAND:
        return getattr(import_module(f"symstep.{_ON_DEMAND[name]}"), name)
    if name in __all__:
        return import_module(f"symstep.{name}")
    raise AttributeError(f"module 'symstep' has no attribute {name!r}")


def __dir__() -> list[str]:
    return [*__all__, "__doc__", "__file__", "__name__", "__path__", "__version__"]
