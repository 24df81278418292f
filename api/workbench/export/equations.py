"""The functions of an exported file that are plain torch: the layout, the step and the views."""

import textwrap
from collections.abc import Callable
from functools import cached_property, partial

from symstep.codegen.analysis import model_wide
from symstep.codegen.compiler import STEP, compile_program
from symstep.codegen.emit.naming import Namespace
from symstep.codegen.ir import Across, Node, Scope
from symstep.codegen.lower.step import lower
from symstep.codegen.program import Program
from symstep.codegen.signature import KernelSignature, whole_tensor_signature
from symstep.codegen.state import StateSpec
from symstep.codegen.tasks import Step, Task, View
from symstep.rules.language import RuleError, Trace

from .callees import Callees
from .literals import number, quoted
from .merging import merged
from .variants import Refusal, Tree, Variant, variants_in
from .whole_tensor import Outside, write


class Equations:
    def __init__(self, tree: Tree, callees: Callees) -> None:
        self.tree, self.variants = tree, variants_in(tree)
        self._callees = callees
        self._reductions: dict[str, str] = {}
        self._namespace = Namespace(())
        self.noises: dict[tuple[str, ...], str] = {}
        """The functions that draw noise, by their lines."""

    @cached_property
    def tasks(self) -> dict[Trace, Step]:
        """Every variant joins the model reductions that any may need."""
        programs = {variant.trace: _program(variant) for variant in self.variants}
        try:
            return {t: Step(owed) for t, owed in model_wide.contributions(programs).items()}
        except RuleError:  # Such variants cannot be mixed, which a step finds out before it writes.
            return dict.fromkeys(programs, STEP)

    @property
    def has_model_reductions(self) -> bool:
        return any(_program(variant).transfers for variant in self.variants)

    @property
    def model_wide_state(self) -> list[str]:
        specs = (spec for variant in self.variants for spec in _program(variant).state)
        return list(dict.fromkeys(spec.key for spec in specs if spec.scope is Scope.MODEL))

    @property
    def model_wide_hyperparameters(self) -> list[int]:
        """The positions of those that must be the same in all groups."""
        programs = list(map(_program, self.variants))
        shared = list(map(model_wide.shared_state, programs))
        names = {name for state in shared for name in state.hyperparameters}
        if any(state.recipes != shared[0].recipes for state in shared):
            questions = (question for v in self.variants for question in v.trace.answers)
            names |= {symbol.name for question in questions for symbol in question.free_symbols}
        return [n for n, name in enumerate(programs[0].hyperparameters) if name in names]

    def reduction_name(self, key: str, owner: str) -> str:
        if key not in self._reductions:
            self._reductions[key] = self._namespace.claim(owner)
        return self._reductions[key]

    def layout(self) -> list[str]:
        """This function is called first, so it is the one that refuses."""

        def lines(leaf: Variant | Refusal) -> list[str]:
            if isinstance(leaf, Refusal):
                parts = textwrap.wrap(leaf.reason, 80, drop_whitespace=False)
                if len(leaf.reason) <= 66:
                    return [f"raise ValueError({quoted(leaf.reason)})"]
                return ["\n    ".join(["raise ValueError(", *map(quoted, parts)]) + "\n)"]
            return [_slot(spec, leaf) for spec in _program(leaf).state]

        return merged(self.tree, lines)

    def step(self) -> list[str]:
        return self._function(lambda trace: self.tasks[trace])

    def views(self) -> dict[str, list[str]]:
        names = dict.fromkeys(name for variant in self.variants for name in variant.trace.views)
        return {name: self._function(partial(_view, name)) for name in names}

    def _noise_name(self, lines: list[str]) -> str:
        return self.noises.setdefault(tuple(lines), f"_noise_{len(self.noises) + 1}")

    def _function(self, task_for: Callable[[Trace], Task | None]) -> list[str]:
        def name_of(node: Node) -> str:
            return self.reduction_name(node.get(Across).key, node.owner)

        def lines(leaf: Variant | Refusal) -> list[str] | None:
            if isinstance(leaf, Refusal):
                return None
            if (task := task_for(leaf.trace)) is None:
                return ["return w"]
            dataflow = lower(leaf.trace, _signature(leaf), task)
            callees = [self._callees.name_of(c.function) for c in dataflow.graph.callees]
            outside = Outside(callees, name_of, self._noise_name)
            return write(leaf.trace, dataflow, outside)

        return merged(self.tree, lines)


def _view(name: str, trace: Trace) -> View | None:
    return View(name) if name in trace.views else None


def _signature(variant: Variant) -> KernelSignature:
    dtype = "float64" if variant.dtype == "float64" else "float32"
    return whole_tensor_signature(variant.trace, variant.shape, dtype)


def _program(variant: Variant) -> Program:
    return compile_program(variant.trace, _signature(variant), STEP)


def _slot(spec: StateSpec, variant: Variant) -> str:
    arguments = [f"start={number(start)}"] if (start := spec.start) else []
    if spec.scope is Scope.AXIS:
        arguments.insert(0, _axis_shape(spec.domain.extent, len(variant.shape)))
    elif spec.domain.is_array:
        arguments.insert(0, "w.shape" if spec.scope is Scope.ELEMENT else repr(spec.domain.extent))
    return f"layout[{quoted(spec.key)}] = Slot({', '.join(arguments)})"


def _axis_shape(kept: tuple[int, ...], rank: int) -> str:
    """Spelled, where possible, so that one text serves several ranks."""
    dropped = [axis - rank for axis in range(rank) if axis not in kept]
    if len(dropped) == 1:
        return f"reduced(w.shape, [{dropped[0]}])"
    return f"reduced(w.shape, {'range(1, w.ndim)' if kept == (0,) else dropped})"
