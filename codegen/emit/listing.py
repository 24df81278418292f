"""The one walk over a stage: it names the values and spells the lines that templates lay out."""

import math
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple

from symstep.codegen.ir import ARRAYS, DType, MatrixOp, Node, Op, Ref, Scope, Space, reachable
from symstep.codegen.launch_config import LaunchConfig
from symstep.codegen.program import Program, Stage
from symstep.codegen.tables import TilingColumns
from symstep.codegen.tiling import FLAT

from .dialect import Dialect
from .indexing import Tiles
from .naming import Namespace, suggest

_ATOM, _UNARY, _COMPARISON = 9, 8, 1
_INFIX = {
    Op.MUL: ("*", 7),
    Op.DIV: ("/", 7),
    Op.ADD: ("+", 6),
    Op.SUB: ("-", 6),
    # Python ranks these four apart. Readers do not, so a mix of them gets parentheses.
    Op.SHL: ("<<", 3),
    Op.SHR: (">>", 3),
    Op.AND: ("&", 3),
    Op.XOR: ("^", 3),
    Op.OR: ("|", 3),
    Op.LT: ("<", _COMPARISON),
    Op.LE: ("<=", _COMPARISON),
    Op.EQ: ("==", _COMPARISON),
    Op.NE: ("!=", _COMPARISON),
}
_PREFIX = {Op.NEG: "-", Op.NOT: "~"}
_LONGEST_INLINE = 56


class Access(NamedTuple):
    """A read into the variable `text`, or a write of the expression `text`."""

    text: str
    ref: Ref
    column: int
    dtype: str
    address: str
    """The variable that holds the place's address, if it has one."""
    node: Node
    predicate: str | None
    blocks: TilingColumns | None
    """For a partial sum, the tiling whose blocks made it."""


class Line(NamedTuple):
    target: str
    value: str
    node: Node
    predicate: str | None
    last_uses: list[str]
    """The variables that no later line needs."""


@dataclass(frozen=True)
class Listing:
    name: str
    stage: Stage
    columns: TilingColumns | None
    tiles: Tiles | None
    reads: list[Access]
    lines: list[Line]
    writes: list[Access]
    position: str | None
    """The variable for the elements' positions, if the stage needs them."""

    @property
    def kind(self) -> str:
        """Which part of a template lays it out."""
        if self.stage.tiling:
            return "tiles" if self.tiles else "flat"
        return "matrices" if self.stage.scope is Scope.MATRIX else "scalars"

    def reading(self, *kinds: str) -> list[Access]:
        return [access for access in self.reads if access.ref.space in kinds]

    def writing(self, *kinds: str) -> list[Access]:
        return [access for access in self.writes if access.ref.space in kinds]

    @property
    def loads(self) -> list[Access]:
        return self.reading(*ARRAYS)

    @property
    def stores(self) -> list[Access]:
        return self.writing(*ARRAYS)

    @property
    def overwrites_what_it_reads(self) -> bool:
        return not self.stage.writes.keys().isdisjoint(self.stage.reads.values())

    @property
    def addressed(self) -> list[Access]:
        """One access for each place that is reached through an address."""
        by_column = {a.column: a for a in self.reads + self.writes if a.address}
        return [by_column[column] for column in sorted(by_column)]


def list_stage(
    program: Program,
    stage: Stage,
    name: str,
    dialect: Dialect,
    config: LaunchConfig,
    reserved: Iterable[str],
) -> Listing:
    tiles = Tiles(stage, config) if stage.tiling not in (None, FLAT) else None
    walk = _Walk(program, stage, dialect, [*reserved, *(tiles.variables if tiles else ())])
    columns = program.columns.tilings[stage.tiling] if stage.tiling else None
    return Listing(name, stage, columns, tiles, *walk.run())


