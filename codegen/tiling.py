"""How a streaming stage sees a tensor: as a few dimensions, cut into tiles."""

from collections.abc import Iterable
from itertools import groupby
from math import prod
from typing import NamedTuple

from .ir import Domain, Scope
from .signature import LARGE, KernelSignature, Rows, size_class

Axes = tuple[int, ...]


class Tiling(NamedTuple):
    """A tensor's axes, merged into the dimensions that a stage loops over."""

    dims: tuple[Axes | None, ...]
    """The parameter's axes that each dimension merges, outermost first. None is all the others."""
    classes: tuple[int, ...]
    """The `size_class` of each dimension."""
    rows: Rows | None = None
    """If set, the first dimension runs over a sparse gradient's rows."""
    has_quant_blocks: bool = False
    """If set, it has two dimensions, and the stage works on quantisation blocks of each row."""

    def sizes(self, shape: tuple[int, ...]) -> list[int]:
        others = shape[len(self.dims) - 1 :]
        return [prod(others if axes is None else (shape[a] for a in axes)) for axes in self.dims]

    def tile(self, widest: int, most: int) -> tuple[int, ...]:
        """A tile's extent along each dimension, with at most `most` elements in all."""
        extents: list[int] = []
        for dim, size in reversed(list(enumerate(self.classes))):
            wanted = size if dim and size < LARGE else widest
            extents.insert(0, min(wanted, most // prod(extents)))
        return tuple(extents)

    @property
    def keeps_rows_whole(self) -> bool:
        """Whether a stage on this tiling could also work on quantisation blocks along each row."""
        return len(self.dims) == 1 or (len(self.dims) == 2 and self.dims[0] == (0,))

    def span(self, domain: Domain) -> list[int]:
        """The dimensions that an array varies along."""
        return [
            dim
            for dim, axes in enumerate(self.dims)
            if domain.scope is Scope.ELEMENT or set(axes or ()) <= set(domain.extent)
        ]

    def folded(self, domain: Domain) -> tuple[int, ...]:
        """The dimensions that a reduction to such an array runs along."""
        return tuple(dim for dim in range(len(self.dims)) if dim not in self.span(domain))


FLAT = Tiling((None,), (LARGE,))
"""Every element in memory order, whatever the shape."""
_QUANTISED_ROWS = Tiling(((0,), None), (LARGE, LARGE), has_quant_blocks=True)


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
        return _QUANTISED_ROWS if has_quant_blocks else FLAT
    else:
        axes = [axis for axis in axes if domain.scope is Scope.ELEMENT or axis in domain.extent]
        coarser += [(0,)] * has_quant_blocks
        runs = groupby(axes, lambda axis: [axis in extent for extent in coarser])
        dims = [tuple(run) for _, run in runs] or [()]
    classes = (size_class(prod(signature.shape[axis] for axis in dim)) for dim in dims)
    return Tiling(tuple(dims), tuple(classes), signature.rows, has_quant_blocks)
