"""The compiler's steps, in order."""

from collections.abc import Sequence
from functools import lru_cache
from typing import Any

from symstep.rules.language import Rule, Trace

from .dialects import DIALECTS
from .formats import STORED_AS, WEIGHT_FORMATS, Storage
from .ir import Program
from .lowering import Contribution, lower
from .schedule import schedule
from .source import render


@lru_cache(maxsize=512)
def plan(trace: Trace, storage: Storage, contributions: Sequence[Contribution] = ()) -> Program:
    """Lower a trace for tensors stored in this way, and cut it into stages."""
    dataflow = lower(trace, storage, contributions)
    return Program(
        name=trace.name,
        equations=tuple(trace.describe()),
        stages=schedule(dataflow),
        state=dataflow.state,
        names=dataflow.names,
        hyperparameters=tuple(symbol.name for symbol in trace.hyperparameters),
    )


def program_of(
    rule: Rule,
    /,
    *,
    dtype: str = "float32",
    weight_format: str = "stochastic",
    rank: int = 2,
    **hyperparameters: Any,
) -> Program:
    """The program for a rule on contiguous tensors of one dtype and rank."""
    dtype = str(dtype).removeprefix("torch.")
    require_choice("dtype", dtype, list(STORED_AS))
    require_choice("weight_format", weight_format, WEIGHT_FORMATS)
    return plan(rule.trace(rank, **hyperparameters), Storage(dtype, dtype, weight_format))


def generate(rule: Rule, backend: str = "triton", **settings: Any) -> str:
    """The source text that a rule becomes on `triton`, `numba` or `torch`, or its `ir`.

    The settings are the rule's own keywords, and `dtype`, `weight_format` and `rank`.
    """
    require_choice("backend", backend, list(DIALECTS))
    return render(program_of(rule, **settings), backend).text


def require_choice(name: str, value: Any, choices: Sequence[str]) -> None:
    if value not in choices:
        raise ValueError(f"`{name}` must be one of {', '.join(map(repr, choices))}, got {value!r}")
