"""Spell one operation of the IR as plain torch, on whole tensors.

Scalars are float64 tensors with no axes, which torch rounds to the type of an array that they meet.
"""

import math
from collections.abc import Callable, Sequence
from enum import Enum, auto
from typing import NamedTuple

from symstep.codegen.ir import DType, MatrixOp, Node, Op, Scope, Space, TensorFact
from symstep.codegen.lower.step import Dataflow
from symstep.rules.language import Trace, nodes

from . import idioms

ATOM, POWER, UNARY, PRODUCT, SUM, BITS, COMPARISON = 9, 8, 7, 6, 5, 3, 1
_INFIX = {
    **{Op.MUL: ("*", PRODUCT), Op.DIV: ("/", PRODUCT), Op.ADD: ("+", SUM), Op.SUB: ("-", SUM)},
    **{Op.SHL: ("<<", BITS), Op.SHR: (">>", BITS)},
    **{Op.AND: ("&", BITS), Op.XOR: ("^", BITS), Op.OR: ("|", BITS)},
    **{Op.LT: ("<", COMPARISON), Op.LE: ("<=", COMPARISON)},
    **{Op.EQ: ("==", COMPARISON), Op.NE: ("!=", COMPARISON)},
}
_MIRRORED = {"<": ">", "<=": ">=", "==": "==", "!=": "!="}


class Purpose(Enum):
    READING = auto()
    DIFFERENTIATING = auto()
    """Whatever could have a derivative that is not finite goes through `finite`."""
    WATCHING = auto()
    """Each operation is a line of its own, and is shown to `watch`."""


class Text(NamedTuple):
    code: str
    rank: int = ATOM
    is_number: bool = False
    """Whether it is a Python number, which has no methods and raises on a division by zero."""

    def at_least(self, rank: int) -> str:
        return self.code if self.rank >= rank else f"({self.code})"

    @property
    def tensor(self) -> "Text":
        return Text(f"scalar({self.code})") if self.is_number else self

    def then(self, method: str) -> "Text":
        return Text(f"{self.tensor.at_least(ATOM)}.{method}")


class Form(NamedTuple):
    """How a node is written, given how its operands are."""

    operands: Sequence[Node]
    spell: Callable[..., Text]


def quoted(text: str) -> str:
    """Any text as a string literal on one line."""
    literal = ascii(text)
    return literal if '"' in literal else f'"{literal[1:-1]}"'


def number(value: float) -> Text:
    if isinstance(value, bool) or not math.isfinite(value):
        code = repr(value).replace("inf", "torch.inf").replace("nan", "torch.nan")
    elif abs(value) > 1e38:  # torch refuses to round a Python number up to infinity.
        return Text(f"scalar({value!r})")
    elif isinstance(value, int) and abs(value) > 255:
        code = hex(value)
    else:
        code = (
            repr(value)
            if repr(value) == "-0.0" or abs(value) > 255
            else repr(value).removesuffix(".0")
        )
    return Text(code, UNARY if code.startswith("-") else ATOM, is_number=True)


def call(function: str, *args: Text | str) -> Text:
    return Text(f"{function}({', '.join(a if isinstance(a, str) else a.code for a in args)})")