class _Walk:
    def __init__(
        self, program: Program, stage: Stage, dialect: Dialect, reserved: Iterable[str]
    ) -> None:
        self._program, self._stage, self._dialect = program, stage, dialect
        self._namespace = Namespace(reserved)
        self._spelled: dict[Node, tuple[str, int]] = {}
        self._addresses: dict[Ref, str] = {}

    def run(self) -> tuple[list[Access], list[Line], list[Access], str | None]:
        stage = self._stage
        variables = {x: self._bind(x) for x in stage.reads}
        reads = [self._access(variables[x], ref, x, x) for x, ref in stage.reads.items()]
        uses = Counter([*(arg for x in stage.body for arg in x.args), *stage.writes.values()])
        # Torch skips a whole line, so what is written may not hide inside a write.
        handed_on = {
            x
            for p, x in stage.writes.items()
            if p.space is Space.SLOT or stage.scope is Scope.MATRIX
        }
        lines, position = [], None
        for node in stage.body:
            if node.op is Op.INDEX:
                position = self._bind(node)
                continue
            text, _ = self._spelled[node] = self._spell(node)
            stands_alone = node in self._program.names or node in handed_on or uses[node] > 1
            if node.op is not Op.CONSTANT and (
                stands_alone or len(text) > _LONGEST_INLINE or not self._dialect.inlines
            ):
                lines.append(Line(self._bind(node), text, node, self._predicate(node), []))
        _note_last_uses(lines, stage)
        writes = [self._access(self._text(x), p, x, p) for p, x in stage.writes.items()]
        return reads, lines, writes, position

    def _predicate(self, key: Node | Ref) -> str | None:
        predicates = self._stage.predicates
        return self._text(predicates[key]) if key in predicates else None

    def _bind(self, node: Node) -> str:
        name = self._namespace.claim(suggest(node, self._program.names))
        self._spelled[node] = name, _ATOM
        return name

    def _access(self, text: str, ref: Ref, node: Node, predicated: Node | Ref) -> Access:
        program = self._program
        if ref in program.columns.addresses and ref not in self._addresses:
            stem = ref.name or ref.space[0]
            if ref.space is Space.SCRATCH:
                stem = f"{suggest(node, program.names)}_{ref.fold or 'scratch'}"
            self._addresses[ref] = self._namespace.claim(f"{stem}_at")
        tiling = program.writers[ref].tiling if ref.space is Space.PARTIAL else None
        return Access(
            text,
            ref,
            program.columns.of(ref),
            self._dialect.dtype.format(node.dtype),
            self._addresses.get(ref, ""),
            node,
            self._predicate(predicated),
            program.columns.tilings[tiling] if tiling else None,
        )

    def _text(self, node: Node, binding: int = 0) -> str:
        text, precedence = self._spelled[node]
        return text if precedence >= binding else f"({text})"

    def _spell(self, node: Node) -> tuple[str, int]:
        dialect = self._dialect
        if node.op is Op.MATRIX:
            return self._matrix(node), _ATOM
        if node.op is Op.WHERE and node.args[0].op is Op.BROADCAST:
            condition, if_true, if_false = (self._text(arg, _COMPARISON) for arg in node.args)
            return f"{if_true} if {condition} else {if_false}", 0
        name = node.name
        form = dialect.special.get((name, node.dtype)) or dialect.special.get(name)
        if not form and node.op in _INFIX:
            return self._infix(node)
        if not form and node.op in _PREFIX:
            return _PREFIX[node.op] + self._text(node.args[0], _ATOM), _UNARY
        form = form or getattr(dialect, node.op.value)
        binding = _ATOM if form.startswith("{0}.") else 0
        args = [self._text(arg, binding) for arg in node.args] or [self._literal(node)]
        dtype = dialect.dtype.format(node.dtype)
        return form.format(*args, args=", ".join(args), name=name, dtype=dtype), _ATOM

    def _matrix(self, node: Node) -> str:
        function, fixed = node.get(MatrixOp)
        keywords = (f"{k}=callees[{v}]" if k == "callee" else f"{k}={v!r}" for k, v in fixed)
        return f"matrix.{function}({', '.join([*map(self._text, node.args), *keywords])})"

    def _infix(self, node: Node) -> tuple[str, int]:
        symbol, precedence = _INFIX[node.op]
        # Floats do not associate, so a right operand of the same rank keeps its parentheses.
        bindings = (precedence, precedence + 1) if precedence > 3 else (_UNARY, _UNARY)
        if precedence == _COMPARISON:
            bindings = (4, 4)
        sides = [self._text(arg, binding) for arg, binding in zip(node.args, bindings, strict=True)]
        # Beside a typed operand, a bare literal takes that operand's type in every dialect.
        is_literal = [arg.op is Op.CONSTANT and arg.dtype is not DType.BOOL for arg in node.args]
        if sum(is_literal) == 1:
            sides[is_literal[1]] = self._literal(node.args[is_literal[1]])
        return f" {symbol} ".join(sides), precedence

    def _literal(self, node: Node) -> str:
        value = node.value
        if node.dtype is DType.I32 and abs(value) > 255:
            return f"{value:#x}"
        if node.dtype is DType.F32 and abs(value) >= 2.0**128 - 2.0**103:
            value *= math.inf  # torch refuses to round a literal up to infinity.
        if math.isfinite(value):
            return repr(value)
        return "-" * (value < 0) + self._dialect.nonfinite.format(abs(value))


def _note_last_uses(lines: list[Line], stage: Stage) -> None:
    targets = {line.node: line.target for line in lines}
    alive = set(stage.writes.values())
    for line in reversed(lines):
        for node in reachable(line.node.args, lambda x: x in targets or x in stage.reads):
            if node in targets and node not in alive:
                alive.add(node)
                line.last_uses.append(targets[node])
