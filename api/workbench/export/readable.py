"""The torch dialect as a person would write it, for exported files."""

from collections.abc import Sequence
from dataclasses import replace

from symstep.codegen.backends.torch import TORCH
from symstep.codegen.emit.printer import ATOM, PRODUCT, Printer, Text
from symstep.codegen.ir import DType, Node, Op

STATISTICS = ("total", "total_square", "mean", "norm", "rms", "amax")
DIALECT = replace(
    TORCH,
    constant="scalar({0})",
    nonfinite="torch.{}",
    special={
        **dict.fromkeys(STATISTICS, "{name}({args})"),
        **dict.fromkeys(("broadcast", "handoff"), TORCH.cast),
        ("constant", DType.BOOL): "torch.tensor({0})",
        "index": "positions(w)",
        "sign": "sign({0})",
        "Mod": "torch.remainder({args})",
        "product": "matmul({args})",
        "transpose": "{0}.mT",
        "pick": "{0}[{result}]",
        "as_numbers": "as_numbers({0}, w.dtype)",
    },
)
_MIRRORED = {Op.LT: ">", Op.LE: ">="}


class ReadablePrinter(Printer):
    epsilon: float | None = None
    """Is spelled by name, so that float32 and float64 share one text."""

    def literal(self, node: Node) -> str:
        if node.value == self.epsilon:
            return "torch.finfo(w.dtype).eps"
        return super().literal(node).removesuffix(".0" if repr(node.value) != "-0.0" else "")

    def spell(self, node: Node, args: Sequence[Text], *keywords: str) -> Text:
        text = super().spell(node, args, *keywords)
        constants = [n for n, x in enumerate(node.args) if x.op is Op.CONSTANT and x.dtype.is_float]
        if node.name == "pow":
            return Text(f"{args[0].within(ATOM)}**{args[1].within(ATOM)}", PRODUCT + 1)
        if node.op in _MIRRORED and constants == [0]:
            code = (
                f"{args[1].within(PRODUCT - 1)} {_MIRRORED[node.op]} {self.literal(node.args[0])}"
            )
            return Text(code, text.precedence)
        if node.op is Op.WHERE and len(constants) == 1:
            bare = Text(self.literal(node.args[constants[0]]))
            return super().spell(node, [bare if n in constants else x for n, x in enumerate(args)])
        if node.op is Op.MUL and _is_reciprocal(node.args[0]) and args[0].code.startswith("1 / "):
            return Text(args[1].within(PRODUCT) + args[0].code[1:], PRODUCT)
        return text


def _is_reciprocal(node: Node) -> bool:
    """Kernels multiply by a scalar's reciprocal, where the rule divides."""
    scalar = node.args[0] if node.op is Op.BROADCAST else None
    return scalar is not None and scalar.op is Op.DIV and scalar.args[0].op is Op.CONSTANT
