"""Write a dataflow as one pure function of plain torch, for one whole parameter.

The function takes `w`, `g`, a dict `state` and the hyperparameters. It puts the new state in the
dict, returns the new weight and changes no tensor. At a model reduction it yields its share.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import NamedTuple

from sympy import sympify

from symstep.codegen.ir import (
    GRADIENT,
    WEIGHT,
    Fold,
    Node,
    Op,
    Ref,
    Space,
    TensorFact,
    reachable,
)
from symstep.codegen.lower.step import Dataflow
from symstep.codegen.program import StateSpec
from symstep.codegen.signature import KernelSignature, shape_for
from symstep.rules.language import Trace
from symstep.rules.language.trace import Shape

from . import idioms
from .naming import Namespace, suggest
from .spelling import Form, Purpose, Speller, Text, quoted

NOISE_KEY = "noise_key"
RESERVED = (
    *("torch", "math", "finite", "watch", "w", "g", "state", "layout", "group", "tuple", "range"),
    *("scalar", "total", "total_square", "mean", "norm", "rms", "amax", "sign", "matmul", "call"),
    *("positions", "require", "Slot", "reduced", "inputs", "OPTIONS", "ValueError", NOISE_KEY),
    "as_numbers",
)
"""The words that generated functions use, which a rule's names must avoid."""

_WIDTH = 72
"""Of an expression. A longer one has its operands named."""
_SHORT = 14


class Outside(NamedTuple):
    """How a function refers to what lies outside it."""

    callees: Sequence[str]
    """The names of `graph.callees`."""
    reduction_name: Callable[[Node], str] = lambda node: node.attribute[1]
    noise_name: Callable[[list[str]], str] | None = None
    """If given, it names a function of `(w, state, noise_key)` with these lines."""
    reduction_order: Sequence[str] = ()
    """If given, the keys of all model reductions, in the order in which they are to be yielded."""


class Body(NamedTuple):
    lines: list[str]
    operands: dict[Node, Sequence[Node]]
    """Each operation that the lines compute, after its operands."""
    results: dict[Ref, Node]


def signature_for(
    trace: Trace, shape: Shape, dtype: str, wide_state: frozenset[str] = frozenset()
) -> KernelSignature:
    """Whole tensors are indexed logically, so only their dtype and shape matter."""
    shape = shape_for(trace, tuple(shape))
    order = tuple(range(len(shape)))
    return KernelSignature(
        weight=dtype,
        gradient=dtype,
        weight_format="nearest",
        shape=shape,
        order=order,
        wide_state=wide_state,
    )


def start_of(spec: StateSpec) -> float:
    """What state holds before its first step. A start that is computed replaces it then."""
    return float(spec.initial) if sympify(spec.initial).is_number else 0.0


def parameter_names(trace: Trace) -> list[str]:
    """For the hyperparameters, in their order."""
    namespace = Namespace(RESERVED)
    return [namespace.claim(symbol.name) for symbol in trace.hyperparameters]


def write(trace: Trace, dataflow: Dataflow, purpose: Purpose, outside: Outside) -> Body:
    return _Writer(trace, dataflow, purpose, outside).run(dataflow.stores, dataflow.contributions)


