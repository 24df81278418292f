"""Write a task as one readable function of torch, for one whole parameter.

The function takes `w`, `g`, a dict `state` and the hyperparameters. It puts the new state in the
dict, returns the new weight and changes no tensor. At a model reduction it yields its share.
Scalars are float64 tensors with no axes, which torch rounds to the type of an array that they meet.
"""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import NamedTuple

from symstep.codegen.dataflow import Dataflow
from symstep.codegen.emit.naming import Namespace, suggest
from symstep.codegen.emit.printer import ATOM, Text
from symstep.codegen.ir import (
    ACTIVE,
    GRADIENT,
    LINALG,
    NOISE_KEY,
    WEIGHT,
    Across,
    Fold,
    MatrixOp,
    Node,
    Op,
    Ref,
    Scope,
    Space,
    Statistic,
    TensorFact,
    reachable,
)
from symstep.codegen.passes.branches import predicate_branches
from symstep.codegen.passes.decompose import decompose
from symstep.rules.language import Trace, nodes
from symstep.rules.language.shapes import OPERATIONS

from .literals import quoted
from .readable import DIALECT, STATISTICS, ReadablePrinter

RESERVED = (
    *("torch", "math", "w", "g", "state", "layout", "group", "tuple", "range", "noise_key"),
    *("scalar", "sign", "matmul", "call", "as_numbers", "positions", "require", *STATISTICS),
    *("Slot", "reduced", "inputs", "OPTIONS", "ValueError", "counting", *OPERATIONS),
)
"""The words that generated functions use, which a rule's names must avoid."""

_WIDTH, _SHORT = 72, 14
"""An expression that is longer than the first has its operands named."""


class Outside(NamedTuple):
    """How a function refers to what lies outside it."""

    callees: Sequence[str]
    """The names of `graph.callees`."""
    reduction_name: Callable[[Node], str]
    noise_name: Callable[[list[str]], str]
    """Names a function of `(w, state, noise_key)` that has these lines."""


def parameter_names(trace: Trace) -> list[str]:
    """For the hyperparameters, in their order."""
    namespace = Namespace(RESERVED)
    return [namespace.claim(symbol.name) for symbol in trace.hyperparameters]


def write(trace: Trace, lowered: Dataflow, outside: Outside) -> list[str]:
    """The lines of the function's body."""
    kept = [name for name in DIALECT.special if isinstance(name, str)] + ["uniform", "normal"]
    return _Writer(trace, predicate_branches(decompose(lowered, kept)), outside).run()


