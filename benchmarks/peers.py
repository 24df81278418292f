"""What is timed: each rule in symstep, and in every other library that has it."""

import importlib
import importlib.util
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

import torch

from symstep import caffe, paddle, rules

Step = Callable[[], Any]
LIBRARIES = (
    *("timm", "pytorch_optimizer", "heavyball", "prodigyopt", "adam_atan2_pytorch"),
    *("bitsandbytes", "torchao"),
)
_CAPTURABLE = {"capturable": True}


@dataclass(frozen=True)
class Candidate:
    """`path` names a class. `wrap` turns its instance into the step that is timed."""

    label: str
    path: str
    settings: dict[str, Any] = field(default_factory=dict)
    wrap: Callable[[Any], Step] = lambda optimizer: optimizer.step
    is_compiled: bool = False
    for_capture: dict[str, Any] | None = None
    """The further settings that let a CUDA graph capture its step, if any do."""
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
    dtype: torch.dtype = torch.float32
    needs_matrices: bool = False
    is_sparse: bool = False
    references: list[Candidate] = field(default_factory=list)
    """Timed beside the others, but in another format, and so no peers."""


def absent_libraries() -> list[str]:
    return [name for name in LIBRARIES if importlib.util.find_spec(name) is None]


def _compiled(optimizer: Any) -> Step:
    torch.compiler.reset()
    return torch.compile(optimizer.step)


def _torch(name: str, fused: bool = False) -> list[Candidate]:
    path = f"torch.optim.{name}"
    capturable = {"SGD": {}, "Adagrad": None, "Adafactor": None}.get(name, _CAPTURABLE)
    return [
        Candidate("torch", path),
        Candidate("torch foreach", path, {"foreach": True}, for_capture=capturable),
        *[Candidate("torch fused", path, {"fused": True}, for_capture=capturable)] * fused,
        Candidate("torch compiled", path, wrap=_compiled, is_compiled=True),
    ]


def _timm(name: str, for_capture: dict[str, Any] | None = None, **settings: Any) -> list[Candidate]:
    path = f"timm.optim.{name}"
    return [
        Candidate("timm", path, settings, for_capture=for_capture),
        Candidate("timm compiled", path, settings, _compiled, is_compiled=True),
    ]


def _relative(path: str, **settings: Any) -> Candidate:
    library = path.partition(".")[0]
    return Candidate(library, path, settings, is_compiled=library == "heavyball", is_exact=False)


def _compilable(path: str, is_exact: bool = True) -> list[Candidate]:
    library = path.partition(".")[0]
    return [
        Candidate(library, path, is_exact=is_exact),
        Candidate(f"{library} compiled", path, {}, _compiled, is_compiled=True, is_exact=is_exact),
    ]


def _recipe(scales_in_step: bool) -> Callable[[Any], Step]:
    """Clipping, a step and a weight average. torch's fused step can apply the clipping itself."""

    def wrap(optimizer: Any) -> Step:
        params = [p for group in optimizer.param_groups for p in group["params"]]
        averages = [p.detach().clone() for p in params]

        @torch.no_grad()
        def step() -> None:
            if scales_in_step:
                length = torch.nn.utils.get_total_norm([p.grad for p in params], foreach=True)
                optimizer.grad_scale = (length + 1e-6).clamp(min=1)
            else:
                torch.nn.utils.clip_grad_norm_(params, 1.0, foreach=True)
            optimizer.step()
            torch._foreach_lerp_(averages, params, 1e-3)

        return step

    return wrap


def _ours(name: str, **settings: Any) -> Candidate:
    return Candidate("symstep", f"symstep.{name}", settings, for_capture={})


def _contest(name: Any, peers: list[Candidate], **settings: Any) -> Contest:
    ours = _ours(f"optim.{name}") if isinstance(name, str) else _ours("Optimizer", rule=name)
    return Contest({"lr": 1e-3} | settings, ours, peers)


def _in_bfloat16(contest: Contest) -> Contest:
    """The peers keep bfloat16 state for bfloat16 weights, so symstep is asked for the same."""
    ours = replace(contest.ours, settings=contest.ours.settings | {"state_format": "bfloat16"})
    peers = [peer for peer in contest.peers if peer.library != "heavyball"]
    return replace(contest, ours=ours, peers=peers, dtype=torch.bfloat16)


