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
_RENAMED |= {"beta1": "betas", "beta2": "betas", "lazy_mode": "lazy"}
_COMMON = {"regularization": None, "name": None}


class PaddleOptimizer(RuleOptimizer):
    """An optimizer of Paddle's `fluid.optimizer`, over torch parameters."""

    arguments: ClassVar[dict[str, Any]] = {}
    """Paddle's defaults, in its order. `learning_rate` goes first, and `_COMMON` last if absent."""
    _about_arguments = (
        "It takes the parameters, Paddle's arguments, and then `symstep.Optimizer`'s.\n"
        "Groups may set `lr`, `lr_mult`, `regularization` and the rule's other keywords."
    )

    @classmethod
    def _parameters(cls) -> list[Parameter]:
        defaults = {"learning_rate": _REQUIRED} | cls.arguments | _COMMON
        kind = Parameter.POSITIONAL_OR_KEYWORD
        return [Parameter(name, kind, default=default) for name, default in defaults.items()]

    def _build(self, params: ParamsT, values: dict[str, Any], shared: dict[str, Any]) -> None:
        if isinstance(params, float):
            raise TypeError("Give the parameters first, as in `Adam(model.parameters(), 0.01)`.")
        del values["name"]
        shared["lazy"] |= values.pop("lazy_mode", False)
        if "beta1" in values:
            values["betas"] = values.pop("beta1"), values.pop("beta2")
        if values["regularization"] is None:
            del values["regularization"]
        self._passed = {_RENAMED.get(name, name) for name in self._passed or ()}
        super()._build(params, {_RENAMED.get(k, k): v for k, v in values.items()}, shared)

    def _completed(self, group: dict[str, Any]) -> dict[str, Any]:
        for key in group.keys() & _RENAMED:
            raise TypeError(
                f"In a parameter group, `{key}` goes by torch's name, `{_RENAMED[key]}`."
            )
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
    """Gradient descent with no momentum."""

    rule = for_paddle(rules.sgd, momentum=0, nesterov=False)


class Momentum(PaddleOptimizer):
    """Gradient descent with classical or Nesterov momentum."""

    arguments: ClassVar = {"momentum": _REQUIRED, "use_nesterov": False}
    rule = for_paddle(rules.sgd)


class LarsMomentum(PaddleOptimizer):
    """LARS: momentum, with each tensor's rate scaled to the size of its weights."""

    arguments: ClassVar = {"momentum": _REQUIRED, "lars_coeff": 0.001, "lars_weight_decay": 0.0005}
    rule = for_paddle(rules.lars_momentum)


class Adagrad(PaddleOptimizer):
    """Adagrad: steps scaled by the sum of all squared gradients."""

    arguments: ClassVar = {"epsilon": 1e-6, **_COMMON, "initial_accumulator_value": 0.0}
    rule = for_paddle(rules.adagrad)


class DecayedAdagrad(PaddleOptimizer):
    """Adagrad with a moving average in place of the sum, which is torch's RMSprop."""

    arguments: ClassVar = {"decay": 0.95, "epsilon": 1e-6}
    rule = for_paddle(rules.rmsprop, momentum=0, centered=False)


class Adadelta(PaddleOptimizer):
    """Adadelta: steps sized by earlier steps."""

    arguments: ClassVar = {"epsilon": 1e-6, "rho": 0.95}
    rule = for_paddle(rules.adadelta)


class Adamax(PaddleOptimizer):
    """Adamax, with epsilon added to the old maximum and not to the gradient."""

    arguments: ClassVar = {"learning_rate": 0.001, "beta1": 0.9, "beta2": 0.999, "epsilon": 1e-8}
    rule = for_paddle(rules.adamax_early_eps)


class Adam(PaddleOptimizer):
    """Adam, with epsilon added before the bias correction. `lazy_mode` is symstep's `lazy`."""

    arguments: ClassVar = Adamax.arguments | _COMMON | {"lazy_mode": False}
    rule = for_paddle(rules.adam_early_eps, one_count=False)


class RMSProp(PaddleOptimizer):
    """RMSprop, with epsilon under the root and the rate inside the momentum."""

    arguments: ClassVar = {"rho": 0.95, "epsilon": 1e-6, "momentum": 0.0, "centered": False}
    rule = for_paddle(rules.rmsprop_graves)


class Ftrl(PaddleOptimizer):
    """Follow the regularised leader, whose L1 penalty gives exact zeros."""

    arguments: ClassVar = {"l1": 0.0, "l2": 0.0, "lr_power": -0.5}
    rule = for_paddle(rules.ftrl_power)
