"""Caffe's solver as a torch optimizer, and its policies as a torch scheduler."""

from typing import Any

import torch
from torch.optim.lr_scheduler import LRScheduler
from torch.optim.optimizer import ParamsT

from symstep import rules
from symstep.rules.frameworks import for_caffe
from symstep.rules.language import Rule
from symstep.rules.policies import POLICIES
from symstep.runtime.optimizer import Optimizer

from .config import SolverConfig
from .loop import Event, Loop, steps_taken

_RESUMED = ("params", "iter", "seed")


class Solver(Optimizer):
    """Caffe's solver as a torch optimizer, set up by what `read_solver` returns.

    `step()` takes gradients summed over `iter_size` passes. `solve()` runs the whole loop.
    Groups may set `lr_mult` and `decay_mult`. `settings` are those of `symstep.Optimizer`.
    """

    def __init__(self, params: ParamsT, config: SolverConfig, **settings: Any) -> None:
        _factor(config, 0)
        self.config = config
        rule, keywords = _rule_of(config)
        keywords |= {
            "lr": config.base_lr,
            "weight_decay": config.weight_decay,
            "regularization_type": config.regularization_type,
            "clip_gradients": config.clip_gradients if config.clip_gradients >= 0 else None,
            "iter_size": config.iter_size,
        }
        for name in keywords.keys() & settings.keys():
            raise TypeError(f"Solver takes `{name}` from its config, and not as a keyword.")
        super().__init__(params, rule, **keywords, **settings)

    @property
    def iter(self) -> int:
        """The number of steps taken."""
        return steps_taken(self)

    @property
    def device(self) -> torch.device:
        """Where `solve` puts the model: as `solver_mode` says, or on the CPU if there is no GPU."""
        has_gpu = self.config.solver_mode == "GPU" and torch.cuda.is_available()
        return torch.device("cuda", self.config.device_id) if has_gpu else torch.device("cpu")

    def solve(self, model: torch.nn.Module, loss: Any, *tests: Any, **options: Any) -> list[Event]:
        """Train until `max_iter`, with Caffe's tests, displays and snapshots, and return those.

        Args:
            model: Moved to `device`, and saved in snapshots.
            loss: `loss(n)` gives the loss on training batch `n`, counted from the very start.
            tests: One for each `test_iter`. `test(n)` gives a number, or a dict of them.
            resume: A snapshot's path, or True for the latest one if there is any.
            saved: Other objects with a `state_dict`, by name, to keep in snapshots.
            on_event: Called with each `Event` as it happens.
            progress: Whether to show a progress bar and the events.
        """
        return Loop(self, self.config, self.device, model, loss, tests, **options).run()

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Restore the state and the count of steps. As in Caffe, the config's settings stay."""
        settings = [{k: v for k, v in g.items() if k not in _RESUMED} for g in self.param_groups]
        super().load_state_dict(state_dict)
        for group, own in zip(self.param_groups, settings, strict=True):
            group.update(own, lr=own["base_lr"] * _factor(self.config, self.iter))

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"config": self.config}

    def _completed(self, group: dict[str, Any]) -> dict[str, Any]:
        group = super()._completed(group)
        base_lr = group.get("base_lr", group["lr"])
        rate = base_lr * _factor(self.config, self.iter)
        return group | {"base_lr": base_lr, "lr": rate, "iter": self.iter}

    def _step(self, inputs: dict[str, Any], loss: Any) -> None:
        done = self.iter + 1
        before, factor = _factor(self.config, done - 1), _factor(self.config, done)
        super()._step(inputs, loss)
        for group in self.param_groups:
            group["iter"] = done
            if factor != before:
                group["lr"] = group["base_lr"] * factor


class PolicyLR(LRScheduler):
    """A scheduler that follows a config's `lr_policy`. The optimizer's own rate is `base_lr`."""

    def __init__(
        self, optimizer: torch.optim.Optimizer, config: SolverConfig, last_epoch: int = -1
    ) -> None:
        _factor(config, 0)
        self.config = config
        super().__init__(optimizer, last_epoch)

    def get_lr(self) -> list[Any]:
        return [rate * _factor(self.config, self.last_epoch) for rate in self.base_lrs]

    def state_dict(self) -> dict[str, Any]:
        return {key: value for key, value in super().state_dict().items() if key != "config"}


def _factor(config: SolverConfig, iteration: int) -> float:
    if not isinstance(config, SolverConfig):
        raise TypeError(f"Expected what read_solver or parse_solver returns, got {config!r}")
    if config.lr_policy is None:
        raise ValueError(f'{config.source or "The solver"} needs an `lr_policy`, such as "fixed".')
    return POLICIES[config.lr_policy](config, iteration)


def _rule_of(c: SolverConfig) -> tuple[Rule, dict[str, Any]]:
    match c.type:
        case "AdaGrad":
            return for_caffe(rules.adagrad, initial_accumulator_value=0), {"eps": c.delta}
        case "RMSProp":
            rule = for_caffe(rules.rmsprop, momentum=0, centered=False)
            return rule, {"alpha": c.rms_decay, "eps": c.delta}
        case "AdaDelta":
            return for_caffe(rules.adadelta), {"rho": c.momentum, "eps": c.delta}
        case "Adam":
            rule = for_caffe(rules.adam_early_eps, one_count=True)
            return rule, {"betas": (c.momentum, c.momentum2), "eps": c.delta}
    keywords = {"momentum": c.momentum, "nesterov": c.type == "Nesterov"}
    return for_caffe(rules.scaled_momentum), keywords
