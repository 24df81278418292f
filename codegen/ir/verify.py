"""Check the rules that every graph obeys, so that a faulty pass is caught where it is."""

from collections.abc import Iterable, Iterator, Mapping

from .graph import COMPARISONS
from .nodes import ATTRIBUTES, CompilerError, Node, Op, reachable
from .refs import ARRAYS, Ref
from .types import CONSTANT, DType, Scope

_ARITY = {
    **dict.fromkeys((Op.CONSTANT, Op.LOAD, Op.INDEX), 0),
    **dict.fromkeys((Op.BROADCAST, Op.HANDOFF, Op.REDUCE, Op.EXCHANGE, Op.SHARDS), 1),
    **dict.fromkeys((Op.QUANT_MAX, Op.STATISTIC, Op.DRAW, Op.CAST, Op.BITCAST, Op.NEG, Op.NOT), 1),
    **dict.fromkeys((Op.MATRIX, Op.CALL), None),
    Op.WHERE: 3,
}
"""The others take two operands."""
_CROSSING = (Op.BROADCAST, Op.HANDOFF, Op.REDUCE, Op.EXCHANGE, Op.STATISTIC, Op.DRAW)
"""Only these take a value from one domain to another."""


def verify(
    stores: Mapping[Ref, Node],
    others: Iterable[Node] = (),
    after: str = "",
    functions: Mapping[str, int] | None = None,
) -> None:
    """Raise `CompilerError` for the first fault in what the stores and other values need.

    `functions`, if given, are all that may be called, with their numbers of arguments.
    """
    for node in reachable([*stores.values(), *others]):
        for fault in _faults(node, functions):
            raise CompilerError(f"after {after}, {node.name} in `{node.owner}` {fault}")
    for ref, node in stores.items():
        if (ref.space in ARRAYS) != node.domain.is_array or node.dtype is DType.BOOL:
            raise CompilerError(f"after {after}, {ref} is given a {node.dtype} per {node.domain}")


def _faults(node: Node, functions: Mapping[str, int] | None) -> Iterator[str]:
    op, args = node.op, node.args
    if not isinstance(node.attribute, ATTRIBUTES.get(op, type(None))):
        yield f"has the attribute {node.attribute!r}"
    if _ARITY.get(op, 2) not in (None, len(args)):
        yield f"has {len(args)} operands"
    if any(arg.serial >= node.serial for arg in args):
        yield "comes before an operand"
    if op is Op.BROADCAST and (args[0].domain.is_array or args[0].dtype is not DType.F64):
        yield "broadcasts something other than a float64 scalar"
    if op is Op.CALL and functions and functions.get(node.name) != len(args):
        yield "is no primitive with these operands. Define it in `COMPOSITES`, or by primitives."
    if op is Op.QUANT_MAX and node.dtype is not DType.I32:
        yield "takes only int32"
    if op in _CROSSING:
        return
    for arg in (arg for arg in args if arg.domain != CONSTANT):
        is_fused = node.scope in (Scope.AXIS, Scope.ELEMENT)
        fits = arg.domain == node.domain if is_fused else arg.scope <= node.scope
        if not fits or (arg.scope is Scope.MATRIX) != (node.scope is Scope.MATRIX):
            yield f"is per {node.domain}, and has an operand per {arg.domain}"
    if op is Op.WHERE and args[0].dtype is not DType.BOOL:
        yield "selects by a number"
    if op in COMPARISONS and node.dtype is not DType.BOOL:
        yield "compares into a number"
    if op not in (Op.CAST, Op.BITCAST, Op.MATRIX):
        alike = [*args[op is Op.WHERE :], *[node] * (op not in COMPARISONS)]
        if len({x.dtype for x in alike}) > 1:
            yield f"mixes {' and '.join(sorted({x.dtype for x in alike}))}"