class _Writer:
    def __init__(self, trace: Trace, flow: Dataflow, outside: Outside) -> None:
        self._trace, self._flow, self._graph, self._outside = trace, flow, flow.graph, outside
        self._printer = ReadablePrinter(DIALECT, self._name_dtype)
        self._printer.epsilon = flow.graph.epsilon if trace.atoms(nodes.Epsilon) else None
        names = parameter_names(trace)
        self._namespace = Namespace([*RESERVED, *names])
        self._loads = {WEIGHT: "w", GRADIENT: "g", NOISE_KEY: "noise_key", ACTIVE: "scalar(1)"}
        self._loads[Ref(Space.FACT, TensorFact.NUMEL)] = "scalar(w.numel())"
        for symbol, name in zip(trace.hyperparameters, names, strict=True):
            self._loads[Ref(Space.HYPERPARAMETER, symbol.name)] = name
        self._stems = {a.symbol.name: a.name for a in trace.assignments} | {trace.step.name: "t"}
        self._equations: dict[Node, str] = {}
        for node, name in flow.graph.names.items():
            if name in self._stems:
                self._equations.setdefault(self._resolved(node), self._stems[name])
        self._users: dict[Node, list[Node | None]] = defaultdict(list)
        self._texts: dict[Node, Text] = {}
        self._emitted: set[Node] = set()
        self._holders: dict[str, list[tuple[str, Node]]] = defaultdict(list)
        self._lines: list[str] = []

    def run(self) -> list[str]:
        results = {ref: self._resolved(node) for ref, node in self._flow.stores.items()}
        shared = [x for x in reachable(self._flow.contributions) if x.op is Op.EXCHANGE]
        operands = self._in_order([*results.values(), *shared])
        for user, used in [*operands.items(), (None, list(results.values()))]:
            for operand in used:
                self._users[operand].append(user)
        for node, used in operands.items():
            self._write(node, used)
        for node in results.values():  # Every read of the old state comes before any write.
            if "state[" in self._texts[node].code:
                self._name(node)
        codes = {ref: self._texts[node].code for ref, node in results.items()}
        weight = codes.pop(WEIGHT, "w")
        stores = (f"state[{quoted(ref.name)}] = {code}" for ref, code in codes.items())
        return [*self._lines, *stores, f"return {weight}"]

    def _resolved(self, node: Node) -> Node:
        """What stands for a node, once there are no stages to hand values between."""
        if node in self._graph.switches:
            return self._resolved(self._graph.switches[node])
        if node.op is Op.WHERE and self._graph.names.get(node.args[0]) == "has_gradient":
            return self._resolved(node.args[1])
        is_moved = node.op is Op.HANDOFF and node.domain.is_array
        is_rounded_by_torch = node.op is Op.BROADCAST and node.dtype.is_float
        if is_rounded_by_torch or (is_moved and node.dtype is node.args[0].dtype):
            return self._resolved(node.args[0])
        return node

    def _operands(self, node: Node) -> list[Node]:
        args = list(node.args)
        if node.op is Op.EXCHANGE:  # Only the tensors that count are stepped at all.
            args = [args[0].args[1]]
        elif node.op is Op.DRAW:
            args = []
        elif node.name == "call" and node in self._flow.predicates:
            args.append(self._flow.predicates[node])
        return list(map(self._resolved, args))

    def _in_order(self, roots: list[Node]) -> dict[Node, list[Node]]:
        """Each node with its operands, as written, but with a predicate before its call."""
        found: dict[Node, list[Node]] = {}
        while roots:
            if (node := roots.pop()) not in found:
                found[node] = self._operands(node)
                roots += found[node]
        ordered: dict[Node, list[Node]] = {}
        pending = sorted(found, key=lambda node: -node.serial)
        while pending:
            if early := [x for x in found[pending[-1]] if x not in ordered]:
                pending += early
            else:
                node = pending.pop()
                ordered[node] = found[node]
        return ordered

    def _write(self, node: Node, operands: list[Node]) -> None:
        texts = self._texts
        texts[node] = self._spell(node, operands)
        for operand in sorted(operands, key=lambda x: -len(texts[x].code)):
            if len(texts[node].code) > _WIDTH and len(texts[operand].code) > 2 * _SHORT:
                self._name(operand)
                texts[node] = self._spell(node, operands)
        code = texts[node].code
        is_short_scalar = not node.domain.is_array and len(code) <= _SHORT and "(" not in code
        is_shared = len(self._users[node]) > 1 and operands and not is_short_scalar
        if node in self._equations or is_shared or node.op in (Op.EXCHANGE, Op.DRAW):
            self._name(node)

    def _spell(self, node: Node, operands: list[Node]) -> Text:
        args = [self._texts[x] for x in operands]
        match node.op:
            case Op.LOAD:
                space, name, axis, *_ = ref = node.get(Ref)
                other = (
                    f"scalar(w.shape[{axis}])" if space is Space.FACT else f"state[{quoted(name)}]"
                )
                return Text(self._loads.get(ref, other))
            case Op.EXCHANGE:
                fold = "torch.sum" if node.get(Across).fold is Fold.SUM else "torch.amax"
                return Text(
                    f"yield {quoted(self._outside.reduction_name(node))}, {fold}, {args[0].code}", 0
                )
            case Op.DRAW:
                alone = decompose(replace(self._flow, stores={WEIGHT: node}, contributions=()))
                lines = _Writer(self._trace, alone, self._outside).run()
                return Text(f"{self._outside.noise_name(lines)}(w, state, noise_key)")
            case Op.STATISTIC if axes := node.get(Statistic).axes:
                return self._printer.spell(node, args, self._axes(axes, node.args[0]))
            case Op.MATRIX if node.name in ("call", "reshape", "expand"):
                return self._matrix(node, operands, args)
            case Op.MATRIX if node.name.startswith(LINALG):
                return self._linalg(node, operands, args)
        text = self._printer.spell(node, args)
        if node.op is Op.WHERE and node.domain.is_array and node.dtype.is_float:
            is_typed = any(arm.domain.is_array for arm in operands[1:])
            return text if is_typed else Text(f"{text.code}.to(w.dtype)")
        return text

    def _matrix(self, node: Node, operands: list[Node], args: list[Text]) -> Text:
        """Those that the matrix library has only for a stack of parameters."""
        options = node.get(MatrixOp).options
        if node.name != "call":
            shape = "w.shape" if options["to"] == self._graph.shape else options["to"]
            typed = "" if operands[0].domain.is_array else ".to(w)"
            return Text(f"{args[0].within(ATOM)}{typed}.{node.name}({shape})")
        number, count = options["callee"], len(node.args)
        leading = [
            self._outside.callees[number],
            "w",
            repr(list(self._graph.callees[number].shapes)),
        ]
        needed = (f"needed={x.code}" for x in args[count:])
        return Text(f"call({', '.join([*leading, *(x.code for x in args[:count]), *needed])})")

    def _linalg(self, node: Node, operands: list[Node], args: list[Text]) -> Text:
        codes = [
            text.code
            if x.domain.is_array
            else f"{text.within(ATOM)}.to(w.device, {self._name_dtype(typed)})"
            for typed, x, text in zip(node.args, operands, args, strict=True)
        ]
        options = (f"{key}={value!r}" for key, value in node.get(MatrixOp).options.items())
        return Text(f"{node.name.removeprefix(LINALG)}({', '.join([*codes, *options])})")

    def _name_dtype(self, node: Node) -> str:
        is_element = node.domain.is_array and node.dtype is self._graph.element_dtype
        return "w.dtype" if is_element else f"torch.{node.dtype}"

    def _axes(self, axes: tuple[int, ...], operand: Node) -> str:
        """Spelled, where possible, so that one text serves several ranks."""
        if operand.scope is not Scope.MATRIX:
            rank, written = len(self._graph.shape), self._trace.atoms(nodes.Reduction)
            if any(x.axes and tuple(sorted(a + rank for a in x.axes)) == axes for x in written):
                axes = tuple(axis - rank for axis in axes)
            elif axes == tuple(range(1, rank)):
                return "tuple(range(1, w.ndim))"
        return repr(axes[0] if len(axes) == 1 else axes)

    def _name(self, node: Node) -> None:
        """A variable is assigned again, as in the rule, once its last value has no more uses."""
        code = self._texts[node].code
        if code.isidentifier():
            return
        self._emitted.add(node)
        stem = self._equations.get(node) or self._suggestion(node)
        holders = self._holders[stem]
        free = next((holder for holder in holders if self._is_spent(holder[1])), None)
        name = free[0] if free else self._namespace.claim(stem)
        holders[:] = [*(holder for holder in holders if holder is not free), (name, node)]
        self._lines.append(f"{name} = {code}")
        self._texts[node] = Text(name)

    def _suggestion(self, node: Node) -> str:
        name = "noise" if node.op is Op.DRAW else suggest(node, self._graph.names)
        stem, rest = self._stems.get(node.owner), name.removeprefix(f"{node.owner}_")
        return f"{stem}_{rest}" if stem and rest != name else name

    def _is_spent(self, node: Node) -> bool:
        """Whether every use of a node is in a line that has been written."""
        return all(
            user in self._emitted or (user in self._texts and self._is_spent(user))
            for user in self._users[node]
        )
