"""Write the variants of a function as one, with an `if` only around the lines that differ.

Every path through the result runs exactly the lines of its own variant, in their order.
"""

from collections.abc import Callable, Iterator, Sequence
from difflib import SequenceMatcher
from typing import NamedTuple, TypeAlias

from .variants import Refusal, Switch, Tree, Variant


class _If(NamedTuple):
    subject: str
    values: tuple[str, ...]
    then: "_Block"
    otherwise: "_Block"


_Block: TypeAlias = tuple[str | _If, ...]
Lines = Callable[[Variant | Refusal], Sequence[str] | None]
"""The lines for a leaf, or None if the function is never called for it."""


def merged(tree: Tree, lines_for: Lines) -> list[str]:
    return list(_lines(_block(tree, lines_for) or ()))


def _block(tree: Tree, lines_for: Lines) -> _Block | None:
    if not isinstance(tree, Switch):
        lines = lines_for(tree)
        return None if lines is None else tuple(lines)
    rest = _block(tree.otherwise, lines_for)
    alike: dict[_Block, list[str]] = {}
    for value, arm in tree.arms.items():
        if (block := _block(arm, lines_for)) not in (None, rest):
            alike.setdefault(block or (), []).append(value)
    if rest is not None and _raises(rest) and alike:
        known = tuple(value for values in alike.values() for value in values)
        return (_If(tree.subject, known, (), rest), *(_chain(tree.subject, alike, None) or ()))
    return _chain(tree.subject, alike, rest)


def _chain(subject: str, alike: dict[_Block, list[str]], rest: _Block | None) -> _Block | None:
    for block, values in reversed(alike.items()):
        rest = block if rest is None else _either(subject, tuple(values), block, rest)
    return rest


def _raises(block: _Block) -> bool:
    return len(block) == 1 and isinstance(block[0], str) and block[0].startswith("raise ")


def _either(subject: str, values: tuple[str, ...], then: _Block, otherwise: _Block) -> _Block:
    if _raises(then):
        return (_If(subject, values, then, ()), *otherwise)
    if _raises(otherwise):
        return (_If(subject, values, (), otherwise), *then)
    block: list[str | _If] = []
    for tag, a, end_a, b, end_b in SequenceMatcher(None, then, otherwise, False).get_opcodes():
        part = then[a:end_a]
        block += part if tag == "equal" else [_If(subject, values, part, otherwise[b:end_b])]
    return tuple(block)


def _lines(block: _Block) -> Iterator[str]:
    for statement in block:
        if isinstance(statement, str):
            yield from statement.split("\n")
            continue
        subject, values, then, otherwise = statement
        relation = ("==", "in") if then else ("!=", "not in")
        operand = values[0] if len(values) == 1 else f"({', '.join(values)})"
        yield f"if {subject} {relation[len(values) > 1]} {operand}:"
        yield from _indented(then or otherwise)
        if then and len(otherwise) == 1 and isinstance(otherwise[0], _If):
            first, *rest = _lines(otherwise)
            yield from (f"el{first}", *rest)
        elif then and otherwise:
            yield "else:"
            yield from _indented(otherwise)


def _indented(block: _Block) -> Iterator[str]:
    return (f"    {line}" for line in _lines(block))
