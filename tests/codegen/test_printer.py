"""Python parses what the printer writes into the tree that was printed."""

import ast
import math
import random
from types import SimpleNamespace

import pytest
from graphs import M

from symstep.codegen.backends import DIALECTS
from symstep.codegen.emit.printer import Printer, Text
from symstep.codegen.ir import ELEMENT, DType, Graph, Op

BINARY = {
    **{Op.ADD: "+", Op.SUB: "-", Op.MUL: "*", Op.DIV: "/", Op.SHL: "<<", Op.SHR: ">>"},
    **{Op.AND: "&", Op.OR: "|", Op.XOR: "^", Op.LT: "<", Op.LE: "<=", Op.EQ: "==", Op.NE: "!="},
}
UNARY = {Op.NEG: "-", Op.NOT: "~"}
ARITY = dict.fromkeys(BINARY, 2) | dict.fromkeys([*UNARY, Op.CAST, Op.BITCAST, Op.CALL], 1)
ARITY[Op.WHERE] = 3


def random_tree(graph, dice, depth):
    """Precedence knows no types, so any operation may meet any other."""
    dtype = dice.choice([DType.F32, DType.F64, DType.I32])
    if not depth or dice.random() < 0.1:
        if dice.random() < 0.3:
            return graph.constant(dice.choice([-300, -2, 0, 1, 1e-9, 70000]), dtype)
        return graph.load(M._replace(name=dice.choice("abc")), dtype, ELEMENT, "")
    op = dice.choice(list(ARITY))
    args = [random_tree(graph, dice, depth - 1) for _ in range(ARITY[op])]
    return graph.node(op, dtype, ELEMENT, *args, attribute="sqrt" if op is Op.CALL else None)


def printed(printer, node):
    if node.op is Op.LOAD:
        return Text(node.attribute.name)
    return printer.spell(node, [printed(printer, arg) for arg in node.args])


def bracketed(printer, node, special):
    """The same expression with every operand in parentheses, so that precedence has no say."""
    if node.op is Op.LOAD:
        return node.attribute.name
    args = [f"({bracketed(printer, arg, special)})" for arg in node.args]
    if node.op in UNARY:
        return UNARY[node.op] + args[0]
    if node.op not in BINARY or (node.name, node.dtype) in special:
        return printer.spell(node, list(map(Text, args))).code
    if [arg.op for arg in node.args].count(Op.CONSTANT) == 1:  # It takes its partner's type.
        pairs = zip(node.args, args, strict=True)
        args = [f"({arg.value})" if arg.op is Op.CONSTANT else code for arg, code in pairs]
    return BINARY[node.op].join(args)


@pytest.mark.parametrize("name", DIALECTS)
def test_random_expressions_parse_back_to_their_trees(name):
    dice, printer = random.Random(0), Printer(DIALECTS[name])
    for _ in range(400):
        tree = random_tree(Graph(DType.F32), dice, 3)
        code, plain = printed(printer, tree).code, bracketed(printer, tree, DIALECTS[name].special)
        assert ast.dump(ast.parse(code)) == ast.dump(ast.parse(plain)), (code, plain)


@pytest.mark.parametrize(
    ("outer", "inner", "on_the_left", "on_the_right"),
    [
        (Op.ADD, Op.MUL, "a * b + c", "c + a * b"),
        (Op.ADD, Op.ADD, "a + b + c", "c + (a + b)"),
        (Op.LT, Op.SUB, "a - b < c", "c < a - b"),
        (Op.OR, Op.SHL, "(a << b) | c", "c | (a << b)"),
    ],
)
def test_parentheses_are_only_where_a_reader_needs_them(outer, inner, on_the_left, on_the_right):
    for expected, order in ((on_the_left, 1), (on_the_right, -1)):
        graph = Graph(DType.F32)
        a, b, c = (graph.load(M._replace(name=x), DType.I32, ELEMENT, x) for x in "abc")
        tree = graph.apply(outer, *[graph.apply(inner, a, b), c][::order])
        assert printed(Printer(DIALECTS["torch"]), tree).code == expected


@pytest.mark.parametrize("name", DIALECTS)
def test_literals_read_back_exactly(name):
    def read(value, dtype):
        code = Printer(DIALECTS[name]).literal(Graph(DType.F32).constant(value, dtype))
        return eval(code, {"simd": SimpleNamespace(inf=math.inf, nan=math.nan)})

    for value in (0.1, -0.0, 5e-324, 1e39, math.inf, -math.inf, math.nan):
        assert repr(read(value, DType.F64)) == repr(value)
    for value in (-(2**31), -256, 255, 2**31 - 1):
        assert read(value, DType.I32) == value
    largest = 2.0**128 - 2.0**104
    assert [read(x, DType.F32) for x in (largest, -1e39)] == [largest, -math.inf]