_FUSED = Candidate("torch fused", "torch.optim.AdamW", {"fused": True}, for_capture=_CAPTURABLE)
_MUON = replace(_relative("torch.optim.Muon"), for_capture={})
_SOLVER = (
    'type: "Adam" base_lr: 1e-3 momentum: 0.9 weight_decay: 1e-4 lr_policy: "exp" gamma: 0.999'
)

MATRIX = {
    "sgd": _contest("SGD", _torch("SGD", fused=True), momentum=0.9),
    "adamw": _contest("AdamW", [*_torch("AdamW", fused=True), _relative("heavyball.AdamW")]),
    "rmsprop": _contest("RMSprop", _torch("RMSprop")),
    "nadam": _contest("NAdam", _torch("NAdam")),
    "lion": _contest("Lion", [*_timm("Lion", for_capture={}), _relative("pytorch_optimizer.Lion")]),
    "ftrl": _contest(rules.ftrl, _compilable("pytorch_optimizer.FTRL", is_exact=False)),
    "lamb": _contest(
        "LAMB",
        [
            *_timm("Lamb", always_adapt=True, max_grad_norm=None),
            _relative("pytorch_optimizer.Lamb"),
        ],
    ),
    "adafactor": _contest(
        "Adafactor", [*_torch("Adafactor"), _relative("pytorch_optimizer.AdaFactor")]
    ),
    "prodigy": _contest(
        rules.prodigy,
        [Candidate("prodigyopt", "prodigyopt.Prodigy"), _relative("pytorch_optimizer.Prodigy")],
        lr=1.0,
    ),
    "adam-atan2": _contest(
        rules.adam_atan2,
        [
            *_compilable("adam_atan2_pytorch.AdamAtan2"),
            Candidate("adam_atan2_pytorch foreach", "adam_atan2_pytorch.foreach.AdamAtan2"),
        ],
    ),
    "muon": replace(_contest("Muon", [_MUON]), needs_matrices=True),
    "recipe": _contest(
        rules.clipped(rules.ema(rules.adamw)),
        [
            replace(_FUSED, wrap=_recipe(False)),
            replace(_FUSED, label="torch fused, scaling", wrap=_recipe(True)),
        ],
    ),
}
MATRIX |= {f"{name}-bf16": _in_bfloat16(MATRIX[name]) for name in ("adamw", "lion")}
MATRIX["adamw-int8"] = Contest(
    {"lr": 1e-3, "weight_decay": 0.01},
    _ours("optim.AdamW", state_format="int8"),
    [
        _relative("bitsandbytes.optim.AdamW8bit"),
        replace(_relative("torchao.optim.AdamW8bit"), is_compiled=True),
    ],
    references=[replace(_FUSED, label="torch fused, float32 state")],
)
"""The cells of the headline."""

CONTESTS = MATRIX | {
    "adagrad": _contest("Adagrad", _torch("Adagrad", fused=True)),
    **{n.lower(): _contest(n, _torch(n)) for n in ("Adadelta", "Adamax", "ASGD", "RAdam", "Rprop")},
    "lars": _contest(
        "LARS",
        [*_timm("Lars", always_adapt=True), _relative("pytorch_optimizer.LARS")],
        lr=1.0,
        momentum=0.9,
        weight_decay=1e-4,
    ),
    "sparse-adam": Contest(
        {"lr": 1e-3},
        Candidate("symstep", "symstep.optim.SparseAdam"),
        [Candidate("torch", "torch.optim.SparseAdam")],
        needs_matrices=True,
        is_sparse=True,
    ),
    "adamw-smallest": Contest(
        {"lr": 1e-3},
        _ours("optim.AdamW", state_format="int8", weight_format="split8"),
        [],
        torch.bfloat16,
    ),
    "paddle-momentum": Contest(
        {},
        _ours(
            "paddle.Momentum", learning_rate=1e-3, momentum=0.9, regularization=paddle.L2Decay(1e-4)
        ),
        [],
    ),
    "paddle-ftrl": Contest({}, _ours("paddle.Ftrl", learning_rate=1e-3, l1=1e-4), []),
}
if importlib.util.find_spec("google") and importlib.util.find_spec("google.protobuf"):
    CONTESTS["caffe-adam"] = Contest(
        {}, _ours("caffe.Solver", config=caffe.parse_solver(_SOLVER)), []
    )