class Speller:
    def __init__(
        self, trace: Trace, dataflow: Dataflow, purpose: Purpose, callees: Sequence[str]
    ) -> None:
        self._graph, self._predicates = dataflow.graph, dataflow.predicates
        self._purpose, self._callees = purpose, callees
        self._is_active = self._graph.is_active()
        written = {r.axes for r in trace.atoms(nodes.Reduction) if r.axes}
        rank = len(self._graph.shape)
        self._from_the_end = {
            tuple(sorted(a % rank for a in axes)): axes
            for axes in written
            if rank and max(axes) < 0
        }
        bits = 52 if self._graph.element_dtype is DType.F64 else 23
        self._epsilon = 2.0**-bits if trace.atoms(nodes.Epsilon) else None

    def resolved(self, node: Node) -> Node:
        """What stands for a node, once there are no stages to hand values between."""
        if node in self._graph.switches:
            return self.resolved(self._graph.switches[node])
        if node.op is Op.WHERE and node.args[0] is self._is_active:
            return self.resolved(node.args[1])
        is_moved = node.op is Op.HANDOFF and node.domain.is_array
        is_rounded_by_torch = node.op is Op.BROADCAST and self._purpose is Purpose.READING
        if (is_moved and node.dtype is node.args[0].dtype) or (
            is_rounded_by_torch and node.dtype.is_float
        ):
            return self.resolved(node.args[0])
        return node

    def form(self, node: Node) -> Form:
        operands, spell = self._idiom(node) or self._plain(node)
        return Form([self.resolved(x) for x in operands], spell)

    def _idiom(self, node: Node) -> Form | None:
        find = idioms.reduction_of if self._purpose is Purpose.READING else idioms.fold_of
        if found := find(self._graph, node):
            axes = [] if found.axes is None else [self._axes(found.axes, found.operand)]
            function = found.function
            if function == "amax" and self._purpose is Purpose.DIFFERENTIATING:
                function = "finite.amax"
            return Form([found.operand], lambda x: call(function, x.tensor, *axes))
        if self._purpose is Purpose.READING and (quotient := idioms.quotient_of(node)):
            return Form(quotient, lambda a, b: self._infix(node, a, b, Op.DIV))
        if x := idioms.sign_of(node):
            return Form([x], lambda x: call("sign", x.tensor))
        if operands := idioms.remainder_of(node):
            return Form(operands, lambda x, m: self._function("remainder", x, m))
        return None

    def _plain(self, node: Node) -> Form:
        match node.op:
            case Op.CONSTANT if node.attribute == self._epsilon:
                return Form([], lambda: Text("torch.finfo(w.dtype).eps", is_number=True))
            case Op.CONSTANT:
                return Form([], lambda: number(node.attribute))
            case Op.LOAD:
                return Form([], lambda: self._load(node))
            case Op.INDEX:
                return Form([], lambda: Text("positions(w)"))
            case Op.BROADCAST if node.dtype is self._graph.element_dtype:
                return Form(node.args, lambda x: x.then("to(w)"))
            case Op.CAST | Op.HANDOFF | Op.BROADCAST:
                return Form(node.args, lambda x: x.then(self._cast(node)))
            case Op.CALL:
                return Form(node.args, lambda *args: self._function(node.attribute, *args))
            case Op.WHERE:
                return self._where(node)
            case Op.MATRIX:
                return self._matrix(node)
            case Op.NEG:
                return Form(node.args, lambda x: Text(f"-{x.at_least(POWER)}", UNARY, x.is_number))
            case Op.NOT:
                return Form(node.args, lambda x: Text(f"~{_truth(x).at_least(ATOM)}", UNARY))
        return Form(node.args, lambda a, b: self._infix(node, a, b, node.op))

    def _load(self, node: Node) -> Text:
        kind, key, axis, *_ = node.attribute
        if kind is not Space.FACT:
            return Text(f"state[{quoted(key)}]")
        codes = {
            TensorFact.NUMEL: "w.numel()",
            TensorFact.SIZE: f"w.shape[{axis}]",
            TensorFact.ACTIVE: "1",
        }
        return Text(codes[key], is_number=True)

    def _cast(self, node: Node) -> str:
        is_element = node.domain.is_array and node.dtype is self._graph.element_dtype
        return "to(w.dtype)" if is_element else f"to(torch.{node.dtype})"

    def _axes(self, axes: tuple[int, ...], operand: Node) -> str:
        """Spelled, where possible, so that one text serves several ranks."""
        if operand.scope is not Scope.MATRIX:
            if axes not in self._from_the_end and axes == tuple(range(1, len(self._graph.shape))):
                return "tuple(range(1, w.ndim))"
            axes = self._from_the_end.get(axes, axes)
        return repr(axes[0] if len(axes) == 1 else axes)

    def _infix(self, node: Node, a: Text, b: Text, op: Op) -> Text:
        symbol, rank = _INFIX[op]
        is_number = a.is_number and b.is_number
        if self._purpose is Purpose.DIFFERENTIATING and rank == PRODUCT and node.dtype.is_float:
            return self._function(node.op.value, a, b)
        if node.args[0].dtype is DType.BOOL:
            a, b = _truth(a), _truth(b)
        elif rank == COMPARISON and a.is_number and not b.is_number:
            a, b, symbol = b, a, _MIRRORED[symbol]
        # torch divides a Python number by multiplying with a reciprocal, which rounds twice.
        elif (op is Op.DIV and (is_number or a.code != "1")) or rank == COMPARISON:
            a = a.tensor
        # Floats do not associate, so a right operand of the same rank keeps its parentheses.
        left, right = (
            (rank, rank + 1) if rank > BITS else (SUM, SUM) if rank < BITS else (UNARY,) * 2
        )
        code = f"{a.at_least(left)} {symbol} {b.at_least(right)}"
        return Text(code, rank, a.is_number and b.is_number)

    def _function(self, name: str, *args: Text) -> Text:
        if self._purpose is Purpose.DIFFERENTIATING:
            return call("finite.apply", f"torch.{name}", *(x.tensor for x in args))
        if name == "pow":
            base = args[0].tensor if args[1].is_number else args[0]
            return Text(f"{base.at_least(ATOM)}**{args[1].at_least(ATOM)}", POWER)
        if name in ("maximum", "minimum") and args[0].is_number != args[1].is_number:
            x, limit = sorted(args, key=lambda text: text.is_number)
            return x.then(f"clamp({'min' if name == 'maximum' else 'max'}={limit.code})")
        return call(f"torch.{name}", *(x.tensor for x in args))

    def _where(self, node: Node) -> Form:
        condition, if_true, if_false = node.args
        if (
            node.dtype.is_float
            and idioms.is_constant(if_true, 1)
            and idioms.is_constant(if_false, 0)
        ):
            return Form([condition], lambda c: c.then(self._cast(node)))
        has_array = any(self.resolved(arm).domain.is_array for arm in (if_true, if_false))

        def spell(condition: Text, a: Text, b: Text) -> Text:
            if node.dtype is DType.BOOL:
                return call("torch.where", condition, a, b)
            chosen = call("torch.where", condition, a.tensor if b.is_number else a, b)
            return chosen.then("to(w.dtype)") if node.domain.is_array and not has_array else chosen

        return Form(node.args, spell)

    def _matrix(self, node: Node) -> Form:
        function, fixed = node.name, node.get(MatrixOp).options
        shape = "w.shape" if fixed.get("to") == self._graph.shape else repr(fixed.get("to"))
        match function:
            case "transpose":
                return Form(node.args, lambda x: x.then("mT"))
            case "reshape" if not self.resolved(node.args[0]).domain.is_array:
                return Form(node.args, lambda x: x.then(f"to(w).reshape({shape})"))
            case "reshape":
                return Form(node.args, lambda x: x.then(f"reshape({shape})"))
            case "expand":
                return Form(node.args, lambda x: x.then(f"to(w).expand({shape})"))
            case "pick":
                return Form(node.args, lambda x: Text(f"{x.code}[{fixed['result']}]"))
            case "as_numbers":
                return Form(node.args, lambda x: call("as_numbers", x, "w.dtype"))
            case "product":
                weights = [f"{name}={value!r}" for name, value in fixed.items()]
                is_careful = self._purpose is Purpose.DIFFERENTIATING
                name = "finite.matmul" if is_careful else "matmul"
                return Form(node.args, lambda *args: call(name, *args, *weights))
        callee, count = fixed["callee"], len(node.args)
        shapes = list(self._graph.callees[callee].shapes)
        predicate = [self._predicates[node]] if node in self._predicates else []

        def spell(*args: Text) -> Text:
            operands = (x.tensor for x in args[:count])
            needed = (f"needed={x.code}" for x in args[count:])
            return call("call", self._callees[callee], "w", repr(shapes), *operands, *needed)

        return Form([*node.args, *predicate], spell)


def _truth(x: Text) -> Text:
    return call("torch.tensor", x) if x.is_number else x
