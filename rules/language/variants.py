"""A rule's function and keywords, and the variants that are traced from them."""

import contextlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from .errors import Location, RuleError
from .keywords import REQUIRED, Binding, Keyword, refuse_unknown
from .trace import Shape, Trace
from .tracing.run import run
from .tracing.tracer import Tracer

RESERVED = (
    *("params", "rule", "seed", "state_format", "weight_format", "lazy"),
    *("backend", "flatten", "in_backward", "offload", "skip_nonfinite", "debug"),
)
"""Keywords that belong to the optimizer."""
EXAMPLE_SHAPE = (256, 512)
"""What a rule is traced for when there is no parameter to ask."""


class Traceable:
    """The part of a `Rule` that traces its function, once for each variant."""

    def __init__(
        self,
        name: str,
        function: Callable[..., Any],
        keywords: Sequence[Keyword],
        location: Location,
    ) -> None:
        self.name, self.function, self.location = name, function, location
        self.keywords = {keyword.name: keyword for keyword in keywords}
        self.inputs = [keyword.name for keyword in keywords if keyword.is_input]
        self.settable = {name: k for name, k in self.keywords.items() if not k.is_input}
        self._variants: dict[tuple[Any, ...], list[Trace]] = {}
        for taken in self.keywords.keys() & RESERVED:
            raise RuleError(f"`{taken}` is a keyword of the optimizer. Rename it.", location, name)

    @property
    def defaults(self) -> dict[str, Any]:
        """The default of each keyword that has one."""
        return {k.name: k.default for k in self.keywords.values() if k.default is not REQUIRED}

    def trace(self, shape: Shape = EXAMPLE_SHAPE, /, **values: Any) -> Trace:
        """The variant for these settings. A keyword with no default is taken to be a number."""
        refuse_unknown(values, self.keywords, self.name)
        return self.variant(self.bind_example(values), tuple(shape))

    def example(self, shape: Sequence[int] | None = None, /, **values: Any) -> Trace:
        """As `trace`. With no shape, a rule that refuses the example's is tried on other ranks."""
        if shape is not None:
            return self.trace(tuple(shape), **values)
        try:
            return self.trace(**values)
        except RuleError as error:
            for rank in (1, 3, 4) if error.depends_on_shape and not error.is_mistake else ():
                with contextlib.suppress(RuleError):
                    return self.trace(EXAMPLE_SHAPE[:1] * rank, **values)
            raise

    def bind(self, values: Mapping[str, Any]) -> Binding:
        """Check each keyword's value, and split options from numbers. Other keys are ignored."""
        numbers: list[Any] = []
        if self.inputs:
            values = {**values, **dict.fromkeys(self.inputs)}
        try:
            form = tuple([k.read(values[k.name], numbers) for k in self.keywords.values()])
        except KeyError as missing:
            raise TypeError(f"Rule {self.name!r} needs a value for {missing}.") from None
        return Binding(form, numbers)

    def bind_example(self, values: Mapping[str, Any]) -> Binding:
        """As `bind`, where a keyword that is left out has its default, or else is 1."""
        return self.bind(dict.fromkeys(self.keywords, 1.0) | self.defaults | dict(values))

    def variant(self, binding: Binding, shape: Shape) -> Trace:
        """The trace for a binding and a shape. It is made when it is first needed."""
        known = self._variants.setdefault(binding.form, [])
        for trace in known:
            if trace.fits(shape) and trace.agrees_with(binding.numbers):
                return trace
        tracer = Tracer(self.name, list(self.keywords.values()), binding, shape)
        known.append(trace := run(tracer, self.function, self.location))
        return trace
