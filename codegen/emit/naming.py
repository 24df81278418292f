"""Identifiers for generated code: the rule's own names where it has them, and never a clash."""

import keyword
import re
import unicodedata
from collections import Counter
from collections.abc import Iterable, Mapping

from symstep.codegen.ir import Across, Node, Op

_LONGEST_DERIVED_NAME = 36
_JOINTS = {Op.ADD: "plus", Op.SUB: "minus", Op.MUL: "times", Op.DIV: "over"}


def identifier(text: str) -> str:
    """Reduce any text to an ASCII name, spelling out Greek letters."""
    letters = unicodedata.normalize("NFKC", text)
    spelled = re.sub("[\u0391-\u03c9]", _spell, letters)
    name = re.sub(r"[^A-Za-z0-9]+", "_", spelled).strip("_")
    return name if name[:1].isalpha() else f"x{name}"


def _spell(letter: re.Match[str]) -> str:
    return unicodedata.name(letter[0], "x").split()[-1].lower()


class Namespace:
    def __init__(self, reserved: Iterable[str]) -> None:
        self._taken = {*reserved, *keyword.kwlist}
        self._uses: Counter[str] = Counter()

    def claim(self, wanted: str) -> str:
        stem = name = identifier(wanted)
        while name in self._taken:
            self._uses[stem] += 1
            name = f"{stem}_{self._uses[stem] + 1}"
        self._taken.add(name)
        return name


def suggest(node: Node, names: Mapping[Node, str]) -> str:
    """A name that says what a node is, or else which equation it belongs to."""
    if node.op is Op.BROADCAST:
        return _describe(node.args[0], names, 2) or f"{node.owner}_scale"
    if node.op is Op.REDUCE:
        return f"{node.owner}_{node.attribute}"
    if node.op in (Op.HANDOFF, Op.SHARDS):
        return names.get(node) or suggest(node.args[0], names)
    if node.op is Op.EXCHANGE:
        return f"{node.owner}_model_{node.get(Across).fold}"
    return _describe(node, names, 2) or f"{node.owner}_part"


def _describe(node: Node, names: Mapping[Node, str], depth: int) -> str | None:
    if node in names:
        return names[node]
    if node.op is Op.CONSTANT:
        return "one" if node.attribute == 1 else None
    if not depth or not (node.op in _JOINTS or node.op is Op.CALL):
        return None
    parts = [part for arg in node.args if (part := _describe(arg, names, depth - 1))]
    if len(parts) < len(node.args):
        return None
    name = "_".join([node.name, *parts]) if node.op is Op.CALL else None
    name = name or f"_{_JOINTS[node.op]}_".join(parts)
    return name if len(name) <= _LONGEST_DERIVED_NAME else None