class _Writer:
    def __init__(
        self, trace: Trace, dataflow: Dataflow, purpose: Purpose, outside: Outside
    ) -> None:
        self._trace, self._dataflow, self._purpose, self._outside = (
            trace,
            dataflow,
            purpose,
            outside,
        )
        self._speller = Speller(trace, dataflow, purpose, outside.callees)
        names = parameter_names(trace)
        self._namespace = Namespace([*RESERVED, *names])
        self._arguments = {WEIGHT: "w", GRADIENT: "g"}
        self._arguments[Ref(Space.FACT, TensorFact.NOISE_KEY)] = NOISE_KEY
        for symbol, name in zip(trace.hyperparameters, names, strict=True):
            self._arguments[Ref(Space.HYPERPARAMETER, symbol.name)] = name
        written = {a.symbol.name: a.name for a in trace.assignments} | {trace.step.name: "t"}
        self._equations: dict[Node, str] = {}
        for node, name in dataflow.graph.names.items():
            if name in written:
                self._equations.setdefault(self._speller.resolved(node), written[name])
        self._stems = written
        self._noise = idioms.noise_among(reachable(dataflow.stores.values()))
        self._users: dict[Node, list[Node | None]] = defaultdict(list)
        self._texts: dict[Node, Text] = {}
        self._emitted: set[Node] = set()
        self._holders: dict[str, list[tuple[str, Node]]] = defaultdict(list)
        self._lines: list[str] = []

    def run(self, stores: Mapping[Ref, Node], contributions: Iterable[Node] = ()) -> Body:
        results = {ref: self._speller.resolved(node) for ref, node in stores.items()}
        shared = [x for x in reachable(contributions) if x.op is Op.EXCHANGE]
        forms = self._forms([*results.values(), *shared])
        for user, operands in [
            *((x, f.operands) for x, f in forms.items()),
            (None, results.values()),
        ]:
            for operand in operands:
                self._users[operand].append(user)
        for node, form in forms.items():
            self._spell(node, form)
        for node in results.values():  # Every read of the old state comes before any write.
            if "state[" in self._texts[node].code:
                self._name(node)
        for ref, node in results.items():
            if ref != WEIGHT:
                self._lines.append(f"state[{quoted(ref.name)}] = {self._texts[node].tensor.code}")
        weight = self._texts[results[WEIGHT]].tensor.code if WEIGHT in results else "w"
        graph = {node: form.operands for node, form in forms.items()}
        return Body([*self._lines, f"return {weight}"], graph, results)

    def _forms(self, roots: Iterable[Node]) -> dict[Node, Form]:
        """In the order written, except that a predicate comes before what it guards."""
        found: dict[Node, Form] = {}
        pending = list(roots)
        while pending:
            if (node := pending.pop()) not in found:
                found[node] = self._form(node)
                pending += found[node].operands
        ordered: dict[Node, Form] = {}
        pending = sorted(found, key=lambda node: -node.serial)
        exchanges = [node for node in pending if node.op is Op.EXCHANGE]
        for key in reversed(self._outside.reduction_order):
            pending += (node for node in exchanges if node.attribute[1] == key)
        while pending:
            if early := [x for x in found[pending[-1]].operands if x not in ordered]:
                pending += early
            else:
                node = pending.pop()
                ordered[node] = found[node]
        return ordered

    def _form(self, node: Node) -> Form:
        if node.op is Op.LOAD and node.attribute in self._arguments:
            return Form([], lambda: Text(self._arguments[node.attribute]))
        if self._is_drawn_outside(node) and self._outside.noise_name:
            inside = self._outside._replace(noise_name=None)
            body = _Writer(self._trace, self._dataflow, self._purpose, inside).run({WEIGHT: node})
            text = Text(f"{self._outside.noise_name(body.lines)}(w, state, {NOISE_KEY})")
            return Form([], lambda: text)
        if node.op is not Op.EXCHANGE:
            return self._speller.form(node)
        fold = "torch.sum" if node.attribute[0] is Fold.SUM else "torch.amax"
        start = f"yield {quoted(self._outside.reduction_name(node))}, {fold}"
        # Only tensors that count are stepped at all, so the share needs no condition.
        share = self._speller.resolved(node.args[0].args[1])
        return Form([share], lambda x: Text(f"{start}, {x.tensor.code}", 0))

    def _is_drawn_outside(self, node: Node) -> bool:
        return node in self._noise and self._outside.noise_name is not None

    def _spell(self, node: Node, form: Form) -> None:
        texts = self._texts
        texts[node] = form.spell(*(texts[x] for x in form.operands))
        for operand in sorted(form.operands, key=lambda x: -len(texts[x].code)):
            if len(texts[node].code) > _WIDTH and len(texts[operand].code) > 2 * _SHORT:
                self._name(operand)
                texts[node] = form.spell(*(texts[x] for x in form.operands))
        code = texts[node].code
        is_short_scalar = not node.domain.is_array and len(code) <= _SHORT and "(" not in code
        is_shared = len(self._users[node]) > 1 and form.operands and not is_short_scalar
        is_watched = self._purpose is Purpose.WATCHING and node.op is not Op.CONSTANT
        is_effect = node.op is Op.EXCHANGE or self._is_drawn_outside(node)
        if node in self._equations or is_effect or is_shared or is_watched:
            self._name(node)
        if is_watched:
            self._lines.append(f"watch({node.serial}, {texts[node].code})")

    def _name(self, node: Node) -> None:
        """A variable is assigned again, as in the rule, once its last value has no more uses."""
        text = self._texts[node]
        if text.code.isidentifier():
            return
        self._emitted.add(node)
        stem = self._equations.get(node) or self._suggestion(node)
        holders = self._holders[stem]
        free = next((holder for holder in holders if self._is_spent(holder[1])), None)
        name = free[0] if free else self._namespace.claim(stem)
        holders[:] = [*(holder for holder in holders if holder is not free), (name, node)]
        self._lines.append(f"{name} = {text.code}")
        self._texts[node] = Text(name, is_number=text.is_number)

    def _suggestion(self, node: Node) -> str:
        if self._is_drawn_outside(node):
            return "noise"
        name = suggest(node, self._dataflow.graph.names)
        stem, rest = self._stems.get(node.owner), name.removeprefix(f"{node.owner}_")
        return f"{stem}_{rest}" if stem and rest != name else name

    def _is_spent(self, node: Node) -> bool:
        """Whether every use of a node is in a line that has been written."""
        return all(
            user in self._emitted or (user in self._texts and self._is_spent(user))
            for user in self._users[node]
        )
