"""Run a rule on the inputs that break optimizers, and name the line that fails first."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from importlib.util import find_spec
from typing import Any, NamedTuple

import torch
from torch import Tensor

from symstep.codegen import launch_config
from symstep.codegen.compiler import require_choice
from symstep.rules.language import Rule, RuleError, Trace, nodes
from symstep.rules.language.errors import Location
from symstep.rules.language.keywords import refuse_unknown
from symstep.rules.language.rule import require_rule
from symstep.rules.language.trace import Shape
from symstep.runtime.backends.torch.pure import Job
from symstep.runtime.modes import debug, live
from symstep.runtime.optimizer import Optimizer
from symstep.workbench.ambiguity import ambiguous_powers
from symstep.workbench.settings import completed, read_shapes, triton_device

from . import accuracy

BACKENDS = launch_config.BACKENDS[::-1]
"""The plainest first, so that a fault of the rule's own is not laid to a kernel."""
STEPS = 6
"""Enough for RAdam to start adapting and for Lookahead to fall back."""
_USUAL_SHAPES = [(5,), (4, 3)], [(4, 4), (3, 2, 2), (3, 2, 2, 2)]
"""The second are tried if the rule takes none of the first."""
_FLOAT32 = torch.finfo(torch.float32)


class Case(NamedTuple):
    """Inputs to try: the scales of the random weights and gradients, and whether `lr` is 0."""

    name: str
    weights: float = 1.0
    gradients: float = 1.0
    has_zero_lr: bool = False


CASES = (
    Case("ordinary values"),
    Case("zero gradients", gradients=0.0),
    Case("tiny gradients (1e-15)", gradients=1e-15),
    Case("large gradients (1e15)", gradients=1e15),
    Case("zero weights", weights=0.0),
    Case("zero weights and gradients", weights=0.0, gradients=0.0),
    Case("lr = 0", has_zero_lr=True),
)


@dataclass(frozen=True)
class Finding:
    """An equation that fails, with the case, step, shapes and back ends in which it does."""

    case: str
    step: int
    shapes: tuple[Shape, ...]
    backends: tuple[str, ...]
    location: Location | None
    equation: str
    problem: str

    def __str__(self) -> str:
        shapes = " and ".join(str(list(shape)) for shape in dict.fromkeys(self.shapes))
        return (
            f"{self.location}: `{self.equation}` {self.problem}.\n"
            f"    With {self.case}, on step {self.step}, for shape {shapes}, "
            f"on {', '.join(self.backends)}."
        )


@dataclass(frozen=True)
class Report:
    """What `check` found. It prints as a table, and is true if nothing failed."""

    rule: str
    cases: tuple[str, ...]
    backends: tuple[str, ...]
    findings: tuple[Finding, ...]
    remarks: tuple[str, ...] = ()
    """On equations that may not mean what they seem to. They fail nothing."""

    def __bool__(self) -> bool:
        return not self.findings

    def __str__(self) -> str:
        failed = {finding.case for finding in self.findings}
        lines = [f"Rule {self.rule!r} in float32, on {', '.join(self.backends)}:"]
        lines += [f"  {'FAILS' if case in failed else 'ok':5}  {case}" for case in self.cases]
        return "\n\n".join(["\n".join(lines), *map(str, self.findings), *self.remarks])

    __repr__ = __str__


def check(
    rule: Rule,
    /,
    *,
    backends: Iterable[str] | None = None,
    shapes: Iterable[Sequence[int]] | None = None,
    **settings: Any,
) -> Report:
    """Look for NaN, infinity and lost digits in a few steps on inputs that break optimizers.

    These are zero, tiny and large gradients, zero weights and `lr = 0`. Each step is compared with
    an exact one. The report names the first equation that fails, and is true if none does.

    Args:
        backends: All that can run here, if not given.
        shapes: Of the parameters. Keep them small, as the exact evaluation is slow.
        **settings: The rule's keywords. One with no default, and a step's input, is 1 if not given,
            or the middle of its range if that leaves 1 out.
    """
    refuse_unknown(settings, require_rule(rule).keywords, rule.name)
    values = completed(rule, settings)
    if backends is None:
        backends = BACKENDS if find_spec("triton") and triton_device() else ("torch", "numba")
    chosen = tuple(backends)
    for backend in chosen or [None]:
        require_choice("backends", backend, BACKENDS)
    models = _models(rule, values, shapes)
    has_rate = isinstance(values.get("lr"), int | float) and not rule.keywords["lr"].is_option
    cases = [case for case in CASES if has_rate or not case.has_zero_lr]
    findings: list[Finding] = []
    for case in cases:
        for model in models:
            alike: dict[tuple[Any, ...], Finding] = {}
            for backend in dict.fromkeys(chosen):
                if found := _run(rule, values, case, model, backend):
                    first = alike.get(key := (found.step, found.location, found.equation), found)
                    alike[key] = replace(first, backends=(*first.backends, backend))
            findings += alike.values()
            if alike:  # Other shapes would mostly say the same again.
                break
    traces = (rule.trace(model[0], **values) for model in models)
    remarks = dict.fromkeys(str(x) for trace in traces for x in ambiguous_powers(trace))
    names = tuple(case.name for case in cases)
    return Report(rule.name, names, chosen, tuple(findings), tuple(remarks))


