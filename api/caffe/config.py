"""The fields of a solver file, and what they must satisfy together."""

import dataclasses
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, fields
from typing import Any

from symstep.rules.language.errors import suggestion
from symstep.rules.policies import POLICIES

TYPES = ("SGD", "Nesterov", "AdaGrad", "RMSProp", "AdaDelta", "Adam")
CHOICES = {
    "type": TYPES,
    "lr_policy": tuple(POLICIES),
    "regularization_type": ("L1", "L2"),
    "solver_mode": ("CPU", "GPU"),
    "snapshot_format": ("HDF5", "BINARYPROTO"),
    "phase": ("TRAIN", "TEST"),
}
"""Caffe's own spellings, in the order of its enumerations."""

_NETS = ("net", "net_param", "train_net", "train_net_param")
_LEAST = {
    **dict.fromkeys(("base_lr", "momentum", "momentum2", "delta", "rms_decay", "max_iter"), 0),
    **dict.fromkeys(("display", "snapshot", "test_interval", "device_id"), 0),
    **dict.fromkeys(("average_loss", "iter_size"), 1),
}


class FieldError(ValueError):
    """A value that Caffe would refuse. The reader adds the file and the field's line."""

    def __init__(self, field: str, problem: str) -> None:
        super().__init__(field, problem)
        self.field = field

    def __str__(self) -> str:
        return f"`{self.field}` {self.args[1]}"


@dataclass(frozen=True)
class NetState:
    phase: str | None = None
    level: int = 0
    stage: tuple[str, ...] = ()


@dataclass(frozen=True)
class SolverConfig:
    """A solver file's fields, with Caffe's defaults. Nets are kept as text, and never built."""

    net: str | None = None
    net_param: str | None = None
    train_net: str | None = None
    train_net_param: str | None = None
    test_net: tuple[str, ...] = ()
    test_net_param: tuple[str, ...] = ()
    train_state: NetState | None = None
    test_state: tuple[NetState, ...] = ()
    weights: tuple[str, ...] = ()

    type: str = "SGD"
    base_lr: float = 0.0
    momentum: float = 0.0
    momentum2: float = 0.999
    rms_decay: float = 0.99
    delta: float = 1e-8
    weight_decay: float = 0.0
    regularization_type: str = "L2"
    clip_gradients: float = -1.0
    iter_size: int = 1

    lr_policy: str | None = None
    gamma: float = 0.0
    power: float = 0.0
    stepsize: int = 0
    stepvalue: tuple[int, ...] = ()

    max_iter: int = 0
    display: int = 0
    average_loss: int = 1
    test_iter: tuple[int, ...] = ()
    test_interval: int = 0
    test_initialization: bool = True
    test_compute_loss: bool = False
    snapshot: int = 0
    snapshot_prefix: str | None = None
    snapshot_after_train: bool = True
    snapshot_diff: bool = False
    snapshot_format: str = "BINARYPROTO"
    solver_mode: str = "GPU"
    device_id: int = 0
    random_seed: int = -1
    debug_info: bool = False
    layer_wise_reduce: bool = True

    source: str | None = dataclasses.field(default=None, compare=False)
    """The file that it was read from."""

    def __post_init__(self) -> None:
        for name in CHOICES.keys() & vars(self).keys():
            if getattr(self, name) is not None:
                object.__setattr__(self, name, spelled(name, getattr(self, name), CHOICES[name]))
        for name, problem in self._problems():
            raise FieldError(name, problem)

    def _problems(self) -> Iterator[tuple[str, str]]:
        for field in fields(self):
            value = getattr(self, field.name)
            if isinstance(value, float) and not math.isfinite(value):
                yield field.name, f"must be a finite number, got {value}."
            if field.name in _LEAST and value < _LEAST[field.name]:
                yield field.name, f"must be at least {_LEAST[field.name]}, got {value}."
        if len(nets := [name for name in _NETS if getattr(self, name) is not None]) > 1:
            yield nets[1], f"and `{nets[0]}` both give the training net. Keep one."
        if self.type in ("AdaGrad", "RMSProp") and self.momentum:
            yield "momentum", f"cannot be used with {self.type}. Remove it."
        decays = {
            "RMSProp": ["rms_decay"],
            "Adam": ["momentum", "momentum2"],
            "AdaDelta": ["momentum"],
        }
        for name in decays.get(self.type, ()):
            if getattr(self, name) >= 1:
                yield name, f"must be below 1 for {self.type}."
        if self.lr_policy == "step" and self.stepsize <= 0:
            yield "lr_policy", "is step, which needs a `stepsize` above 0."
        if self.lr_policy in ("step", "exp", "inv", "multistep") and self.gamma < 0:
            yield "gamma", f"must be at least 0 for the policy {self.lr_policy}."
        if self.lr_policy == "poly" and self.power < 0:
            yield "power", "must be at least 0 for the policy poly."
        yield from self._problems_with_tests()

    def _problems_with_tests(self) -> Iterator[tuple[str, str]]:
        count, named = len(self.test_iter), len(self.test_net) + len(self.test_net_param)
        if count and not self.test_interval:
            yield "test_iter", "asks for a test, which needs a `test_interval` above 0."
        if min(self.test_iter, default=0) < 0:
            yield "test_iter", "must be at least 0."
        if named > count:
            field = "test_net" if self.test_net else "test_net_param"
            yield field, f"gives {named} test nets, but `test_iter` is given {count} times."
        if len(self.test_state) not in (0, count):
            yield "test_state", f"must be given once for each of the {count} `test_iter`, or never."


def spelled(field: str, value: Any, choices: Sequence[str]) -> str:
    """Caffe's spelling of a choice that was written in any case."""
    known = {choice.lower(): choice for choice in choices}
    if str(value).lower() not in known:
        hint = suggestion(str(value), choices)
        raise FieldError(field, f"is {value!r}, not one of {', '.join(choices)}.{hint}")
    return known[str(value).lower()]
