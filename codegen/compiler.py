"""The compiler's steps, in order."""

from collections.abc import Sequence
from functools import lru_cache
from typing import Any

from symstep.rules.language import Rule, Trace
from symstep.rules.language.rule import EXAMPLE_SHAPE

from .dialects import DIALECTS
from .formats import STORED_AS, WEIGHT_FORMATS
from .lowering import Step, Task, lower
from .program import Program
from .schedule import schedule
from .source import render
from .storage import Storage, shape_for

STEP = Step()


@lru_cache(maxsize=2048)
def plan(trace: Trace, storage: Storage, task: Task) -> Program:
    """Lower a trace for tensors stored in this way, and cut it into stages."""
    dataflow = lower(trace, storage, task)
    return Program(
        name=trace.name,
        equations=tuple(trace.describe()),
        stages=schedule(dataflow, storage),
        state=dataflow.state,
        names=dataflow.graph.names,
        hyperparameters=tuple(symbol.name for symbol in trace.hyperparameters),
        callees=tuple(dataflow.graph.callees),
    )


def program_of(
    rule: Rule,
    /,
    *,
    dtype: str = "float32",
    weight_format: str = "stochastic",
    shape: Sequence[int] = EXAMPLE_SHAPE,
    **hyperparameters: Any,
) -> Program:
    """The program for a rule on contiguous tensors of one dtype and shape."""
    dtype = str(dtype).removeprefix("torch.")
    require_choice("dtype", dtype, list(STORED_AS))
    require_choice("weight_format", weight_format, WEIGHT_FORMATS)
    trace = rule.trace(tuple(shape), **hyperparameters)
    shape = shape_for(trace, tuple(shape))
    storage = Storage(dtype, dtype, weight_format, shape=shape, order=tuple(range(len(shape))))
    return plan(trace, storage, STEP)


def generate(rule: Rule, backend: str = "triton", **settings: Any) -> str:
    """The source text that a rule becomes on `triton`, `numba` or `torch`, or its `ir`.

    The settings are the rule's own keywords, and `dtype`, `weight_format` and `shape`.
    """
    require_choice("backend", backend, list(DIALECTS))
    return render(program_of(rule, **settings), backend).text


def require_choice(name: str, value: Any, choices: Sequence[Any]) -> None:
    if value not in choices:
        raise ValueError(f"`{name}` must be one of {', '.join(map(repr, choices))}, got {value!r}")
