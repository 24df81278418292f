"""Tell a trace's constants, numbers and tensors apart, which typesetting puts in that order."""

from sympy import Basic

from symstep.rules.language.inference import Shapes
from symstep.rules.language.trace import Trace

CONSTANT, NUMBER, TENSOR = range(3)
_ANY_SIZE = 720720
"""For a rule that does not ask for sizes. It can be cut in many ways."""


class Levels(Shapes):
    def __init__(self, trace: Trace) -> None:
        whole = trace.shape or (_ANY_SIZE,) * (trace.rank or (2 if trace.uses_matrices else 1))
        state = {v.previous: (v.final, v.initial) for v in trace.state}
        super().__init__({trace.weight: whole, trace.gradient: whole}, trace.assignments, state)
        self._constants = set(trace.hyperparameters)

    def level(self, value: Basic) -> int:
        if value.free_symbols <= self._constants:
            return CONSTANT
        return TENSOR if self.of(value) else NUMBER
