"""How a back end spells the IR. All share Python's operators."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

from symstep.codegen.ir import DType
from symstep.codegen.program import Program, Stage


@dataclass(frozen=True, eq=False)
class Dialect:
    """A format string for each kind of operation. `{0}` is its first operand."""

    name: str
    dtype: str
    constant: str
    cast: str
    bitcast: str
    where: str
    call: str
    inlines: bool = True
    """Otherwise each operation gets a line of its own."""
    matrix: str = "matrix.{name}({args})"
    around: str = ""
    """If set, it encloses every operation."""
    nonfinite: str = 'float("{}")'
    special: Mapping[str | tuple[str, DType], str] = field(default_factory=dict)
    """Spellings that replace the usual one, by operation or by operation and type."""
    for_stage: Callable[[Stage, Program], "Dialect"] | None = None
    """Chooses another dialect for some stages."""
