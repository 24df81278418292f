"""The settings that the tools run a rule with."""

from collections.abc import Mapping, Sequence
from typing import Any

from symstep.rules.language import Rule
from symstep.rules.language.errors import suggestion
from symstep.rules.language.rule import require_rule


def stand_ins(rule: Rule) -> dict[str, float]:
    """For each keyword, a number that it may have: 1, or else one from within its range."""
    ranges = {name: keyword.allowed for name, keyword in rule.keywords.items()}
    return {
        name: 1.0 if not r or 1 in r else (r.low + min(r.high, r.low + 2)) / 2
        for name, r in ranges.items()
    }


def share_out(settings: Mapping[str, Any], rules: Sequence[Rule]) -> list[dict[str, Any]]:
    """For each rule, the settings that it has a keyword for. Each must go to some rule."""
    known = {name for rule in rules for name in require_rule(rule).settable}
    for name in sorted(settings.keys() - known):
        raise TypeError(f"None of the rules has a keyword `{name}`.{suggestion(name, known)}")
    return [{k: v for k, v in settings.items() if k in rule.settable} for rule in rules]
