"""What rules are compared on: surfaces of two variables, and models to train."""

import inspect
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import cache
from typing import Any, NamedTuple
from weakref import WeakValueDictionary

import torch
from torch import Tensor, nn

from symstep.rules.language.errors import suggestion_or_list


class Instance(NamedTuple):
    """One fresh start at a problem."""

    params: list[Tensor]
    loss: Callable[[], Tensor]
    """What a step descends."""
    evaluate: Callable[[], Any]
    """What is reported."""


@dataclass(frozen=True)
class Surface:
    """A loss that is a function of two numbers."""

    name: str
    function: Callable[[Tensor, Tensor], Tensor]
    start: tuple[float, float]
    minimum: tuple[float, float] | None = None

    def instance(self, shape: Sequence[int]) -> Instance:
        point = torch.tensor(self.start, dtype=torch.float64).reshape(shape).requires_grad_()

        def loss() -> Tensor:
            return self.function(*point.flatten())

        return Instance([point], loss, loss)


@dataclass(frozen=True)
class Training:
    """A model to train. `set_up` builds it afresh for each run."""

    name: str
    set_up: Callable[[], Any]
    _given: WeakValueDictionary[int, Tensor] = field(
        default_factory=WeakValueDictionary, compare=False, repr=False
    )

    def instance(self) -> Instance:
        made = self.set_up()
        parts = made if isinstance(made, tuple) else ()
        if len(parts) not in (2, 3) or not all(map(callable, parts[1:])):
            raise TypeError(
                f"`{self.name}` must return `(parameters, loss)` or `(parameters, loss, evaluate)`,"
                f" where the last are functions of nothing. It returned {type(made).__name__}."
            )
        owner = parts[0].parameters() if isinstance(parts[0], nn.Module) else parts[0]
        params = [owner] if isinstance(owner, Tensor) else list(owner)
        params = [p for p in params if isinstance(p, Tensor) and p.requires_grad]
        if not params:
            raise ValueError(f"`{self.name}` returned no tensor that requires a gradient.")
        if any(id(p) in self._given for p in params):
            raise ValueError(
                f"`{self.name}` returned the same parameters twice, so one run would go on from "
                "another. Build the model inside it."
            )
        self._given.update({id(p): p for p in params})
        return Instance(params, parts[1], parts[-1])


Problem = Surface | Training

_CONTEXT, _EMBEDDING, _HIDDEN, _BATCH, _HELD_OUT = 6, 12, 96, 128, 1024


@cache
def _windows() -> tuple[Tensor, int]:
    """Every run of characters in the language reference that Python ships for `help()`."""
    from pydoc_data.topics import topics

    text = " ".join(" ".join(topics[key] for key in sorted(topics)).lower().split())
    alphabet, codes = torch.tensor(list(text.encode("ascii", "ignore"))).unique(return_inverse=True)
    return codes.unfold(0, _CONTEXT + 1, 1), len(alphabet)


def _text() -> tuple[nn.Module, Callable[[], Tensor], Callable[[], Tensor]]:
    """Predict the next character. The last tenth of the text is held out for evaluation."""
    windows, letters = _windows()
    split = len(windows) * 9 // 10
    held_out = windows[split + _CONTEXT :: len(windows) // 10 // _HELD_OUT]
    model = nn.Sequential(
        nn.Embedding(letters, _EMBEDDING),
        nn.Flatten(),
        nn.Linear(_CONTEXT * _EMBEDDING, _HIDDEN),
        nn.GELU(),
        nn.Linear(_HIDDEN, letters),
    )

    def loss_on(batch: Tensor) -> Tensor:
        return nn.functional.cross_entropy(model(batch[:, :-1]), batch[:, -1])

    def loss() -> Tensor:
        return loss_on(windows[torch.randint(split, (_BATCH,))])

    return model, loss, torch.no_grad()(lambda: loss_on(held_out))


def _rosenbrock(x: Tensor, y: Tensor) -> Tensor:
    return (1 - x) ** 2 + 100 * (y - x**2) ** 2


def _beale(x: Tensor, y: Tensor) -> Tensor:
    return (1.5 - x + x * y) ** 2 + (2.25 - x + x * y**2) ** 2 + (2.625 - x + x * y**3) ** 2


def _ravine(x: Tensor, y: Tensor) -> Tensor:
    """Curvatures 1 and 100, at an angle that keeps a diagonal preconditioner from solving it."""
    return ((0.8 * x + 0.6 * y) ** 2 + 100 * (0.8 * y - 0.6 * x) ** 2) / 2


_BUILT_IN: tuple[Problem, ...] = (
    Surface("rosenbrock", _rosenbrock, (-1.5, 2.0), (1.0, 1.0)),
    Surface("beale", _beale, (1.0, 1.5), (3.0, 0.5)),
    Surface("ravine", _ravine, (-3.0, -1.0), (0.0, 0.0)),
    Training("text", _text),
)
PROBLEMS = {problem.name: problem for problem in _BUILT_IN}


def problem_from(given: str | Callable[..., Any], start: Sequence[float] | None) -> Problem:
    """A built-in problem by name, a surface `f(x, y)`, or a function that sets up training."""
    if isinstance(given, str) and given not in PROBLEMS:
        advice = suggestion_or_list(given, PROBLEMS, "There are")
        raise ValueError(f"There is no problem {given!r}.{advice}")
    problem = PROBLEMS[given] if isinstance(given, str) else _from_function(given)
    if start is None:
        return problem
    if not isinstance(problem, Surface) or len(start) != 2:
        raise ValueError("`start` is two numbers, and only a surface `f(x, y)` has one.")
    return replace(problem, start=(float(start[0]), float(start[1])))


def _from_function(function: Callable[..., Any]) -> Problem:
    name = getattr(function, "__name__", "problem").strip("<>")
    if callable(function):
        parameters = inspect.signature(function).parameters.values()
        required = sum(p.default is p.empty and p.kind < p.VAR_POSITIONAL for p in parameters)
        if required in (0, 2):
            return Surface(name, function, (1.0, 1.0)) if required else Training(name, function)
    raise TypeError(
        "A problem is a name, a surface `f(x, y)`, or a function of nothing that returns "
        f"`(parameters, loss)`. Got {function!r}"
    )
