"""All the variants of a rule that an exported file must hold, as a tree of choices among them."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple, TypeAlias

import sympy
from sympy import Expr

from symstep.codegen.compiler import STEP, compile_program
from symstep.codegen.signature import whole_tensor_signature
from symstep.rules.language import Rule, RuleError, Trace
from symstep.rules.language.keywords import Binding
from symstep.rules.language.trace import Shape
from symstep.rules.language.tracing.run import run
from symstep.rules.language.tracing.tracer import Tracer

from .literals import number
from .whole_tensor import parameter_names

MOST_QUESTIONS = 5
"""On one path through a rule. Each can double the file, so later ones keep their first answer."""
_GENERIC_SHAPE = (67, 71, 73, 79, 83, 89, 97, 101)
"""What is lowered for sizes that are large and all differ holds for any shape of the rank."""


class Variant(NamedTuple):
    trace: Trace
    shape: Shape
    dtype: str


class Refusal(NamedTuple):
    reason: str


class Switch(NamedTuple):
    """Takes the arm whose key equals the subject. Both are Python code."""

    subject: str
    arms: Mapping[str, "Tree"]
    otherwise: "Tree"


Tree: TypeAlias = Variant | Refusal | Switch
_OTHER_SHAPE = Refusal("This file does not cover this shape. Export the rule for it.")


def leaves(tree: Tree) -> Iterator[Variant | Refusal]:
    if isinstance(tree, Switch):
        for arm in (*tree.arms.values(), tree.otherwise):
            yield from leaves(arm)
    else:
        yield tree


def variants_in(tree: Tree) -> list[Variant]:
    return [leaf for leaf in leaves(tree) if isinstance(leaf, Variant)]


class _Answering(Tracer):
    """Traces as if `nonzero` had the given answers."""

    given: Mapping[str, bool]
    """By `srepr`, since `==` on expressions is refused while a rule is traced."""

    def ask_nonzero(self, expression: Expr) -> bool:
        natural = super().ask_nonzero(expression)
        return self.given.get(sympy.srepr(expression), natural)


class Explorer:
    """The first of `dtypes` stands for all that are not listed."""

    def __init__(
        self,
        rule: Rule,
        binding: Binding,
        dtypes: Sequence[str],
        allows_matrices: bool,
    ) -> None:
        self._rule, self._binding, self._dtypes = rule, binding, dtypes
        self._allows_matrices = allows_matrices
        self._examples: list[Trace] = []
        self._errors: list[RuleError] = []

    @property
    def example(self) -> Trace:
        """The variant for the given settings, and a shape that was named or else a matrix."""
        return self._examples[0]

    def explore(self, ranks: Sequence[int], shapes: Sequence[Shape]) -> Tree:
        """A rule that depends on sizes is covered for `shapes`. Any other is for whole ranks."""
        for shape in shapes:  # A shape that was asked for must work.
            self._examples.append(self._rule.variant(self._binding, shape))
            self._lowered(self._examples[-1], shape)
        usual = self._questions(_GENERIC_SHAPE[:2], {})
        traces = [variant.trace for variant in variants_in(usual)]
        is_ranked = any(t.rank is not None or t.uses_axes or t.uses_matrices for t in traces)
        if traces and not (is_ranked or any(error.depends_on_shape for error in self._errors)):
            return usual
        arms = {str(rank): self._rank(rank, shapes) for rank in sorted({*ranks, *map(len, shapes)})}
        tree = Switch("w.ndim", arms, _OTHER_SHAPE)
        if not variants_in(tree):
            raise self._errors[0]
        return tree

    def _rank(self, rank: int, shapes: Sequence[Shape]) -> Tree:
        tree = self._questions((_GENERIC_SHAPE * rank)[:rank], {})
        traces = [variant.trace for variant in variants_in(tree)]
        given = [shape for shape in shapes if len(shape) == rank]
        needs_sizes = any(t.shape is not None or t.uses_matrices for t in traces)
        if not rank or not (needs_sizes or (given and not traces)):
            return tree
        if not shapes:
            raise ValueError(
                f"Rule {self._rule.name!r} reads `w.shape` or multiplies matrices, so its "
                "equations hold for one shape at a time. Name the parameters' shapes, as with "
                "`--shape 768 3072` or `shapes=[p.shape for p in model.parameters()]`."
            )
        arms = {repr(shape): self._questions(shape, {}) for shape in given}
        return Switch("w.shape", arms, _OTHER_SHAPE)

    def _questions(self, shape: Shape, given: dict[Expr, bool]) -> Tree:
        rule = self._rule
        tracer = _Answering(rule.name, list(rule.keywords.values()), self._binding, shape)
        tracer.given = {sympy.srepr(question): answer for question, answer in given.items()}
        try:
            trace = run(tracer, rule.function, rule.location)
            trace = replace(trace, answers={q: given.get(q, a) for q, a in trace.answers.items()})
            self._lowered(trace, shape)
        except RuleError as error:
            self._errors.append(error)
            return Refusal(f"Rule {rule.name!r}: {error.problem}")
        if not given:
            self._examples.append(trace)
        *others, usual = (Variant(trace, shape, dtype) for dtype in reversed(self._dtypes))
        tree: Tree = Switch("w.dtype", {f"torch.{v.dtype}": v for v in others}, usual)
        asked = list(trace.answers.items())
        for count, (question, answer) in reversed(list(enumerate(asked))):
            if question in given:
                continue
            subject = self._code(question, trace)
            other: Tree = Refusal(f"This file is for {subject} {'!=' if answer else '=='} 0.")
            if count < MOST_QUESTIONS:
                other = self._questions(shape, given | dict(asked[:count]) | {question: not answer})
            tree = Switch(subject, {"0": other if answer else tree}, tree if answer else other)
        return tree

    def _lowered(self, trace: Trace, shape: Shape) -> None:
        if trace.uses_matrices and not self._allows_matrices:
            raise ValueError(
                f"Rule {trace.name!r} uses matrix functions, which torch runs and no kernel does. "
                "Export it for the torch back end."
            )
        try:
            compile_program(trace, whole_tensor_signature(trace, shape, "float32"), STEP)
        except RuleError as error:
            error.depends_on_shape = True
            raise

    def _code(self, question: Expr, trace: Trace) -> str:
        pairs = zip(trace.hyperparameters, parameter_names(trace), strict=True)
        spelled: dict[Any, Any] = {symbol: sympy.Symbol(name) for symbol, name in pairs}
        spelled |= {
            x: sympy.Symbol(f"({number(float(x))})" if x < 0 else number(float(x)))
            for x in question.atoms(sympy.Float)
        }
        try:
            return sympy.pycode(question.xreplace(spelled))
        except NotImplementedError:
            raise ValueError(f"`nonzero({question})` cannot be written in plain Python.") from None
