"""Settings that are given once for several rules."""

from collections.abc import Mapping, Sequence
from typing import Any

from symstep.rules.language import Rule
from symstep.rules.language.errors import suggestion
from symstep.rules.language.rule import require_rule


def share_out(settings: Mapping[str, Any], rules: Sequence[Rule]) -> list[dict[str, Any]]:
    """For each rule, the settings that it has a keyword for. Each must go to some rule."""
    known = {name for rule in rules for name in require_rule(rule).settable}
    for name in sorted(settings.keys() - known):
        raise TypeError(f"None of the rules has a keyword `{name}`.{suggestion(name, known)}")
    return [{k: v for k, v in settings.items() if k in rule.settable} for rule in rules]
