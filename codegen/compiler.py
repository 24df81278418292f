"""The compiler: lowering, the passes in their order, and scheduling."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import lru_cache, partial
from typing import Any

from symstep.rules.language import Rule, RuleError, Trace
from symstep.rules.language.trace import Shape
from symstep.rules.language.variants import EXAMPLE_SHAPE

from .analysis.bounds import bands_of
from .analysis.format_choice import StateFormat, encodings_for, has_long_rows, is_state_format
from .backends import DIALECTS
from .composites.functions import PRIMITIVES
from .dataflow import Dataflow
from .formats import STATE_FORMATS, WEIGHT_FORMATS
from .formats.base import Encoding
from .formats.floats import STORED_AS
from .ir import DType, Graph
from .ir.verify import verify
from .lower.step import lower
from .passes.branches import predicate_branches
from .passes.decompose import decompose
from .passes.encode import encode
from .passes.schedule import schedule
from .passes.skip_nonfinite import skip_nonfinite
from .program import Program
from .render import render
from .signature import KernelSignature, whole_tensor_signature
from .tasks import Step, Task, View

STEP = Step()
Pass = Callable[[Dataflow], Dataflow]


def passes(signature: KernelSignature, task: Task) -> dict[str, Pass]:
    """What a lowered graph goes through, by name and in order."""
    skips = isinstance(task, Step) and task.skips_nonfinite
    return {
        "decompose": decompose,
        "encode": partial(encode, signature=signature, is_view=isinstance(task, View)),
        **({"skip_nonfinite": skip_nonfinite} if skips else {}),
        "predicate_branches": predicate_branches,
    }


@lru_cache(maxsize=2048)
def compile_program(trace: Trace, signature: KernelSignature, task: Task) -> Program:
    """Compile one variant of a rule for one task, on tensors with this signature."""
    flow = lower(trace, signature, task)
    verify(flow.stores, flow.contributions, "lowering")
    try:
        for name, apply in passes(signature, task).items():
            flow = apply(flow)
            verify(flow.stores, [*flow.contributions, *flow.predicates.values()], name, PRIMITIVES)
        stages, names = schedule(flow, signature)
    except RuleError as error:
        raise RuleError(error.problem, trace.location, trace.name) from None
    return Program(
        name=trace.name,
        equations=tuple(trace.describe()),
        stages=stages,
        state=flow.state,
        names=names,
        hyperparameters=tuple(symbol.name for symbol in trace.hyperparameters),
        callees=tuple(flow.graph.callees),
    )


def compacted(
    trace: Trace,
    numbers: Sequence[Any],
    signature: KernelSignature,
    wanted: StateFormat,
    shape: Shape,
    order: Shape,
) -> KernelSignature:
    """The signature with state in the wanted format, wherever these numbers make that safe."""
    if wanted == "float32" or signature.compute is DType.F64:
        return signature
    rows = order if has_long_rows(shape, order, signature.sharded) else None
    encodings = encodings_for(
        trace, bands_of(numbers), compile_program(trace, signature, STEP), wanted, rows
    )
    return replace(signature, encodings=encodings)


@lru_cache
def conversion(source: Encoding, target: Encoding) -> Program:
    """One stage that reads the state "old" in one encoding, and writes "new" in another."""
    graph = Graph(DType.F64 if target.dtype is DType.F64 else DType.F32)
    value = source.load(graph, "old")
    verify(stores := target.stores(graph, "new", value, None), (), "conversion", PRIMITIVES)
    stages, names = schedule(Dataflow(graph, stores, (), value, value), KernelSignature())
    return Program("conversion", (), stages, (), names, (), ())


def variant_of(
    rule: Rule,
    /,
    *,
    dtype: str = "float32",
    weight_format: str = "stochastic",
    state_format: StateFormat = "float32",
    shape: Sequence[int] = EXAMPLE_SHAPE,
    **hyperparameters: Any,
) -> tuple[Trace, KernelSignature, list[Any]]:
    """A rule on contiguous tensors of one dtype and shape, and its hyperparameters' numbers."""
    dtype = str(dtype).removeprefix("torch.")
    require_choice("dtype", dtype, list(STORED_AS))
    require_formats(state_format, weight_format)
    trace = rule.trace(shape := tuple(shape), **hyperparameters)
    signature = replace(whole_tensor_signature(trace, shape, dtype), weight_format=weight_format)
    numbers, order = rule.bind_example(hyperparameters).numbers, tuple(range(len(shape)))
    return trace, compacted(trace, numbers, signature, state_format, shape, order), numbers


def program_of(rule: Rule, /, **settings: Any) -> Program:
    trace, signature, _ = variant_of(rule, **settings)
    return compile_program(trace, signature, STEP)


def generate(rule: Rule, backend: str = "triton", **settings: Any) -> str:
    """The source text that a rule becomes on `triton`, `numba` or `torch`, or its `ir`.

    The settings are the rule's own keywords, and `dtype`, `shape` and the two formats.
    """
    require_choice("backend", backend, list(DIALECTS))
    return render(program_of(rule, **settings), backend).text


def require_choice(name: str, value: Any, choices: Sequence[Any]) -> None:
    if value not in choices:
        raise ValueError(f"`{name}` must be one of {', '.join(map(repr, choices))}, got {value!r}")


def require_formats(state_format: Any, weight_format: Any) -> None:
    require_choice("weight_format", weight_format, list(WEIGHT_FORMATS))
    if not is_state_format(state_format):
        raise ValueError(
            f"`state_format` must be one of {', '.join(map(repr, STATE_FORMATS))}, or a dict from "
            f"names of state to those, got {state_format!r}"
        )
