"""How symbols and state are named, so that no two in a trace clash."""

from collections.abc import Collection
from dataclasses import dataclass
from itertools import count


@dataclass(frozen=True, eq=False)
class Names:
    """The namespace of one rule among several that are traced together."""

    prefix: str
    """Put before a name that an inner rule has taken."""


Key = tuple[Names, str]
"""A name on `s`, and whose it is."""


def unclaimed(name: str, prefix: str, taken: Collection[str]) -> str:
    """The name, with the prefix in front as often as it takes to be new."""
    while name in taken:
        name = prefix + name
    return name


def unused_name(name: str, taken: Collection[str]) -> str:
    """The first of `x`, `x_2`, `x_3` and so on that is not taken."""
    candidates = (name if n == 1 else f"{name}_{n}" for n in count(1))
    return next(candidate for candidate in candidates if candidate not in taken)


def member_name(keyword: str, position: int) -> str:
    """The name of one member of a tuple: `betas` holds `beta1` and `beta2`."""
    return f"{keyword.removesuffix('s') if len(keyword) > 3 else keyword}{position + 1}"
