"""The language's linear algebra, in torch. An exported file copies the parts that it uses.

Each function takes any number of leading axes, and none raises because of the values that it gets:
a matrix with a NaN or an infinity decomposes into NaNs.
"""

from collections.abc import Callable, Sequence
from math import prod
from typing import Any

import torch
from torch import Tensor


def eye(like: Tensor, n: int) -> Tensor:
    return torch.eye(n, dtype=like.dtype, device=like.device).expand(*like.shape, n, n)


def zeros(like: Tensor, to: Sequence[int]) -> Tensor:
    return like.new_zeros((*like.shape, *to))


def counting(like: Tensor, to: Sequence[int]) -> Tensor:
    return torch.arange(prod(to), device=like.device).view(to).expand((*like.shape, *to))


def trace(x: Tensor, keeps: bool) -> Tensor:
    total = x.diagonal(0, -2, -1).sum(-1)
    return total[..., None, None] if keeps else total


def diag(x: Tensor, embeds: bool) -> Tensor:
    return torch.diag_embed(x) if embeds else x.diagonal(0, -2, -1)


def triu(x: Tensor, diagonal: int) -> Tensor:
    return x.triu(diagonal)


def whole_power(x: Tensor, power: int) -> Tensor:
    return torch.linalg.matrix_power(x, power)


def _leading(x: Tensor, like: Tensor) -> Tensor:
    """With its axes as the first of another's, so that one number for each parameter broadcasts."""
    return x.reshape((*x.shape, *[1] * (like.ndim - x.ndim)))


def _largest(x: Tensor) -> Tensor:
    """The largest magnitude in each matrix, which may be empty."""
    magnitudes = torch.nn.functional.pad(x.detach().abs().flatten(-2), (0, 1))
    return magnitudes.amax(-1)[..., None, None]


def _decomposed(function: Callable[[Tensor], Any], x: Tensor, degrees: Sequence[int]) -> Any:
    """Scaled by a power of two, so exactly. `degrees` says which results grow with `x`."""
    largest = _largest(x)
    is_finite = largest.isfinite()
    exponent = torch.where(is_finite & (largest > 0), largest, 1).log2().floor()
    scale = exponent.exp2().clamp(torch.finfo(x.dtype).tiny, 1 / torch.finfo(x.dtype).tiny)
    results = []
    for y, degree in zip(function(torch.where(is_finite, x / scale, 0)), degrees, strict=True):
        factor = torch.where(is_finite, scale**degree, torch.nan)
        results.append(y * (factor if y.ndim == x.ndim else factor[..., 0]))
    return results


def _in_float64(x: Tensor) -> Tensor:
    """In float32, the iterations for eigenvalues can fail to converge. MPS has no float64."""
    return x.cpu().double() if x.is_mps else x.double()


def eigh(x: Tensor) -> list[Tensor]:
    return [y.to(x) for y in _decomposed(torch.linalg.eigh, _in_float64(x), (1, 0))]


def qr(x: Tensor) -> list[Tensor]:
    return list(_decomposed(torch.linalg.qr, x, (0, 1)))


def svd(x: Tensor) -> list[Tensor]:
    found = _decomposed(lambda y: torch.linalg.svd(y, False), _in_float64(x), (0, 1, 0))
    return [y.to(x) for y in found]


