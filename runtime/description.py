"""What code outside the optimizer may know about it."""

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from torch import Tensor

from symstep.rules.language import Rule

from .groups import Group
from .options import Options
from .params.bind import BoundParam
from .planning.plan import LaunchPlan
from .state.allocate import ParamState


class StepDescription(NamedTuple):
    """What an optimizer's next step would work on. It holds until the optimizer is changed."""

    options: Options
    rules: Mapping[str, Rule]
    groups: Sequence[Group]
    bound_params: list[BoundParam]
    """Every parameter that may be stepped, whether or not it has a gradient."""
    state: Mapping[Tensor, ParamState]
    """A copy of each entry, around the live tensors, with the keys that `optimizer.state` hides."""
    plan: LaunchPlan | None
    """That of the last step, if any. The next step may replace it."""
    choose_seeds: Callable[[], None]
    """Gives a seed to the groups that lack one and draw noise, as a step would."""
    put_state: Callable[[BoundParam, ParamState], None]
    """Replaces a parameter's entry, for a mode that takes the step itself."""
