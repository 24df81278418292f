"""The shapes of a trace's values, as far as typesetting needs them."""

from itertools import zip_longest

from sympy import Basic, Symbol

from symstep.rules.language import nodes
from symstep.rules.language.trace import Shape, Trace

CONSTANT, NUMBER, TENSOR = range(3)


class Shapes:
    """Tells constants, numbers and tensors apart, with no help from the compiler."""

    def __init__(self, trace: Trace) -> None:
        whole = trace.shape or (2,) * (trace.rank or 1)
        self._shapes: dict[Symbol, Shape] = {trace.weight: whole, trace.gradient: whole}
        self._constants = set(trace.hyperparameters)
        for _ in range(2):  # The second pass knows the state's shapes from the first.
            for a in trace.assignments:
                self._shapes[a.symbol] = self.shape(a.value)
            for v in trace.state:
                self._shapes[v.previous] = _broadcast([self.shape(v.final), self.shape(v.initial)])

    def level(self, value: Basic) -> int:
        if value.free_symbols <= self._constants:
            return CONSTANT
        return TENSOR if self.shape(value) else NUMBER

    def shape(self, value: Basic) -> Shape:
        match value:
            case Symbol():
                return self._shapes.get(value, ())
            case nodes.Reduction() if value.axes is not None:
                sizes = self.shape(value.operand)
                gone = {axis % max(1, len(sizes)) for axis in value.axes}
                return tuple(1 if axis in gone else n for axis, n in enumerate(sizes))
            case nodes.Reduction() | nodes.Numel() | nodes.Size():
                return ()
            case nodes.Reshape():
                return tuple(map(int, value.args[1]))
            case nodes.Transpose():
                sizes = self.shape(value.args[0])
                return sizes[:-2] + sizes[-2:][::-1]
            case nodes.Matmul():
                return self.shape(value.args[0])[:-1] + self.shape(value.args[1])[-1:]
            case nodes.Call():
                return value.args[0].shapes[int(value.args[1])]
        return _broadcast([self.shape(part) for part in value.args])


def _broadcast(shapes: list[Shape]) -> Shape:
    return tuple(map(max, zip_longest(*(shape[::-1] for shape in shapes), fillvalue=1)))[::-1]
