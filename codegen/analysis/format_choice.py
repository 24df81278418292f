"""Choose an encoding for each state, from the format that was asked for and the equations."""

from collections.abc import Mapping
from math import prod

from sympy import Add

from symstep.codegen.formats import STATE_FORMATS
from symstep.codegen.formats.base import Encoding, StateTraits
from symstep.codegen.ir import ELEMENT, QUANT_BLOCK
from symstep.codegen.program import Program
from symstep.rules.language import RuleError, Trace
from symstep.rules.language.trace import Shape

from .bounds import FRACTION, Bands
from .compressibility import Role, verdicts
from .intervals import ANY

StateFormat = str | Mapping[str, str]
OTHERS = "*"


def is_state_format(value: object) -> bool:
    return all(
        x in list(STATE_FORMATS) for x in (value.values() if isinstance(value, dict) else [value])
    )


def has_long_rows(shape: Shape, order: Shape, sharded: Shape) -> bool:
    """Whether rows can hold quantisation blocks. One across rows could be cut by sharding."""
    is_long = len(shape) > 1 and shape[0] > 1 and prod(shape[1:]) >= QUANT_BLOCK
    return is_long and order[0] == 0 and set(sharded) <= {0}


def encodings_for(
    trace: Trace, bands: Bands, in_float32: Program, wanted: StateFormat, order: Shape | None
) -> tuple[tuple[str, Encoding], ...]:
    """`order` is that of the parameter's axes, or None if its rows cannot hold blocks."""
    named = {OTHERS: wanted} if isinstance(wanted, str) else wanted
    tilings = (
        stage.tiling for stage in in_float32.kernels if stage.domain == ELEMENT and stage.tiling
    )
    order = order if all(tiling.keeps_rows_whole for tiling in tilings) else None
    chosen: list[tuple[str, Encoding]] = []
    proved = verdicts(trace, bands)
    for spec in (spec for spec in in_float32.state if spec.key in proved):
        name, form = spec.key, named.get(spec.key, named.get(OTHERS, "float32"))
        if name in named and form != "float32" and spec.domain != ELEMENT and order:
            raise RuleError(
                f"`{name}` has no value for each element, so it cannot be stored as {form}.",
                trace.location,
                trace.name,
            )
        role, is_unsigned, is_linear = proved[name]
        if spec.domain != ELEMENT or not (role is Role.FADING or name in named):
            continue
        blocks = order if order is None or list(order) != sorted(order) else ()
        if form != "float32" and not is_unsigned and _is_usually_unsigned(trace, bands, name):
            blocks = None
        if encoding := STATE_FORMATS[form].choose(StateTraits(is_unsigned, is_linear, blocks)):
            chosen.append((name, encoding))
    return tuple(chosen)


def _is_usually_unsigned(trace: Trace, bands: Bands, name: str) -> bool:
    """Whether it would be a second moment if its decay were in [0, 1].

    Signed codes are no way out for that, as they round small values to zero.
    """
    (variable,) = (variable for variable in trace.state if variable.name == name)
    equations = {a.symbol: a.value for a in trace.assignments}
    terms = Add.make_args(equations.get(variable.final, variable.final))
    decay = set().union(*(x.free_symbols for x in terms if x.has(variable.previous)))
    for symbol in reversed(equations):
        decay |= equations[symbol].free_symbols if symbol in decay or not decay else set()
    pairs = zip(trace.hyperparameters, bands, strict=True)
    usual = tuple(FRACTION if symbol in decay or band == ANY else band for symbol, band in pairs)
    return verdicts(trace, usual)[name].is_unsigned
