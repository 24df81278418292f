"""Strings and numbers as they stand in an exported file."""

import math


def quoted(text: str) -> str:
    """Any text as a string literal on one line."""
    literal = ascii(text)
    return literal if '"' in literal else f'"{literal[1:-1]}"'


def number(value: float) -> str:
    """A negative one needs parentheses as an operand."""
    if not math.isfinite(value):
        return repr(value).replace("inf", "torch.inf").replace("nan", "torch.nan")
    return (
        repr(value) if repr(value) == "-0.0" or abs(value) > 255 else repr(value).removesuffix(".0")
    )
