"""Keep `optimizer.state` in the form that the kernels need."""

from collections.abc import Mapping, MutableMapping, Sequence
from dataclasses import replace
from math import prod
from numbers import Real
from typing import Any, NamedTuple

import torch
from torch import Tensor

from symstep.codegen.formats.base import Encoding, Part
from symstep.codegen.formats.floats import Floats
from symstep.codegen.formats.split import RESIDUAL_KEYS
from symstep.codegen.ir import QUANT_BLOCK, DType, Scope, Space
from symstep.codegen.state import StateSpec
from symstep.rules.language.trace import STEP_KEY, Shape
from symstep.runtime.internals import version_of
from symstep.runtime.params import flat, layout
from symstep.runtime.params.adapters import Axes, is_dtensor, local_of
from symstep.runtime.params.bind import BoundParam, scalar_device

from .convert import found_in, recode

ParamState = dict[str, Any]
State = MutableMapping[Tensor, ParamState]

_FLOAT64 = Floats(DType.F64)


class _Form(NamedTuple):
    """One tensor of state."""

    key: str
    shape: Shape
    axes: Axes | None
    """Those that it shares with the parameter. None for a scalar, which is always plain."""


class _Move(NamedTuple):
    """State on its way into a flat buffer."""

    bound: BoundParam
    entry: ParamState
    spec: StateSpec
    source: Encoding
    content: list[Tensor] | float


def complete_entries(
    bound_params: Sequence[BoundParam],
    state: Mapping[Tensor, ParamState],
    last_seen: Mapping[Tensor, ParamState],
    copy: bool = False,
) -> dict[Tensor, ParamState]:
    """A complete entry for each bound parameter, made without changing anything that exists.

    Tensors that already fit are kept where they are, unless `copy` is set. The others are converted
    into flat buffers, and missing ones start afresh there.
    """
    entries: dict[Tensor, ParamState] = {}
    moves: list[_Move] = []
    model_wide = _model_wide(bound_params, state)
    for bound in bound_params:
        specs = bound.program.state
        found = dict(state.get(bound.param) or {})
        shared = model_wide[bound.trace.name]
        found |= {key: value.clone() for key, value in shared.items() if found.get(key) is None}
        _settle_flags(found, specs, last_seen.get(bound.param, {}))
        entries[bound.param] = entry = {p.ref.name: None for spec in specs for p in spec.parts}
        for spec in specs:
            if move := _take(found, spec, bound, entry, copy):
                moves.append(move)
        for key in RESIDUAL_KEYS:  # Of a format that no longer applies.
            found.pop(key, None)
        entry |= {key: value for key, value in found.items() if key not in entry}
    moves.sort(key=lambda move: move.spec.key)
    _carry_out([move for move in moves if move.spec.domain.is_array], flat.STATE_ALIGNMENT)
    _carry_out([move for move in moves if not move.spec.domain.is_array], 8)
    return entries


def holds_state(bound: BoundParam, entries: Mapping[Tensor, ParamState]) -> bool:
    """Whether a parameter's entry has anything of its rule's, in any format."""
    entry = entries.get(bound.param)
    return bool(entry and any(found_in(entry, spec) for spec in bound.program.state))


def local_state(bound: BoundParam, entry: ParamState) -> dict[str, Tensor]:
    """The tensors of a complete entry, as the kernels see them."""
    if bound.adapter.kind is None:
        return entry
    forms = (_form(spec, part, bound) for spec in bound.program.state for part in spec.parts)
    return {form.key: _localise(entry[form.key], form, bound) for form in forms}


def _take(
    found: ParamState, spec: StateSpec, bound: BoundParam, entry: ParamState, copy: bool
) -> _Move | None:
    """Take one state out of `found`. Put it into the entry if it fits, or else say how it will."""
    if not (held := found_in(found, spec)):
        return _Move(bound, entry, spec, _FLOAT64, spec.start)
    forms = [_form(held, part, bound) for part in held.parts]
    values = [found.pop(form.key) for form in forms]
    while stale := found_in(found, spec):  # Left by another format.
        for part in stale.parts:
            found.pop(part.ref.name, None)
    if isinstance(values[0], Real):
        return _Move(bound, entry, spec, _FLOAT64, float(values[0]))
    is_scalar = isinstance(values[0], Tensor) and not bound.adapter.whole_shape(values[0])
    if is_scalar and forms[0].shape and not copy:  # Other settings have made it an array.
        return _Move(bound, entry, spec, _FLOAT64, float(values[0]))
    for form, value in zip(forms, values, strict=True):
        _check_fits(value, form, bound)
    if not copy and held.parts == spec.parts:
        triples = zip(values, forms, spec.parts, strict=True)
        if all(_is_usable(x, form, _request(spec, p, bound), bound) for x, form, p in triples):
            entry.update(zip((form.key for form in forms), values, strict=True))
            return None
    pairs = zip(values, forms, strict=True)
    local = [_dense(_localise(_dense(value), form, bound)) for value, form in pairs]
    return _Move(bound, entry, spec, held.encoding, local)


def _dense(value: Tensor) -> Tensor:
    """Whatever torch would step with, such as a sparse or a quantised tensor, as a plain one."""
    if is_dtensor(value) or not (layout.why_not_addressable(value) or value.is_quantized):
        return value
    if value.layout is not torch.strided:
        return value.to_dense()
    values = value.dequantize() if value.is_quantized else value
    return torch.empty(value.shape, dtype=values.dtype, device=value.device).copy_(values.detach())


