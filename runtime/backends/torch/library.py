"""All that a rule written in plain torch needs. An exported file copies the parts that it uses."""

import zlib
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

Axes = int | tuple[int, ...] | None


class Slot(NamedTuple):
    """One entry of a parameter's state. With no shape it is one float64."""

    shape: Sequence[int] | None = None
    start: float = 0.0


def reduced(shape: Sequence[int], axes: Iterable[int]) -> tuple[int, ...]:
    """The shape that a reduction over some axes leaves."""
    axes = {axis % len(shape) for axis in axes}
    return tuple(1 if axis in axes else size for axis, size in enumerate(shape))


def scalar(x: Any) -> Tensor:
    """Scalars are float64: in float32, `1 - 0.9999` is wrong in its fourth digit."""
    if isinstance(x, Tensor):
        return x.double().reshape(())
    return torch.tensor(x, dtype=torch.float64, device="cpu")


def widened(x: Tensor) -> Tensor:
    return x if x.dtype == torch.float64 else x.float()


def total(x: Tensor, axes: Axes = None) -> Tensor:
    return x.sum(dtype=torch.float64) if axes is None else x.sum(axes, keepdim=True)


def total_square(x: Tensor) -> Tensor:
    return x.double().square().sum()


def mean(x: Tensor, axes: Axes = None) -> Tensor:
    return x.mean(dtype=torch.float64) if axes is None else x.mean(axes, keepdim=True)


def norm(x: Tensor, axes: Axes = None) -> Tensor:
    return (total_square(x) if axes is None else x.square().sum(axes, keepdim=True)).sqrt()


def rms(x: Tensor, axes: Axes = None) -> Tensor:
    return mean((x.double() if axes is None else x).square(), axes).sqrt()


def amax(x: Tensor, axes: Axes = None) -> Tensor:
    return x.amax().double() if axes is None else x.amax(axes, keepdim=True)


def sign(x: Tensor) -> Tensor:
    """Unlike `torch.sign`, it passes NaN on."""
    return torch.where(x.isnan(), x, x.sign())


def matmul(a: Tensor, b: Tensor, c: Any = None, alpha: float = 1, beta: float = 1) -> Tensor:
    """`a @ b`, or `alpha * a @ b + beta * c` rounded once."""
    if c is not None and c.ndim > 2:
        flat = (x.flatten(0, -3) for x in (c, a, b))
        return torch.baddbmm(*flat, alpha=alpha, beta=beta).view(c.shape)
    return a @ b if c is None else torch.addmm(c, a, b, alpha=alpha, beta=beta)


def call(
    function: Callable[..., Any], w: Tensor, shapes: list[Any], *args: Tensor, needed: Any = True
) -> list[Tensor]:
    """The results of a function, or zeros on a step that will not use them."""
    if not needed:
        return [w.new_zeros(shape) for shape in shapes]
    args = tuple(x.to(w.dtype) if x.ndim and x.is_floating_point() else x for x in args)
    results = function(*(x.to(w.device, copy=True) for x in args))
    return as_results(results, shapes, w.dtype, w.device)


def as_results(results: Any, shapes: list[Any], floats: Any, device: Any) -> list[Tensor]:
    """What a function returned, as a list. Only floats change their type."""
    results = results if isinstance(results, tuple | list) else [results]
    for other in (x for x in results if not isinstance(x, Tensor)):
        raise ValueError(f"It returns `{type(other).__name__}`, not a tensor.")
    if (found := [list(x.shape) for x in results]) != (declared := list(map(list, shapes))):
        raise ValueError(f"It returns the shapes {found}, not {declared}.")
    return [x.to(device, floats if x.is_floating_point() else x.dtype) for x in results]


def as_numbers(x: Tensor, dtype: Any) -> Tensor:
    """A function's result in the type of the arithmetic, which must be able to hold it."""
    way_out = "Pass it straight to the `call` that uses it"
    if x.is_complex():
        raise ValueError(f"Its result is complex. {way_out}, or return real parts.")
    numbers = x.to(dtype)
    if x.dtype in (torch.int32, torch.int64) and not x.is_meta:
        try:
            is_exact = torch.equal(numbers.to(x.dtype), x)
        except RuntimeError:  # Under `vmap` the values are out of reach.
            is_exact = True
        require(is_exact, f"Its result has an integer that {dtype} would round. {way_out}.")
    return numbers


def positions(w: Tensor) -> Tensor:
    return torch.arange(w.numel(), device=w.device).view(w.shape)


def seed_of(seed: int, position: int) -> int:
    """What sets one parameter's noise apart from the others'."""
    return zlib.crc32(f"{seed} {position}".encode()) - 2**31


def require(condition: Any, problem: str) -> None:
    if not condition:
        raise ValueError(problem)


def completed(state: Mapping[str, Any], layout: Mapping[str, Slot], w: Tensor) -> dict[str, Any]:
    """The state with every entry of the layout, each in its own shape and type."""
    result = dict(state)
    for key, (shape, start) in layout.items():
        value = state.get(key)
        if value is None:  # State that comes without its flag, as from torch, has started.
            has_started = state.get(key.removesuffix("_initialized")) is not None
            value = 1.0 if has_started else start
        if not isinstance(value, Tensor) or (shape is None and value.numel() == 1):
            value = scalar(value)
        if value.ndim and (shape is None or value.shape != shape):
            problem = f"has the shape {list(value.shape)}, but the rule needs {list(shape or ())}"
            raise ValueError(f"The state `{key}` {problem}.")
        result[key] = value if shape is None else value.to(w).expand(shape).contiguous()
    return result


def stored(state: Mapping[str, Any], layout: Mapping[str, Slot], w: Tensor) -> dict[str, Any]:
    """Copies of the new state, which may be the weight or the gradient itself."""
    return dict(state) | {
        key: (state[key] if shape is None else state[key].to(w).expand(shape)).clone()
        for key, (shape, _) in layout.items()
    }


def share(keys: Iterable[str], source: Mapping[str, Any], targets: Iterable[Any]) -> None:
    """Each parameter keeps a copy of model-wide state, which moves on even while it rests."""
    for target in targets:
        target.update({key: source[key].clone() for key in keys if key in source})


def together(runs: Sequence[Any]) -> list[Any]:
    """Run generators in step, and return their results.

    Each yields a name, a function and its share of a reduction over the model, and is sent the
    function of all shares.
    """
    results, answer = list(runs), None
    waiting = {n: run for n, run in enumerate(runs) if not isinstance(run, Tensor)}
    while waiting:
        asked = []
        for n, run in list(waiting.items()):
            try:
                asked.append(run.send(answer))
            except StopIteration as stop:
                results[n] = stop.value
                del waiting[n]
        if asked:
            names, folds, shares = zip(*asked, strict=True)
            agree = names == names[:1] * len(runs)
            require(agree, "All parameters must take the same model reductions, in one order.")
            answer = folds[0](torch.cat([x.to(shares[0].device).flatten() for x in shares]))
    return results
