"""Run a rule on the inputs that break optimizers, and name the line that fails first."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from importlib.util import find_spec
from typing import Any, NamedTuple

import torch
from torch import Tensor

from symstep.codegen.compiler import require_choice
from symstep.rules.language import Rule, RuleError, Trace, nodes
from symstep.rules.language.errors import Location
from symstep.rules.language.keywords import refuse_unknown
from symstep.runtime.backends.torch.pure import Job
from symstep.runtime.modes import debug, live
from symstep.runtime.optimizer import Optimizer
from symstep.workbench.settings import stand_ins

from . import accuracy

Shape = tuple[int, ...]

BACKENDS = ("torch", "numba", "triton")
STEPS = 6
"""Enough for RAdam to start adapting and for Lookahead to fall back."""
_USUAL_SHAPES = [(5,), (4, 3)], [(4, 4), (3, 2, 2), (3, 2, 2, 2)]
"""The second are tried if the rule takes none of the first."""
_FLOAT32 = torch.finfo(torch.float32)


class Case(NamedTuple):
    name: str
    weights: float = 1.0
    gradients: float = 1.0
    is_at_rest: bool = False


CASES = (
    Case("ordinary values"),
    Case("zero gradients", gradients=0.0),
    Case("tiny gradients (1e-15)", gradients=1e-15),
    Case("large gradients (1e15)", gradients=1e15),
    Case("zero weights", weights=0.0),
    Case("zero weights and gradients", weights=0.0, gradients=0.0),
    Case("lr = 0", is_at_rest=True),
)


@dataclass(frozen=True)
class Finding:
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
    """True if nothing was found."""

    rule: str
    cases: tuple[str, ...]
    backends: tuple[str, ...]
    findings: tuple[Finding, ...]

    def __bool__(self) -> bool:
        return not self.findings

    def __str__(self) -> str:
        failed = {finding.case for finding in self.findings}
        lines = [f"Rule {self.rule!r} in float32, on {', '.join(self.backends)}:"]
        lines += [f"  {'FAILS' if case in failed else 'ok':5}  {case}" for case in self.cases]
        return "\n\n".join(["\n".join(lines), *map(str, self.findings)])

    __repr__ = __str__


def check(
    rule: Rule,
    /,
    *,
    backends: Iterable[str] | None = None,
    shapes: Iterable[Sequence[int]] | None = None,
    **settings: Any,
) -> Report:
    """Look for NaN, infinity and lost digits in a few steps on each of `CASES`.

    Args:
        backends: All that can run here, if not given.
        shapes: Of the parameters. Keep them small, as the exact evaluation is slow.
        **settings: The rule's keywords. One with no default, and a step's input, is 1 if not given,
            or the middle of its range if that leaves 1 out.
    """
    if not isinstance(rule, Rule):
        raise TypeError(f"`rule` must be a Rule, as `@symstep.rule` makes, got {rule!r}")
    refuse_unknown(settings, rule.keywords, rule.name)
    values = stand_ins(rule) | rule.defaults | settings
    chosen = tuple(_available() if backends is None else backends)
    for backend in chosen or [None]:
        require_choice("backends", backend, BACKENDS)
    models = _models(rule, values, shapes)
    has_rate = isinstance(values.get("lr"), int | float) and not rule.keywords["lr"].is_option
    cases = [case for case in CASES if has_rate or not case.is_at_rest]
    findings = []
    for case in cases:
        for model in models:
            alike: dict[tuple[Any, ...], dict[str, _Failure]] = {}
            for backend in chosen:
                if failure := _run(rule, values, case, model, backend):
                    alike.setdefault(failure[:3], {})[backend] = failure
            for failures in alike.values():
                step, *what = next(iter(failures.values()))
                findings.append(Finding(case.name, step, model, tuple(failures), *what))  # type: ignore[arg-type]
            if alike:  # Other shapes would mostly say the same again.
                break
    return Report(rule.name, tuple(case.name for case in cases), chosen, tuple(findings))


def _available() -> Iterator[str]:
    yield from ("torch", "numba")
    if find_spec("triton"):
        from symstep.runtime.backends.triton.library import INTERPRETING

        if INTERPRETING or torch.cuda.is_available():
            yield "triton"


def _device_for(backend: str) -> str:
    if backend != "triton":
        return "cpu"
    from symstep.runtime.backends.triton.library import INTERPRETING

    return "cuda" if torch.cuda.is_available() and not INTERPRETING else "cpu"


def _models(rule: Rule, values: dict[str, Any], shapes: Any) -> list[tuple[Shape, ...]]:
    """The shapes that share each variant: at least two, so that model reductions have work."""
    errors: list[RuleError] = []
    for candidates in _USUAL_SHAPES if shapes is None else [list(shapes)]:
        alike: dict[Trace, list[Shape]] = {}
        for shape in candidates:
            if not isinstance(shape, Sequence) or any(type(n) is not int or n < 1 for n in shape):
                raise ValueError(
                    f"`shapes` is a list of shapes, such as [(4, 3)], but has {shape!r}."
                )
            try:
                trace = rule.trace(tuple(shape), **values)
                weight = torch.empty(tuple(shape), dtype=torch.float32, device="cpu")
                Job(trace, weight, None, {}, (), 0).try_calls()
                alike.setdefault(trace, []).append(tuple(shape))
            except RuleError as error:
                if shapes is not None or error.is_mistake:
                    raise
                errors.append(error)
        if alike:
            return [tuple(model * 2 if len(model) == 1 else model) for model in alike.values()]
    raise errors[1] if errors else ValueError("`shapes` is empty.")


class _Failure(NamedTuple):
    step: int
    location: Location | None
    equation: str
    problem: str


@torch.no_grad()
def _run(
    rule: Rule, values: dict[str, Any], case: Case, model: Sequence[Shape], backend: str
) -> _Failure | None:
    """Each step is held against the exact step from the same state, so errors do not add up."""
    generator, device = torch.Generator().manual_seed(0), _device_for(backend)

    def random(shape: Shape, scale: float) -> Tensor:
        draw = torch.randn(shape, generator=generator, dtype=torch.float32, device="cpu")
        return (draw * scale + 0.0).to(device)

    inputs = {name: values[name] for name in rule.inputs}
    params = [random(shape, case.weights).requires_grad_() for shape in model]
    settings = {name: values[name] for name in rule.settable}
    optimizer = Optimizer(params, rule, backend=backend, seed=0, **settings)
    if case.is_at_rest:  # As a scheduler would, whatever range the rule allows.
        (inputs if "lr" in inputs else optimizer.param_groups[0])["lr"] = 0.0
    for step in range(1, STEPS + 1):
        for param in params:
            param.grad = random(param.shape, case.gradients)
        jobs = [_copied(job) for job in live.jobs_of(optimizer, inputs).values()]
        trace = jobs[0].trace
        try:
            if fault := debug.first_fault(optimizer, inputs):
                location, equation = fault.location or trace.location, fault.equation or rule.name
                return _Failure(step, location, equation, fault.problem)
            exact = accuracy.ExactStep(jobs)
            optimizer.step(**inputs)
        except RuntimeError as error:  # As from a decomposition that is given a singular matrix.
            calls = [a for a in trace.assignments if a.value.has(nodes.Call)]
            if not trace.atoms(nodes.Call):
                raise
            place = debug.line_of(trace, (calls or trace.assignments)[0].symbol.name)
            return _Failure(step, *place, f"calls a function that fails: {str(error).rstrip('.')}")
        if wrong := exact.inaccuracy_in([(param, optimizer.state[param]) for param in params]):
            return _Failure(step, *debug.line_of(trace, wrong.equation), _described(wrong))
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
