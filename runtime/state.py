"""Keep `optimizer.state` in the form that the kernels need."""

from collections.abc import Mapping, MutableMapping, Sequence
from math import prod
from numbers import Real
from typing import Any, NamedTuple

import torch
from torch import Tensor

from symstep.codegen.ir import Scope
from symstep.codegen.program import StateSpec

from . import flat, layout
from .members import Member, scalar_device

Entry = dict[str, Any]
State = MutableMapping[Tensor, Entry]


class _Pending(NamedTuple):
    entry: Entry
    key: str
    request: flat.Request
    content: Any


def conformed(
    members: Sequence[Member],
    state: Mapping[Tensor, Entry],
    last_seen: Mapping[Tensor, Entry],
    copy: bool = False,
) -> dict[Tensor, Entry]:
    """A complete entry for each member, made without changing anything that exists.

    Tensors that already fit are kept where they are, unless `copy` is set. The others are converted
    into flat buffers, and missing ones start afresh there.
    """
    entries: dict[Tensor, Entry] = {}
    elements: list[_Pending] = []
    scalars: list[_Pending] = []
    model_wide = _model_wide(members, state)
    for member in members:
        specs = member.program.state
        found = dict(state.get(member.param) or {})
        shared = model_wide[member.trace.name]
        found |= {key: value.clone() for key, value in shared.items() if found.get(key) is None}
        _settle_flags(found, specs, last_seen.get(member.param, {}))
        entries[member.param] = entry = {spec.key: None for spec in specs} | found
        for spec in specs:
            value, request = entry[spec.key], _request(spec, member)
            if value is None:
                value = float(spec.initial) if _is_constant(spec.initial) else 0.0
            elif not copy and spec.domain.is_array and getattr(value, "ndim", None) == 0:
                value = value.expand(request.shape) if request.shape else value
            _check_fits(value, spec, request, member)
            if copy or not _is_usable(value, request):
                pending = elements if spec.domain.is_array else scalars
                pending.append(_Pending(entry, spec.key, request, value))
    for pending, alignment in ((elements, flat.STATE_ALIGNMENT), (scalars, 8)):
        pending.sort(key=lambda item: item.key)
        for position, tensor in flat.allocate([item.request for item in pending], alignment):
            entry, key, _, content = pending[position]
            if isinstance(content, Tensor):
                tensor.copy_(content.detach().reshape(tensor.shape))
            elif content:
                tensor.fill_(content)
            entry[key] = tensor
    return entries


def _is_constant(initial: Any) -> bool:
    return isinstance(initial, float) or initial.is_number


def _model_wide(members: Sequence[Member], state: Mapping[Tensor, Entry]) -> dict[str, Entry]:
    """For each rule, the model-wide state that a parameter joining late must take over."""
    shared: dict[str, Entry] = {}
    for member in members:
        values = shared.setdefault(member.trace.name, {})
        entry = state.get(member.param) or {}
        for spec in member.program.state:
            if spec.scope is Scope.MODEL and isinstance(entry.get(spec.key), Tensor):
                values.setdefault(spec.key, entry[spec.key])
    return shared


def marks(entry: Entry) -> Entry:
    """What tells later whether an entry's tensors were replaced or written from outside."""
    return {key: (value, value._version) for key, value in entry.items() if _has_version(value)}


def _has_version(value: Any) -> bool:
    return isinstance(value, Tensor) and not value.is_inference()


def _settle_flags(entry: Entry, specs: Sequence[StateSpec], last_seen: Entry) -> None:
    """State that is missing starts afresh, and state that came from outside has started."""

    def is_untouched(key: str) -> bool:
        seen, version = last_seen.get(key, (None, None))
        return entry[key] is seen and seen._version == version

    for spec in specs:
        if spec.flag and entry.get(spec.key) is None:
            entry[spec.flag] = 0.0
        elif spec.flag and (
            entry.get(spec.flag) is None or (is_untouched(spec.flag) and not is_untouched(spec.key))
        ):
            entry[spec.flag] = 1.0


def _request(spec: StateSpec, member: Member) -> flat.Request:
    param, dtype = member.param, getattr(torch, spec.dtype)
    if not spec.domain.is_array:
        return flat.Request((), (), dtype, scalar_device(param), 8)
    if spec.scope is Scope.ELEMENT:
        return flat.Request.like(param, dtype)
    shape = spec.domain.shape_for(param.shape)
    order = member.storage.order if spec.scope is Scope.AXIS else range(len(shape))
    strides = layout.strides_for(shape, order)
    return flat.Request(shape, strides, dtype, param.device, prod(shape) * dtype.itemsize)


def _check_fits(value: Any, spec: StateSpec, request: flat.Request, member: Member) -> None:
    if isinstance(value, Real):
        return
    if not isinstance(value, Tensor) or value.is_complex() or value.is_meta:
        raise ValueError(f"The state `{spec.key}` of {member.label()} is not a tensor of reals.")
    shape = request.shape
    if value.shape != shape and (shape or value.numel() != 1):
        raise ValueError(
            f"The state `{spec.key}` of {member.label()} has the shape {list(value.shape)}, but "
            f"rule {member.trace.name!r} needs {list(shape)}."
        )


def _is_usable(value: Any, request: flat.Request) -> bool:
    return (
        isinstance(value, Tensor)
        and (value.dtype, value.device, value.shape)
        == (request.dtype, request.device, request.shape)
        and not (layout.why_unsupported(value) or value.is_inference())
        and layout.has_strides(value, request.strides)
    )
