"""Paddle's classes: each gives Paddle's names and defaults to a rule of the catalogue."""

from inspect import Parameter
from typing import Any, ClassVar

from torch import Tensor
from torch.optim.optimizer import ParamsT

from symstep import rules
from symstep.optim.rule_optimizer import RuleOptimizer
from symstep.rules.frameworks import for_paddle

_REQUIRED = Parameter.empty
_RENAMED = {"learning_rate": "lr", "epsilon": "eps", "use_nesterov": "nesterov", "decay": "alpha"}


class PaddleOptimizer(RuleOptimizer):
    """Groups may set `lr`, `lr_mult` and `regularization`, and the rule's other keywords."""

    arguments: ClassVar[dict[str, Any]]
    """Paddle's arguments and defaults, in its order."""

    @classmethod
    def _parameters(cls) -> list[Parameter]:
        common = {"regularization": None, "name": None}
        late = {
            k: v
            for k, v in cls.arguments.items()
            if k in ("lazy_mode", "initial_accumulator_value")
        }
        early = {k: v for k, v in cls.arguments.items() if k not in late}
        kind = Parameter.POSITIONAL_OR_KEYWORD
        return [Parameter(k, kind, default=v) for k, v in (early | common | late).items()]

    def _build(self, params: ParamsT, values: dict[str, Any], shared: dict[str, Any]) -> None:
        if isinstance(params, float):
            raise TypeError("Give the parameters first, as in `Adam(model.parameters(), 0.01)`.")
        del values["name"]
        shared["lazy"] |= values.pop("lazy_mode", False)
        if "beta1" in values:
            values["betas"] = values.pop("beta1"), values.pop("beta2")
        if values["regularization"] is None:
            del values["regularization"]
        renamed = _RENAMED | {"beta1": "betas", "beta2": "betas"}
        self._passed = {renamed.get(name, name) for name in self._passed or ()}
        super()._build(params, {_RENAMED.get(k, k): v for k, v in values.items()}, shared)

    def _completed(self, group: dict[str, Any]) -> dict[str, Any]:
        for key in group.keys() & {*_RENAMED, "beta1", "beta2", "lazy_mode"}:
            meant = _RENAMED.get(key, "lazy" if key == "lazy_mode" else "betas")
            raise TypeError(f"In a parameter group, `{key}` goes by torch's name, `{meant}`.")
        given = {k: v for k, v in group.items() if not (k == "regularization" and v is None)}
        group = super()._completed(given)
        penalty = group.get("regularization", ())
        if not isinstance(penalty, tuple | list):
            raise TypeError(f"`regularization` is an L1Decay or an L2Decay, got {penalty!r}")
        if "lazy" not in given and any(penalty):
            group["lazy"] = False  # In Paddle, a regularizer makes the gradient dense.
        return group

    def minimize(self, loss: Tensor) -> None:
        """Compute the gradients of the loss afresh, and take a step."""
        self.zero_grad()
        loss.backward()
        self.step()


class SGD(PaddleOptimizer):
    arguments: ClassVar = {"learning_rate": _REQUIRED}
    rule = for_paddle(rules.sgd, momentum=0, nesterov=False)


class Momentum(PaddleOptimizer):
    arguments: ClassVar = {"learning_rate": _REQUIRED, "momentum": _REQUIRED, "use_nesterov": False}
    rule = for_paddle(rules.sgd)


class LarsMomentum(PaddleOptimizer):
    arguments: ClassVar = {
        "learning_rate": _REQUIRED,
        "momentum": _REQUIRED,
        "lars_coeff": 0.001,
        "lars_weight_decay": 0.0005,
    }
    rule = for_paddle(rules.lars_momentum)


class Adagrad(PaddleOptimizer):
    arguments: ClassVar = {
        "learning_rate": _REQUIRED,
        "epsilon": 1e-6,
        "initial_accumulator_value": 0.0,
    }
    rule = for_paddle(rules.adagrad)


class DecayedAdagrad(PaddleOptimizer):
    arguments: ClassVar = {"learning_rate": _REQUIRED, "decay": 0.95, "epsilon": 1e-6}
    rule = for_paddle(rules.rmsprop, momentum=0, centered=False)


class Adadelta(PaddleOptimizer):
    arguments: ClassVar = {"learning_rate": _REQUIRED, "epsilon": 1e-6, "rho": 0.95}
    rule = for_paddle(rules.adadelta)


class Adamax(PaddleOptimizer):
    arguments: ClassVar = {"learning_rate": 0.001, "beta1": 0.9, "beta2": 0.999, "epsilon": 1e-8}
    rule = for_paddle(rules.adamax_early_eps)


class Adam(PaddleOptimizer):
    arguments: ClassVar = Adamax.arguments | {"lazy_mode": False}
    rule = for_paddle(rules.adam_early_eps, one_count=False)


class RMSProp(PaddleOptimizer):
    arguments: ClassVar = {
        "learning_rate": _REQUIRED,
        "rho": 0.95,
        "epsilon": 1e-6,
        "momentum": 0.0,
        "centered": False,
    }
    rule = for_paddle(rules.rmsprop_graves)


class Ftrl(PaddleOptimizer):
    arguments: ClassVar = {"learning_rate": _REQUIRED, "l1": 0.0, "l2": 0.0, "lr_power": -0.5}
    rule = for_paddle(rules.ftrl_power)