def _models(rule: Rule, values: dict[str, Any], shapes: Any) -> list[tuple[Shape, ...]]:
    """For each variant, the shapes of its parameters: two or more, for model reductions."""
    errors: list[RuleError] = []
    for candidates in _USUAL_SHAPES if shapes is None else [read_shapes(shapes, least=1)]:
        alike: dict[Trace, list[Shape]] = {}
        for shape in candidates:
            try:
                trace = rule.trace(shape, **values)
                weight = torch.empty(shape, dtype=torch.float32, device="cpu")
                Job(trace, weight, None, {}, (), 0).try_calls()
                alike.setdefault(trace, []).append(shape)
            except RuleError as error:
                if shapes is not None or error.is_mistake:
                    raise
                errors.append(error)
        if alike:
            return [tuple(model * 2 if len(model) == 1 else model) for model in alike.values()]
    raise errors[1] if errors else ValueError("`shapes` is empty.")


@torch.no_grad()
def _run(
    rule: Rule, values: dict[str, Any], case: Case, model: tuple[Shape, ...], backend: str
) -> Finding | None:
    """The first failure in a case. Each exact step starts from the same state as the real one."""
    generator = torch.Generator().manual_seed(0)
    device = (backend == "triton" and triton_device()) or "cpu"

    def random(shape: Shape, scale: float) -> Tensor:
        draw = torch.randn(shape, generator=generator, dtype=torch.float32, device="cpu")
        return (draw * scale + 0.0).to(device)

    inputs = {name: values[name] for name in rule.inputs}
    params = [random(shape, case.weights).requires_grad_() for shape in model]
    settings = {name: values[name] for name in rule.settable}
    optimizer = Optimizer(params, rule, backend=backend, seed=0, **settings)
    if case.has_zero_lr:  # As a scheduler would, whatever range the rule allows.
        (inputs if "lr" in inputs else optimizer.param_groups[0])["lr"] = 0.0
    for step in range(1, STEPS + 1):
        for param in params:
            param.grad = random(param.shape, case.gradients)
        jobs = [_copied(job) for job in live.jobs_of(live.describe(optimizer), inputs).values()]
        trace, finding = jobs[0].trace, partial(Finding, case.name, step, model, ())
        try:
            if fault := debug.first_fault(live.describe(optimizer), inputs):
                location, equation = fault.location or trace.location, fault.equation or rule.name
                return finding(location, equation, fault.problem)
            exact = accuracy.ExactStep(jobs)
            optimizer.step(**inputs)
        except RuntimeError as error:  # As from a decomposition that is given a singular matrix.
            calls = [a for a in trace.assignments if a.value.has(nodes.Call)]
            if not trace.atoms(nodes.Call):
                raise
            place = debug.line_of(trace, (calls or trace.assignments)[0].symbol.name)
            return finding(*place, f"calls a function that fails: {str(error).rstrip('.')}")
        if wrong := exact.inaccuracy_in([(param, optimizer.state[param]) for param in params]):
            return finding(*debug.line_of(trace, wrong.equation), _described(wrong))
    return None


def _copied(job: Job) -> Job:
    state = {key: value.clone() for key, value in job.state.items()}
    return job._replace(weight=job.weight.clone(), state=state)


def _described(wrong: accuracy.Inaccuracy) -> str:
    if wrong.size > _FLOAT32.max:
        return f"overflows: its value is {wrong.size:.0e}"
    if 0 < wrong.size < _FLOAT32.smallest_normal:
        return f"underflows, and loses its digits: its value is at most {wrong.size:.0e}"
    if wrong.error == torch.inf:
        return "is not 0, as it should be" if not wrong.size else "gives NaN or infinity"
    return f"loses its digits: it is off by {wrong.error:.1e} of its size"
