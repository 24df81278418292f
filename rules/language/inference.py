"""The shapes of a rule's values, as far as they can be told without the compiler."""

from collections.abc import Iterable, Mapping
from contextlib import suppress
from itertools import zip_longest

from sympy import Basic, Symbol

from . import nodes, shapes
from .errors import RuleError
from .trace import Assignment, Shape


class Shapes:
    """A value whose operands do not fit, or are not known yet, is taken for one number."""

    def __init__(
        self,
        given: Mapping[Symbol, Shape],
        assignments: Iterable[Assignment],
        state: Mapping[Symbol, Iterable[Basic]],
    ) -> None:
        """`state` has, for each previous value, what is known to be stored in it."""
        self._known: dict[Basic, Shape] = {}
        for _ in range(3):  # Each round knows more of the state's shapes from the one before.
            stored = {old: _widest(map(self.of, values)) for old, values in state.items()}
            self._known = {**given, **stored}
            for a in assignments:
                self._known[a.symbol] = self.of(a.value)

    def of(self, value: Basic) -> Shape:
        if value not in self._known:
            self._known[value] = ()
            with suppress(RuleError):
                self._known[value] = self._infer(value)
        return self._known[value]

    def _infer(self, value: Basic) -> Shape:
        match value:
            case nodes.Reduction() if value.axes is not None:
                sizes = self.of(value.operand)
                gone = {axis % max(1, len(sizes)) for axis in value.axes}
                return tuple(1 if axis in gone else n for axis, n in enumerate(sizes))
            case nodes.Reduction() | nodes.Numel() | nodes.Size():
                return ()
            case nodes.Noise() if value.extent is not None:
                return value.extent
            case nodes.Reshape():
                wanted = tuple(map(int, value.args[1]))
                return shapes.of_reshape(self.of(value.args[0]), wanted) if -1 in wanted else wanted
            case nodes.Transpose():
                return shapes.of_transpose(self.of(value.args[0]))
            case nodes.Matmul():
                return shapes.of_product(*map(self.of, value.args[:2]))
            case nodes.Call():
                return value.args[0].shapes[value.result]
            case nodes.Linalg():
                operands = list(map(self.of, value.operands))
                return shapes.resolve(value.name, operands, value.options).shapes[value.result]
        return _widest(map(self.of, value.args))


def _widest(parts: Iterable[Shape]) -> Shape:
    return tuple(map(max, zip_longest(*(shape[::-1] for shape in parts), fillvalue=1)))[::-1]
