"""How a streaming stage sees a tensor: as a few dimensions, cut into tiles."""

from collections.abc import Iterable
from itertools import groupby
from math import prod
from typing import NamedTuple

from .ir import Domain, Scope
from .signature import LARGE, KernelSignature, Rows, size_class

Axes = tuple[int, ...]


class Tiling(NamedTuple):
    dims: tuple[Axes | None, ...]
    """The parameter's axes that each dimension merges, outermost first. None is all the others."""
    classes: tuple[int, ...]
    rows: Rows | None = None
    """If set, the first dimension runs over a sparse gradient's rows."""
    has_quant_blocks: bool = False
    """If set, it has rows and columns, and the stage works on groups of columns."""

    def sizes(self, shape: tuple[int, ...]) -> list[int]:
        others = shape[len(self.dims) - 1 :]
        return [prod(others if axes is None else (shape[a] for a in axes)) for axes in self.dims]

    def tile(self, widest: int, most: int) -> tuple[int, ...]:
        """A tile's extent along each dimension, with at most `most` elements in all."""
        if self == FLAT:
            return (most,)
        extents: list[int] = []
        for dim, size in reversed(list(enumerate(self.classes))):
            wanted = size if dim and size < LARGE else widest
            extents.insert(0, min(wanted, most // prod(extents)))
        return tuple(extents)

    @property
    def keeps_rows_whole(self) -> bool:
        """Whether a stage on this tiling could also work on groups along each row."""
        return len(self.dims) == 1 or (len(self.dims) == 2 and self.dims[0] == (0,))

    def span(self, domain: Domain) -> list[int]:
        """The dimensions that an array varies along."""
        return [
            dim
            for dim, axes in enumerate(self.dims)
            if domain.scope is Scope.ELEMENT or set(axes or ()) <= set(domain.extent)
        ]


FLAT = Tiling((None,), (LARGE,))
"""Every element in memory order, whatever the shape."""


def tiling_for(
    domain: Domain,
    others: Iterable[Domain],
    signature: KernelSignature,
    has_quant_blocks: bool = False,
) -> Tiling:
    """The fewest dimensions in which the stage's own arrays and the other ones can be addressed."""
    coarser = [other.extent for other in others if other != domain]
    axes = [a for a in signature.order if signature.shape[a] != 1 or a in signature.sharded]
    if signature.rows:
        dims = [signature.order[: signature.sparse_dims], signature.order[signature.sparse_dims :]]
    elif domain.scope is Scope.ELEMENT and not coarser:
        return (
            Tiling(((0,), None), (LARGE, LARGE), has_quant_blocks=True)
            if has_quant_blocks
            else FLAT
        )
    else:
        axes = [axis for axis in axes if domain.scope is Scope.ELEMENT or axis in domain.extent]
        coarser += [(0,)] * has_quant_blocks
        runs = groupby(axes, lambda axis: [axis in extent for extent in coarser])
        dims = [tuple(run) for _, run in runs] or [()]
    classes = (size_class(prod(signature.shape[axis] for axis in dim)) for dim in dims)
    return Tiling(tuple(dims), tuple(classes), signature.rows, has_quant_blocks)
