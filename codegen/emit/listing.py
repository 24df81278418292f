"""The one walk over a stage: it names the values and spells the lines that templates lay out."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple

from symstep.codegen.ir import ARRAYS, Node, Op, Ref, Scope, Space, reachable
from symstep.codegen.launch_config import LaunchConfig
from symstep.codegen.program import Program, Stage
from symstep.codegen.tables import TilingColumns
from symstep.codegen.tiling import FLAT

from .dialect import Dialect
from .indexing import Tiles
from .naming import Namespace, suggest
from .printer import Printer, Text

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
        self._printer = Printer(dialect)
        self._spelled: dict[Node, Text] = {}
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
        # The same goes for the arms of a branch, which are skipped without it.
        handed_on |= {
            arm
            for x in stage.body
            if x.op is Op.WHERE and stage.scope is Scope.MATRIX
            for arm in x.args[1:]
            if arm in stage.predicates
        }
        lines, position = [], None
        for node in stage.body:
            if node.op is Op.INDEX:
                position = self._bind(node)
                continue
            self._spelled[node] = self._printer.spell(node, [self._spelled[x] for x in node.args])
            text = self._text(node)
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
        self._spelled[node] = Text(name)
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

    def _text(self, node: Node) -> str:
        return self._spelled[node].code


def _note_last_uses(lines: list[Line], stage: Stage) -> None:
    targets = {line.node: line.target for line in lines}
    alive = set(stage.writes.values())
    for line in reversed(lines):
        for node in reachable(line.node.args, lambda x: x in targets or x in stage.reads):
            if node in targets and node not in alive:
                alive.add(node)
                line.last_uses.append(targets[node])
