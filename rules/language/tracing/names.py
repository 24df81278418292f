"""What the symbols of a trace are called."""

from collections.abc import Collection
from itertools import count


def unused_name(name: str, taken: Collection[str]) -> str:
    candidates = (name if n == 1 else f"{name}_{n}" for n in count(1))
    return next(candidate for candidate in candidates if candidate not in taken)


def member_name(keyword: str, position: int) -> str:
    """`betas` holds `beta1` and `beta2`."""
    return f"{keyword.removesuffix('s') if len(keyword) > 3 else keyword}{position + 1}"