def spectrum(x: Tensor, power: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The eigenvalues, those that are raised to the power in their place, and the eigenvectors."""
    wide = _in_float64(x)
    is_symmetric = _largest(wide - wide.mT) <= _largest(wide) / 16  # bfloat16 rounds by less.
    values, vectors = eigh(torch.where(is_symmetric, wide / 2 + wide.mT / 2, torch.nan))
    power = _leading(power.to(values), values)
    noise = torch.finfo(x.dtype).eps * _largest(values[..., None])[..., 0]
    least = torch.where(power < 0, noise, 0)
    is_lost = torch.where(power == power.round(), values.abs(), values) < least
    return values, torch.where(is_lost, least, values), vectors


def raised(bases: Tensor, power: Tensor) -> Tensor:
    power = _leading(power.to(bases), bases)
    return torch.where((bases == 0) & (power < 0), 0, bases**power)


def matrix_power(x: Tensor, power: Tensor) -> Tensor:
    _, bases, vectors = spectrum(x, power)
    return ((vectors * raised(bases, power)[..., None, :]) @ vectors.mT).to(x)


def solve_triangular(a: Tensor, b: Tensor, upper: bool, left: bool) -> Tensor:
    return torch.linalg.solve_triangular(a, b, upper=upper, left=left)


def permute(x: Tensor, axes: Sequence[int]) -> Tensor:
    return x.permute([*range(x.ndim - len(axes)), *axes])


def concat(*parts: Tensor, axis: int) -> Tensor:
    return torch.cat(parts, axis)


def topk(x: Tensor, k: int, axis: int) -> list[Tensor]:
    """`torch.topk` would break ties differently from run to run. NaN counts as the largest."""
    return [y.narrow(axis, 0, k) for y in x.sort(dim=axis, descending=True, stable=True)]


def _checked(indices: Tensor, size: int) -> tuple[Tensor, Tensor]:
    is_valid = (indices >= 0) & (indices < size) & (indices % 1 == 0)
    return torch.where(is_valid, indices, 0).long(), is_valid


def gather(x: Tensor, indices: Tensor, axis: int) -> Tensor:
    indices, is_valid = _checked(indices, x.shape[axis])
    return torch.where(is_valid, x.take_along_dim(indices, axis), torch.nan)


def scatter(values: Tensor, indices: Tensor, size: int, axis: int) -> Tensor:
    """Each place finds the last value that is meant for it, as racing writes would not repeat."""
    alike = torch.broadcast_tensors(_leading(values, indices), indices)
    values, indices = (x.movedim(axis, -1) for x in alike)
    indices, is_valid = _checked(indices, size)
    order = torch.arange(1, indices.shape[-1] + 1, device=indices.device).expand_as(indices)
    sources = indices.new_zeros(*indices.shape[:-1], size + 1)
    sources = sources.scatter_reduce(-1, indices, order, "amax")[..., :size]
    result = torch.nn.functional.pad(values, (1, 0)).gather(-1, sources)
    return torch.where(is_valid.all(-1, keepdim=True), result, torch.nan).movedim(-1, axis)


def quantile(x: Tensor, q: Tensor, axis: int | None, rank: int = 0) -> Tensor:
    """`torch.quantile` refuses large tensors. With no axis it is over the last `rank` axes."""
    lines = x[..., None].flatten(-rank - 1) if axis is None else x.movedim(axis, -1)
    lines, count = lines.sort().values, lines.shape[-1]
    lines = lines if count else lines.new_full((*lines.shape[:-1], 1), torch.nan)
    q = _leading(q, lines)
    is_valid = (q >= 0) & (q <= 1) & ~lines[..., -1:].isnan()
    place = torch.where(is_valid, q, 0) * max(0, count - 1)
    low, high = (lines.gather(-1, y.long()) for y in (place.floor(), place.ceil()))
    between = torch.where(low == high, low, low.lerp(high, place.frac().to(x.dtype)))
    result = torch.where(is_valid, between, torch.nan)
    return result[..., 0] if axis is None else result.movedim(-1, axis)


def sliced(x: Tensor, index: Sequence[Any]) -> Tensor:
    """An entry is an int, None for a new axis, or the start, stop and step of a range."""
    entries, backwards = list(index), []
    for n, entry in enumerate(index):
        if isinstance(entry, tuple):
            taken = range(*entry)[:: 1 if entry[2] > 0 else -1]
            entries[n] = slice(taken[0], taken[-1] + 1, taken.step) if taken else slice(0)
            backwards += [-sum(type(e) is not int for e in index[n:])] * (entry[2] < 0)
    result = x[(..., *entries)]
    return result.flip(backwards) if backwards else result
