"""The base of the optimizer classes that each stand for one rule."""

import inspect
from inspect import Parameter, Signature
from typing import Any, ClassVar

from torch.optim.optimizer import ParamsT

from symstep.rules.language import Rule
from symstep.runtime.groups import without_configs
from symstep.runtime.optimizer import Optimizer

_SHARED = [
    parameter
    for parameter in inspect.signature(Optimizer.__init__).parameters.values()
    if parameter.kind is Parameter.KEYWORD_ONLY
]
"""`backend`, `flatten`, `seed`, the formats and the like."""


class RuleOptimizer(Optimizer):
    """An optimizer for one rule. A subclass names it as `rule`, and gets its keywords."""

    rule: ClassVar[Rule]
    _shared_defaults: ClassVar[dict[str, Any]] = {}
    _about_arguments = "It takes its rule's keywords, and then those of `symstep.Optimizer`."

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        if "rule" not in vars(cls):
            return
        leading = [Parameter(name, Parameter.POSITIONAL_OR_KEYWORD) for name in ("self", "params")]
        common = [p.replace(default=cls._shared_defaults.get(p.name, p.default)) for p in _SHARED]
        signature = Signature([*leading, *cls._parameters(), *common])

        def __init__(self: RuleOptimizer, *args: Any, **keywords: Any) -> None:
            try:
                bound = signature.bind(self, *args, **keywords)
            except TypeError as error:
                raise TypeError(f"{cls.__name__}() {error}") from None
            self._passed = set(bound.arguments)
            bound.apply_defaults()
            values = without_configs(bound.arguments)
            params, _ = values.pop("params"), values.pop("self")
            shared = {parameter.name: values.pop(parameter.name) for parameter in _SHARED}
            self._build(params, values, shared)

        __init__.__signature__ = signature  # type: ignore[attr-defined]
        cls.__init__ = __init__  # type: ignore[method-assign]
        about = inspect.cleandoc(cls.__doc__ or cls.rule.__doc__ or "")
        cls.__doc__ = f"{about}\n\n{cls._about_arguments}"

    def __init__(self, params: ParamsT, *args: Any, **keywords: Any) -> None:
        raise TypeError(f"{type(self).__name__} names no rule.")

    @classmethod
    def _parameters(cls) -> list[Parameter]:
        kind = Parameter.POSITIONAL_OR_KEYWORD
        return [Parameter(k.name, kind, default=k.default) for k in cls.rule.settable.values()]

    def _build(self, params: ParamsT, values: dict[str, Any], shared: dict[str, Any]) -> None:
        Optimizer.__init__(self, params, self.rule, **shared, **values)
