"""Derive a rule from another: `Rule.replace` and `Rule.subs`."""
