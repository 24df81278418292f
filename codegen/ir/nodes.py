"""Operations, and the typed attribute that each has."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from enum import StrEnum, auto
from typing import Any, NamedTuple, TypeVar

from .refs import Ref
from .types import Domain, DType, Fold, Scope

T = TypeVar("T")


class CompilerError(AssertionError):
    """A fault in the compiler. A mistake in a rule raises `RuleError`."""


class Op(StrEnum):
    """The operations. `ATTRIBUTES` has the type of each one's attribute."""

    CONSTANT = auto()
    LOAD = auto()
    """The content of a `Ref` before the step."""
    INDEX = auto()
    """An element's position in its tensor's memory."""
    BROADCAST = auto()
    """A float64 scalar, as each element of its tensor sees it."""
    REDUCE = auto()
    """A fold over the axes that the result's domain lacks."""
    HANDOFF = auto()
    """An array, as a stage over another domain sees it."""
    MATRIX = auto()
    """A function of the matrix library."""
    EXCHANGE = auto()
    """A fold over the model's tensors."""
    SHARDS = auto()
    """A fold over the ranks that hold a tensor."""
    QUANT_MAX = auto()
    """The largest of the integers, none negative, in an element's quantisation block."""
    STATISTIC = auto()
    """One of the language's reductions, such as a norm, until it is decomposed."""
    DRAW = auto()
    """Noise for each element at the given step, until it is decomposed."""
    CAST = auto()
    BITCAST = auto()
    CALL = auto()
    """An elementwise function, by its name."""
    WHERE = auto()
    ADD = auto()
    SUB = auto()
    MUL = auto()
    DIV = auto()
    NEG = auto()
    LT = auto()
    LE = auto()
    EQ = auto()
    NE = auto()
    AND = auto()
    OR = auto()
    XOR = auto()
    NOT = auto()
    SHL = auto()
    SHR = auto()
    """Keeps the sign."""


class Across(NamedTuple):
    """A fold across tensors: the model reduction called `key`, or the shards along `axes`."""

    fold: Fold
    key: str = ""
    axes: tuple[int, ...] = ()


LINALG = "linalg."
"""Starts the name of a `MatrixOp` that is in the torch back end's module of that name."""


class MatrixOp(NamedTuple):
    """A function of the matrix library, and its keyword arguments."""

    name: str
    keywords: tuple[tuple[str, Any], ...] = ()

    @property
    def options(self) -> dict[str, Any]:
        return dict(self.keywords)


class Statistic(NamedTuple):
    """A reduction by its name, over some axes, or with None over the tensor into one float64."""

    name: str
    axes: tuple[int, ...] | None


class Draw(NamedTuple):
    """A distribution by its name. Draws of different streams are independent."""

    name: str
    stream: str


Attribute = float | str | Ref | Fold | Across | MatrixOp | Statistic | Draw | None
ATTRIBUTES: dict[Op, Any] = {
    Op.CONSTANT: float | int,
    Op.LOAD: Ref,
    Op.REDUCE: Fold,
    Op.MATRIX: MatrixOp,
    Op.EXCHANGE: Across,
    Op.SHARDS: Across,
    Op.STATISTIC: Statistic,
    Op.DRAW: Draw,
    Op.CALL: str,
}


@dataclass(frozen=True, eq=False, repr=False)
class Node:
    """One operation. Equal operations in a graph are one object, so identity is equality."""

    op: Op
    dtype: DType
    domain: Domain
    args: tuple["Node", ...]
    attribute: Attribute
    serial: int
    """Operands have smaller serials than their users."""
    owner: str
    """The equation that first needed it."""

    @property
    def scope(self) -> Scope:
        return self.domain.scope

    @property
    def value(self) -> float:
        """That of a constant."""
        return self.get(ATTRIBUTES[Op.CONSTANT])

    @property
    def name(self) -> str:
        """That of the function that it applies, or else of its operation."""
        if isinstance(self.attribute, MatrixOp | Statistic | Draw):
            return self.attribute.name
        return self.get(str) if self.op is Op.CALL else self.op.value

    def get(self, kind: type[T]) -> T:
        """The attribute, which must be of this type."""
        if not isinstance(self.attribute, kind):
            raise CompilerError(f"{self.op} has the attribute {self.attribute!r}, not a {kind}")
        return self.attribute

    def is_constant(self, value: float) -> bool:
        return self.op is Op.CONSTANT and self.attribute == value

    def loads(self, ref: Ref) -> bool:
        return self.op is Op.LOAD and self.attribute == ref


def reachable(roots: Iterable[Node], is_leaf: Callable[[Node], bool] | None = None) -> list[Node]:
    """The roots and all that they depend on, operands first. Whatever is left out is dead."""
    seen: set[Node] = set()
    pending = list(roots)
    while pending:
        node = pending.pop()
        if node not in seen:
            seen.add(node)
            if not (is_leaf and is_leaf(node)):
                pending += node.args
    return sorted(seen, key=lambda node: node.serial)
