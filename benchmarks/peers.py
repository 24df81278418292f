"""What is timed: each rule in symstep, and in every other library that has it."""

import importlib
import importlib.util
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch

Step = Callable[[], Any]
LIBRARIES = ("timm", "pytorch_optimizer", "heavyball")


@dataclass(frozen=True)
class Candidate:
    """`path` names a class. `wrap` turns its instance into the step that is timed."""

    label: str
    path: str
    settings: dict[str, Any] = field(default_factory=dict)
    wrap: Callable[[Any], Step] = lambda optimizer: optimizer.step
    is_compiled: bool = False
    gpu_only: bool = False
    is_exact: bool = True
    """False if it computes a close relative of the rule, so that results cannot be compared."""

    @property
    def library(self) -> str:
        return self.path.partition(".")[0]

    def build(self, groups: list[dict], shared: dict[str, Any]) -> Step:
        module, _, name = self.path.rpartition(".")
        make = getattr(importlib.import_module(module), name)
        return self.wrap(make(groups, **shared | self.settings))


@dataclass(frozen=True)
class Contest:
    settings: dict[str, Any]
    ours: Candidate
    peers: list[Candidate]


def absent_libraries() -> list[str]:
    return [name for name in LIBRARIES if importlib.util.find_spec(name) is None]


def _compiled(optimizer: Any) -> Step:
    torch.compiler.reset()
    return torch.compile(optimizer.step)


class Graphed:
    """Replays a captured step. It reads the gradients that it was captured with."""

    def __init__(self, optimizer: Any) -> None:
        self._optimizer, self._graph, self._gradients = optimizer, None, None

    def __call__(self) -> None:
        if self._graph:
            self._graph.replay()
            return
        self._optimizer.step()
        self._gradients = [
            p.grad for group in self._optimizer.param_groups for p in group["params"]
        ]
        self._graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(self._graph):
            self._optimizer.step()


def _torch(name: str, fused: bool = False) -> list[Candidate]:
    path = f"torch.optim.{name}"
    best = {"fused": True} if fused else {"foreach": True}
    capturable = {} if name in ("SGD", "Adagrad") else {"capturable": True}
    return [
        Candidate("torch", path),
        Candidate("torch foreach", path, {"foreach": True}),
        *[Candidate("torch fused", path, best)] * fused,
        Candidate("torch compiled", path, wrap=_compiled, is_compiled=True),
        *[Candidate("torch graph", path, best | capturable, Graphed, gpu_only=True)]
        * (name != "Adagrad"),
    ]


def _timm(name: str, **settings: Any) -> list[Candidate]:
    path = f"timm.optim.{name}"
    return [
        Candidate("timm", path, settings),
        Candidate("timm compiled", path, settings, _compiled, is_compiled=True),
    ]


def _relative(path: str, **settings: Any) -> Candidate:
    library = path.partition(".")[0]
    return Candidate(library, path, settings, is_compiled=library == "heavyball", is_exact=False)


def _contest(name: str, peers: list[Candidate], **settings: Any) -> Contest:
    return Contest({"lr": 1e-3} | settings, Candidate("symstep", f"symstep.optim.{name}"), peers)


CONTESTS = {
    "sgd": _contest("SGD", _torch("SGD", fused=True), momentum=0.9),
    "adamw": _contest("AdamW", [*_torch("AdamW", fused=True), _relative("heavyball.AdamW")]),
    "adagrad": _contest("Adagrad", _torch("Adagrad", fused=True)),
    "adadelta": _contest("Adadelta", _torch("Adadelta")),
    "adamax": _contest("Adamax", _torch("Adamax")),
    "asgd": _contest("ASGD", _torch("ASGD")),
    "nadam": _contest("NAdam", _torch("NAdam")),
    "radam": _contest("RAdam", _torch("RAdam")),
    "rmsprop": _contest("RMSprop", _torch("RMSprop")),
    "rprop": _contest("Rprop", _torch("Rprop")),
    "lion": _contest("Lion", [*_timm("Lion"), _relative("pytorch_optimizer.Lion")]),
    "lamb": _contest(
        "LAMB",
        [
            *_timm("Lamb", always_adapt=True, max_grad_norm=None),
            _relative("pytorch_optimizer.Lamb"),
        ],
    ),
    "lars": _contest(
        "LARS",
        [*_timm("Lars", always_adapt=True), _relative("pytorch_optimizer.LARS")],
        lr=1.0,
        momentum=0.9,
        weight_decay=1e-4,
    ),
}