def _carry_out(moves: list[_Move], alignment: int) -> None:
    requests = [_request(m.spec, part, m.bound) for m in moves for part in m.spec.parts]
    tensors = dict(flat.allocate(requests, alignment))
    in_order = (tensors[position] for position in range(len(requests)))
    for bound, entry, spec, source, content in moves:
        new = [next(in_order) for _ in spec.parts]
        if isinstance(content, list):
            recode(source, content, spec.encoding, new)
        elif content:
            filled = torch.tensor(content, dtype=torch.float64, device="cpu").expand(new[0].shape)
            recode(source, [filled], spec.encoding, new)
        for part, tensor in zip(spec.parts, new, strict=True):
            key, shape, axes = _form(spec, part, bound)
            entry[key] = tensor if axes is None else bound.adapter.expose(tensor, shape, axes)


def _model_wide(
    bound_params: Sequence[BoundParam], state: Mapping[Tensor, ParamState]
) -> dict[str, ParamState]:
    """For each rule, the model-wide state that a parameter joining late must take over."""
    shared: dict[str, ParamState] = {}
    for bound in bound_params:
        values = shared.setdefault(bound.trace.name, {})
        entry = state.get(bound.param) or {}
        for spec in bound.program.state:
            if spec.scope is Scope.MODEL and isinstance(entry.get(spec.key), Tensor):
                values.setdefault(spec.key, entry[spec.key])
    return shared


def version_stamps(entry: ParamState) -> ParamState:
    """What tells later whether an entry's tensors were replaced or written from outside."""
    tensors = ((key, value) for key, value in entry.items() if isinstance(value, Tensor))
    return {key: (x, version_of(local_of(x))) for key, x in tensors if not x.is_inference()}


def is_untouched(entry: ParamState, key: str, last_seen: ParamState) -> bool:
    seen, version = last_seen.get(key, (None, None))
    return seen is not None and entry[key] is seen and version_of(local_of(seen)) == version


def _settle_flags(entry: ParamState, specs: Sequence[StateSpec], last_seen: ParamState) -> None:
    """State that is missing starts afresh, and state that came from outside has started."""
    for spec in specs:
        if not spec.flag:
            continue
        if not (held := found_in(entry, spec)):
            entry[spec.flag] = 0.0
        elif entry.get(spec.flag) is None or (
            is_untouched(entry, spec.flag, last_seen)
            and not is_untouched(entry, held.parts[0].ref.name, last_seen)
        ):
            has_started = bool(entry.get(spec.flag)) or not _is_blank(entry, held)
            entry[spec.flag] = float(has_started)


def _is_blank(entry: ParamState, spec: StateSpec) -> bool:
    """Zeros from before the first step, as a distributed checkpoint saves without their flag."""
    value, step = entry[spec.parts[-1].ref.name], entry.get(STEP_KEY)
    if step is None or step != 0:
        return False
    return not (_dense(local_of(value)).any() if isinstance(value, Tensor) else value)


def _form(spec: StateSpec, part: Part, bound: BoundParam) -> _Form:
    key, whole = part.ref.name, bound.adapter.shape
    if part.ref.space is Space.SCALES:
        return _Form(key, (*whole[:1], -(-prod(whole[1:]) // QUANT_BLOCK)), (0,))
    if not spec.domain.is_array:
        return _Form(key, (), None)
    axes = {Scope.ELEMENT: tuple(range(len(whole))), Scope.AXIS: spec.domain.extent}
    return _Form(key, spec.domain.shape_for(whole), axes.get(spec.scope, ()))


def _localise(value: Tensor, form: _Form, bound: BoundParam) -> Tensor:
    return value if form.axes is None else bound.adapter.localise(value, form.axes)


def _request(spec: StateSpec, part: Part, bound: BoundParam) -> flat.Request:
    local, dtype = bound.local, getattr(torch, part.dtype)
    if not spec.domain.is_array:
        return flat.Request((), (), dtype, scalar_device(local), 8)
    if spec.scope is Scope.ELEMENT and part.ref.space is Space.BUFFER:
        return flat.Request.like(local, dtype)
    _, whole, axes = _form(spec, part, bound)
    shape = bound.adapter.local_shape(whole, axes or ())
    order = bound.signature.order if spec.scope is Scope.AXIS else range(len(shape))
    strides = layout.strides_for(shape, order)
    return flat.Request(shape, strides, dtype, local.device, prod(shape) * dtype.itemsize)


def _check_fits(value: Any, form: _Form, bound: BoundParam) -> None:
    is_tensor = isinstance(value, Tensor) and not value.is_meta
    if not is_tensor or (value.is_complex() and not bound.param.is_complex()):
        raise ValueError(f"The state `{form.key}` of {bound.label()} is not a tensor of reals.")
    shape = bound.adapter.whole_shape(value)
    if shape != form.shape and (form.shape or value.numel() != 1):
        raise ValueError(
            f"The state `{form.key}` of {bound.label()} has the shape {list(shape)}, but "
            f"rule {bound.trace.name!r} needs {list(form.shape)}."
        )


def _is_usable(value: Tensor, form: _Form, request: flat.Request, bound: BoundParam) -> bool:
    if form.axes is not None and not bound.adapter.is_exposed(value, form.axes):
        return False
    value = _localise(value, form, bound)
    return (
        (value.dtype, value.device, value.shape) == (request.dtype, request.device, request.shape)
        and not (layout.why_not_addressable(value) or value.is_inference())
        and layout.has_strides(value, request.strides)
    )


def in_float32(bound: BoundParam, entry: ParamState) -> ParamState:
    """A copy of a complete entry with no compact state, and no residual."""
    signature = replace(bound.signature, encodings=(), weight_format="nearest")
    plain = replace(bound, signature=signature)
    return complete_entries([plain], {bound.param: entry}, {bound.param: version_stamps(entry)})[
        bound.param
    ]
