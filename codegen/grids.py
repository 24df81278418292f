"""How a streaming stage sees a tensor: as a few dimensions, cut into tiles."""

from collections.abc import Iterable
from itertools import groupby
from math import prod
from typing import NamedTuple

from .ir import Domain, Scope
from .storage import LARGE, Rows, Storage, size_class

Axes = tuple[int, ...]


class Grid(NamedTuple):
    dims: tuple[Axes | None, ...]
    """The parameter's axes that each dimension merges, outermost first. None is all of them."""
    classes: tuple[int, ...]
    rows: Rows | None = None
    """If set, the first dimension runs over a sparse gradient's rows."""

    def sizes(self, shape: tuple[int, ...]) -> list[int]:
        return [prod(shape if axes is None else (shape[a] for a in axes)) for axes in self.dims]

    def tile(self, widest: int, most: int) -> tuple[int, ...]:
        """A tile's extent along each dimension, with at most `most` elements in all."""
        if self == FLAT:
            return (most,)
        extents: list[int] = []
        for dim, size in reversed(list(enumerate(self.classes))):
            wanted = size if dim and size < LARGE else widest
            extents.insert(0, min(wanted, most // prod(extents)))
        return tuple(extents)

    def span(self, domain: Domain) -> list[int]:
        """The dimensions that an array varies along."""
        return [
            dim
            for dim, axes in enumerate(self.dims)
            if domain.scope is Scope.ELEMENT or set(axes or ()) <= set(domain.extent)
        ]


FLAT = Grid((None,), (LARGE,))
"""Every element in memory order, whatever the shape."""


def grid_for(domain: Domain, others: Iterable[Domain], storage: Storage) -> Grid:
    """The fewest dimensions in which the stage's own arrays and the other ones can be addressed."""
    coarser = [other.extent for other in others if other != domain]
    axes = [axis for axis in storage.order if storage.shape[axis] != 1]
    if storage.rows:
        dims = [storage.order[: storage.sparse_dims], storage.order[storage.sparse_dims :]]
    elif domain.scope is Scope.ELEMENT and not coarser:
        return FLAT
    else:
        axes = [axis for axis in axes if domain.scope is Scope.ELEMENT or axis in domain.extent]
        runs = groupby(axes, lambda axis: [axis in extent for extent in coarser])
        dims = [tuple(run) for _, run in runs] or [()]
    classes = (size_class(prod(storage.shape[axis] for axis in dim)) for dim in dims)
    return Grid(tuple(dims), tuple(classes), storage.rows)
