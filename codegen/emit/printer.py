"""Spell one operation as a Python expression, by a dialect's table. Every back end uses this."""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

from symstep.codegen.ir import DType, MatrixOp, Node, Op

from .dialect import Dialect

ATOM, _UNARY, PRODUCT, _BITS, _COMPARISON = 9, 8, 7, 3, 1
_INFIX = {
    **{Op.MUL: ("*", PRODUCT), Op.DIV: ("/", PRODUCT), Op.ADD: ("+", 6), Op.SUB: ("-", 6)},
    # Python ranks these apart. Readers do not, so a mix of them gets parentheses.
    **{Op.SHL: ("<<", _BITS), Op.SHR: (">>", _BITS)},
    **{Op.AND: ("&", _BITS), Op.XOR: ("^", _BITS), Op.OR: ("|", _BITS)},
    **{Op.LT: ("<", _COMPARISON), Op.LE: ("<=", _COMPARISON)},
    **{Op.EQ: ("==", _COMPARISON), Op.NE: ("!=", _COMPARISON)},
}
_PREFIX = {Op.NEG: "-", Op.NOT: "~"}


class Text(NamedTuple):
    """An expression, and how tightly it binds."""

    code: str
    precedence: int = ATOM

    def within(self, precedence: int) -> str:
        return self.code if self.precedence >= precedence else f"({self.code})"


class Printer:
    """`name_dtype` gives the code for a dtype, if that is not the dialect's usual one."""

    def __init__(self, dialect: Dialect, name_dtype: Callable[[Node], str] | None = None) -> None:
        self._dialect = dialect
        self._name_dtype = name_dtype or (lambda node: dialect.dtype.format(node.dtype))

    def spell(self, node: Node, args: Sequence[Text], *keywords: str) -> Text:
        """An operation, given the text of its operands, and perhaps more arguments for a call."""
        text = self._operation(node, args, keywords)
        if self._dialect.around and node.op is not Op.CONSTANT:
            return Text(self._dialect.around.format(text.code, serial=node.serial))
        return text

    def literal(self, node: Node) -> str:
        value = node.value
        if node.dtype is DType.I32 and abs(value) > 255:
            return f"{value:#x}"
        if node.dtype is DType.F32 and abs(value) >= 2.0**128 - 2.0**103:
            value *= math.inf  # torch refuses to round a literal up to infinity.
        if math.isfinite(value):
            return repr(value)
        return "-" * (value < 0) + self._dialect.nonfinite.format(abs(value))

    def _operation(self, node: Node, args: Sequence[Text], keywords: Sequence[str]) -> Text:
        dialect = self._dialect
        is_branch = node.op is Op.WHERE and node.args[0].op is Op.BROADCAST
        name = "branch" if is_branch else node.name
        form = dialect.special.get((name, node.dtype)) or dialect.special.get(name)
        if not form and node.op in _INFIX:
            return self._infix(node, args)
        if not form and node.op in _PREFIX:
            return Text(_PREFIX[node.op] + args[0].within(ATOM), _UNARY)
        form = form or getattr(dialect, node.op.value)
        precedence = ATOM if form.startswith(("{0}.", "{0}[")) else 0
        codes = [self.literal(node)] if node.op is Op.CONSTANT else []
        codes += [arg.within(precedence) for arg in args]
        options = node.get(MatrixOp).options if node.op is Op.MATRIX else {}
        fixed = (f"{k}=callees[{v}]" if k == "callee" else f"{k}={v!r}" for k, v in options.items())
        fields = {"name": name, "dtype": self._name_dtype(node), **options}
        return Text(form.format(*codes, args=", ".join([*codes, *fixed, *keywords]), **fields))

    def _infix(self, node: Node, args: Sequence[Text]) -> Text:
        symbol, precedence = _INFIX[node.op]
        # Floats do not associate, so a right operand of the same rank keeps its parentheses.
        needed = {_BITS: (_UNARY, _UNARY), _COMPARISON: (_BITS + 1, _BITS + 1)}
        sides = list(map(Text.within, args, needed.get(precedence, (precedence, precedence + 1))))
        # Beside a typed operand, a bare literal takes that operand's type in every dialect.
        is_literal = [arg.op is Op.CONSTANT and arg.dtype is not DType.BOOL for arg in node.args]
        if sum(is_literal) == 1:
            sides[is_literal[1]] = self.literal(node.args[is_literal[1]])
        return Text(f" {symbol} ".join(sides), precedence)
