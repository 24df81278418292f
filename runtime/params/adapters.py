"""Adapters show each kind of parameter to the kernels as one real, dense `torch.Tensor`."""

import sys
from collections.abc import Hashable
from typing import Any

import torch
from torch import Tensor

from symstep.rules.language.trace import Shape
from symstep.runtime.internals import shard_of

Axes = tuple[int, ...]


class Adapter:
    """For a parameter that kernels can step as it is. `local` is the tensor that they step.

    In the methods, `axes` are those of the parameter that a tensor of state has too.
    """

    kind: Hashable = None
    """Tensors of one batch agree on it."""
    sharded: Axes = ()

    def __init__(self, param: Tensor, local: Tensor | None = None) -> None:
        self.param = param
        self.local = param if local is None else local
        self.shape: Shape = tuple(self.local.shape)
        """Of the whole tensor."""
        self.offsets: Shape = (0,) * len(self.shape)

    @staticmethod
    def local_gradients(grads: list[Any], adapters: list[Any]) -> list[Any]:
        """The gradients as the kernels read them. It takes a whole batch, to be quick."""
        return grads

    def local_shape(self, shape: Shape, axes: Axes) -> Shape:
        return tuple(self.local.shape[a] if a in axes else n for a, n in enumerate(shape))

    def whole_shape(self, state: Tensor) -> Shape:
        return tuple(state.shape)

    def is_exposed(self, state: Tensor, axes: Axes) -> bool:
        """Whether state has the form that `expose` gives it."""
        return not (state.is_complex() or is_dtensor(state))

    def expose(self, local: Tensor, shape: Shape, axes: Axes) -> Tensor:
        """State as `optimizer.state` shows it."""
        return local

    def localise(self, state: Tensor, axes: Axes) -> Tensor:
        """This adapter's part of state in any form. That of exposed state is an alias."""
        return state.full_tensor() if is_dtensor(state) else state  # type: ignore[attr-defined]


class ComplexAdapter(Adapter):
    """For a complex parameter. As in torch, each number is two reals along a last axis."""

    kind = "complex"

    def __init__(self, param: Tensor) -> None:
        super().__init__(param, torch.view_as_real(param.detach()))

    @staticmethod
    def local_gradients(grads: list[Any], adapters: list[Any]) -> list[Any]:
        return [g if g is None else as_real(g.to_dense()) for g in grads]

    def whole_shape(self, state: Tensor) -> Shape:
        return (*state.shape, 2) if state.is_complex() else tuple(state.shape)

    def is_exposed(self, state: Tensor, axes: Axes) -> bool:
        return not state.is_conj()

    def expose(self, local: Tensor, shape: Shape, axes: Axes) -> Tensor:
        is_pairs = len(axes) == len(self.shape) and local.dtype is self.local.dtype
        return torch.view_as_complex(local) if is_pairs and shape == self.shape else local

    def localise(self, state: Tensor, axes: Axes) -> Tensor:
        return as_real(state)


def as_real(tensor: Tensor) -> Tensor:
    return torch.view_as_real(tensor.detach().resolve_conj()) if tensor.is_complex() else tensor


def bits_of(tensor: Tensor) -> Tensor:
    """As integers, for which NaN equals itself."""
    real = as_real(tensor).detach().resolve_neg()
    return real.view({1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}[real.itemsize])


def local_of(tensor: Any) -> Tensor:
    """This rank's shard of a DTensor, and any other tensor itself."""
    return shard_of(tensor) if is_dtensor(tensor) else tensor


def is_dtensor(tensor: Any) -> bool:
    """The module is slow to import, and there is no DTensor until someone has."""
    module = sys.modules.get("torch.distributed.tensor")
    return module is not None and isinstance(tensor, module.DTensor)
