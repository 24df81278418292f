"""Call a rule's function on symbols, and give each mistake in it a place and advice."""

from collections.abc import Callable
from itertools import takewhile
from typing import Any

from symstep.rules.language.errors import (
    Location,
    RuleError,
    callers,
    is_refusal,
    is_user_frame,
    raised_at,
)
from symstep.rules.language.trace import Trace

from .advice import for_exception
from .state import State
from .tracer import TRACER, Tracer
from .traps import Traps


def run(tracer: Tracer, function: Callable[..., Any], declared_at: Location) -> Trace:
    """The trace of a rule's function. Any failure becomes a `RuleError`."""
    traps, token = Traps(tracer, function), TRACER.set(tracer)
    try:
        with traps.installed():
            s = State(tracer, tracer.names[0])
            result = function(tracer.weight, tracer.gradient, s, **tracer.arguments)
            tracer.finish(result, traps.last_line() or declared_at)
        _check_views(trace := tracer.trace(), tracer.inputs)
        tracer.builder.check(trace)
        return trace
    except Exception as error:
        known = error if isinstance(error, RuleError) else RuleError(for_exception(error))
        location = known.location or raised_at(error) or declared_at
        placed = RuleError(known.problem, location, tracer.name)
        placed.depends_on_shape = bool(tracer.asked)
        placed.is_mistake = not (known.depends_on_shape or is_refusal(error))
        raise placed from (None if known is error else error)
    finally:
        TRACER.reset(token)
        traps.frame = None  # A frame keeps its callers' variables alive.


def call_site(tracer: Tracer) -> str:
    """A name for the running call that is the same in every variant of the rule."""
    inside = takewhile(lambda frame: frame.f_code is not run.__code__, callers())
    calls = tuple((f.f_code.co_qualname, f.f_lasti) for f in inside if is_user_frame(f))
    return tracer.next_site(calls)


def _check_views(trace: Trace, inputs: set[Any]) -> None:
    """A view is computed between steps, when the gradient and the old state are gone."""
    lasting = {trace.weight, trace.step, trace.model_step, *trace.hyperparameters} - inputs
    lasting |= {variable.final for variable in trace.state}
    for assignment in trace.assignments:
        if assignment.value.free_symbols <= lasting:
            lasting.add(assignment.symbol)
    for view in trace.views.values():
        for symbol in sorted(view.value.free_symbols - lasting, key=str):
            raise RuleError(
                f"the view `{view.name}` reads `{symbol}`, which is gone after the step. Use "
                "`w`, hyperparameters, and state after its last assignment.",
                view.location,
            )
