"""Choose an encoding for each state, from the format that was asked for and the equations."""

from collections.abc import Mapping
from math import prod

from symstep.rules.language import RuleError, Trace
from symstep.rules.language.trace import Shape

from .bounds import FRACTION, Bands
from .encodings import BFLOAT16, Codes, Encoding
from .formats import STATE_FORMATS
from .ir import ELEMENT, GROUP_SIZE, DType
from .program import Program
from .roles import Role, verdicts

StateFormat = str | Mapping[str, str]
OTHERS = "*"


def is_state_format(value: object) -> bool:
    return all(x in STATE_FORMATS for x in (value.values() if isinstance(value, dict) else [value]))


def has_long_rows(shape: Shape, order: Shape, sharded: Shape) -> bool:
    """Whether groups fit into the rows. A group in two rows could lie in two shards."""
    is_long = len(shape) > 1 and shape[0] > 1 and prod(shape[1:]) >= GROUP_SIZE
    return is_long and order[0] == 0 and set(sharded) <= {0}


def encodings_for(
    trace: Trace, bands: Bands, plain: Program, wanted: StateFormat, order: Shape | None
) -> tuple[tuple[str, Encoding], ...]:
    """`order` is that of the parameter's axes, or None if its rows cannot hold groups."""
    named = {OTHERS: wanted} if isinstance(wanted, str) else wanted
    grids = (stage.grid for stage in plain.kernels if stage.domain == ELEMENT and stage.grid)
    order = order if all(grid.keeps_rows_whole for grid in grids) else None
    chosen: list[tuple[str, Encoding]] = []
    proved = verdicts(trace, bands)
    for spec in (spec for spec in plain.state if spec.key in proved):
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
        if form == "bfloat16":
            chosen.append((name, BFLOAT16))
        elif form == "int8" and order and (is_unsigned or not _is_usually_unsigned(trace, name)):
            axes = () if list(order) == sorted(order) else order
            chosen.append((name, Codes(DType.U8 if is_unsigned else DType.I8, axes, is_linear)))
    return tuple(chosen)


def _is_usually_unsigned(trace: Trace, name: str) -> bool:
    """Signed codes are no way out for a second moment, as they round small values to zero."""
    return verdicts(trace, (FRACTION,) * len(trace.hyperparameters))[name].is_unsigned
