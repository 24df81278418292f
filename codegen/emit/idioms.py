"""Find the language's functions again in the operations that they were lowered to.

Code for whole tensors can say `norm(w)` and `sign(x)`, where a kernel has to spell them out.
"""

from collections.abc import Iterable
from typing import NamedTuple

from symstep.codegen.ir import TENSOR, DType, Fold, Graph, MatrixOp, Node, Op, Scope
from symstep.codegen.lower.reductions import extent

_DRAWING = (Op.CAST, Op.ADD, Op.MUL, Op.CALL)


class Reduction(NamedTuple):
    function: str
    operand: Node
    axes: tuple[int, ...] | None
    """None for all, into one float64."""


def scalar_behind(node: Node) -> Node:
    return node.args[0] if node.op is Op.BROADCAST else node


def is_constant(node: Node, value: float) -> bool:
    return node.op is Op.CONSTANT and node.attribute == value


def is_call(node: Node, function: str) -> bool:
    return node.op is Op.CALL and node.attribute == function


def fold_of(graph: Graph, node: Node) -> Reduction | None:
    """The sum or maximum that a node is, whichever kind of stage would compute it."""
    if node.op is Op.REDUCE:
        fold, axes = node.attribute, None
        if node.domain != TENSOR:
            kept = graph.axes_of(node.domain)
            axes = tuple(a for a in graph.axes_of(node.args[0].domain) if a not in kept)
    elif node.op is Op.MATRIX and node.name.startswith("fold_"):
        fold, axes = Fold(node.name.removeprefix("fold_")), node.get(MatrixOp).options["axes"]
    elif node.op is Op.HANDOFF and node.domain == TENSOR:
        inner = fold_of(graph, node.args[0]) or Reduction("total", node.args[0], None)
        return inner._replace(axes=None)
    else:
        return None
    return Reduction("total" if fold is Fold.SUM else "amax", node.args[0], axes)


def reduction_of(graph: Graph, node: Node) -> Reduction | None:
    """As `fold_of`, and also means and norms. The library widens their operands itself."""
    if is_call(node, "sqrt") and (inner := _sum_or_mean(graph, node.args[0])):
        root = _root_of_square(inner.operand)
        function = {"total": "norm", "mean": "rms"}.get(inner.function)
        return Reduction(function, root, inner.axes) if root and function else None
    found = _sum_or_mean(graph, node)
    is_whole_sum = found and (found.function, found.axes) == ("total", None)
    if found and is_whole_sum and (root := _root_of_square(found.operand)):
        return Reduction("total_square", root, None)
    return found


def sign_of(node: Node) -> Node | None:
    """The `x` of `where(0 < x, 1, where(x < 0, -1, x))`."""
    if node.op is not Op.WHERE or (rest := node.args[2]).op is not Op.WHERE:
        return None
    x, above, below = rest.args[2], node.args[0], rest.args[0]
    has_tests = above.op is below.op is Op.LT and above.args[1] is below.args[0] is x
    has_arms = is_constant(node.args[1], 1) and is_constant(rest.args[1], -1)
    if has_tests and has_arms and is_constant(above.args[0], 0) and is_constant(below.args[1], 0):
        return x
    return None


def quotient_of(node: Node) -> tuple[Node, Node] | None:
    """The `x` and `y` of `(1 / y) * x`, which is how a kernel divides by a scalar."""
    factor = scalar_behind(node.args[0]) if node.op is Op.MUL else node
    is_reciprocal = factor is not node and factor.op is Op.DIV and is_constant(factor.args[0], 1)
    return (node.args[1], factor.args[1]) if is_reciprocal and node.domain.is_array else None


def noise_among(nodes: Iterable[Node]) -> set[Node]:
    """Those that only draw random numbers. Besides, only `call` takes integers."""
    found: set[Node] = set()
    for node in nodes:
        operands = {arg for arg in node.args if arg.op is not Op.CONSTANT}
        is_integer = node.dtype in (DType.I32, DType.I64) and node.scope is not Scope.MATRIX
        if is_integer or (operands and operands <= found and node.op in _DRAWING):
            found.add(node)
    return found


def remainder_of(node: Node) -> tuple[Node, ...] | None:
    """The operands of a `Mod`. Nothing else calls `fmod`."""
    is_remainder = node.op is Op.WHERE and is_call(node.args[2], "fmod")
    return node.args[2].args if is_remainder else None


def _sum_or_mean(graph: Graph, node: Node) -> Reduction | None:
    found = fold_of(graph, node.args[0] if node.op is Op.DIV else node)
    if found and node.op is Op.DIV:
        count = extent(graph, found.operand, found.axes)
        if found.function != "total" or scalar_behind(node.args[1]) is not count:
            return None
        found = found._replace(function="mean")
    if found and found.axes is None:
        return found._replace(operand=_narrow(found.operand))
    return found


def _narrow(node: Node) -> Node:
    is_widened = node.op is Op.CAST and node.dtype is DType.F64 and node.args[0].dtype.is_float
    return node.args[0] if is_widened else node


def _root_of_square(node: Node) -> Node | None:
    return _narrow(node.args[0]) if node.op is Op.MUL and node.args[0] is node.args[1] else None
