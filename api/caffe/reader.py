"""Read solver files with protobuf's text parser, one field at a time so that errors have lines."""

import dataclasses
import io
import os
from collections.abc import Collection, Iterator
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple, get_args, get_origin

from symstep.rules.language.errors import suggestion

from .config import CHOICES, TYPES, FieldError, NetState, SolverConfig, spelled

LARGEST_FILE = 2**22
"""In characters. A solver with a net of a thousand layers inside has about 2**20."""
DEEPEST_NESTING = 50

_ENUMS = {name: CHOICES[name] for name in ("solver_mode", "snapshot_format", "phase")}
_ENUMS["solver_type"] = tuple(map(str.upper, TYPES))
_NETS = ("net_param", "train_net_param", "test_net_param")


class _Statement(NamedTuple):
    name: str
    value: list[str]


def read_solver(path: str | os.PathLike[str], ignore: Collection[str] = ()) -> SolverConfig:
    """Read a solver file. `ignore` names the fields of a fork of Caffe, to be skipped."""
    # Comments come in every encoding, and are thrown away.
    with open(path, encoding="utf-8-sig", errors="replace") as file:
        config = parse_solver(file.read(LARGEST_FILE + 1), ignore, filename=os.fspath(path))
    return dataclasses.replace(config, source=os.fspath(Path(path).absolute()))


def parse_solver(
    text: str, ignore: Collection[str] = (), filename: str = "<solver>"
) -> SolverConfig:
    """Read a solver from its text. Whatever Caffe would refuse raises `ValueError`."""
    if len(text) > LARGEST_FILE:
        raise ValueError(f"{filename}: a solver has at most {LARGEST_FILE} characters.")
    ignored = {ignore} if isinstance(ignore, str) else set(ignore)
    text_format, message = _protobuf()[0], _protobuf()[1]()
    lines: dict[str, int] = {}
    try:
        for statement in _statements(text, lines):
            if statement.name not in ignored:
                _merge(statement, message)
        values = _values_of(message)
        if "solver_type" in values:
            if "type" in values:
                raise FieldError("solver_type", "and `type` both give the solver. Keep `type`.")
            values["type"] = values.pop("solver_type")
        return SolverConfig(**values)
    except FieldError as error:
        raise ValueError(f"{filename}:{lines.get(error.field, 1)}: {error}") from None
    except text_format.ParseError as error:
        raise ValueError(f"{filename}:{error}") from None


def _statements(text: str, lines: dict[str, int]) -> Iterator[_Statement]:
    tokens = _protobuf()[0].Tokenizer(io.StringIO(text.removeprefix("\ufeff"), newline=None))

    def take() -> str:
        token = tokens.token
        if "\ufffd" in token or "\0" in token:
            raise tokens.ParseError("this is not UTF-8 text. Save the file as UTF-8.")
        tokens.NextToken()
        return token

    while not tokens.AtEnd():
        name = take()
        lines[name] = tokens.ParseErrorPreviousToken("").GetLine()
        if not name.isidentifier():
            raise FieldError(name, "stands where the name of a field should be.")
        tokens.TryConsume(":")
        value: list[str] = []
        depth = 0
        while not value or depth or {value[-1][0], tokens.token[:1]} <= {"'", '"'}:
            if tokens.AtEnd():
                raise FieldError(name, "is not finished when the file ends.")
            value.append(take())
            depth += (value[-1] in ("{", "<", "[")) - (value[-1] in ("}", ">", "]"))
            if not 0 <= depth <= DEEPEST_NESTING:
                raise FieldError(
                    name, f"is unbalanced, or nested more than {DEEPEST_NESTING} deep."
                )
        if tokens.token in (",", ";"):
            take()
        yield _Statement(name, value)


def _merge(statement: _Statement, message: Any) -> None:
    text_format = _protobuf()[0]
    name, value = statement
    known = message.DESCRIPTOR.fields_by_name
    if name not in known:
        hint = suggestion(name, known) + f" If a fork added it, pass ignore=[{name!r}]."
        raise FieldError(name, f"is not a field of Caffe's solver.{hint}")
    for at, token in enumerate(value):
        field = name if at == 0 else value[at - 2] if value[at - 1] == ":" else ""
        if field in _ENUMS and token[0].isalpha():
            value[at] = spelled(field, token, _ENUMS[field])
    text = " ".join(value)
    try:
        if name in _NETS:
            # On many lines, as protobuf copies the line each time that it tries a token.
            lines = "\n".join(["layers", *value])
            text_format.Parse(lines, type(message)(), allow_unknown_field=True)
            text = '"' + text_format.text_encoding.CEscape(text[1:-1].strip().encode(), False) + '"'
        text_format.Parse(f"{name}: {text}", message)
    except text_format.ParseError as error:
        problem = str(error).rpartition("': ")[2].partition(" : ")
        raise FieldError(name, f"cannot be read: {problem[2] or problem[0]}") from None


def _values_of(message: Any) -> dict[str, Any]:
    def convert(field: Any, value: Any) -> Any:
        if field.enum_type:
            return field.enum_type.values_by_number[value].name
        return NetState(**_values_of(value)) if field.message_type else value

    return {
        field.name: convert(field, value)
        if isinstance(value, str | int | float) or hasattr(value, "ListFields")
        else tuple(convert(field, member) for member in value)
        for field, value in message.ListFields()
    }


@cache
def _protobuf() -> tuple[Any, Any]:
    """The text parser, and a message class made from the fields of `SolverConfig`."""
    try:
        from google.protobuf import descriptor_pb2, descriptor_pool, message_factory, text_format
    except ModuleNotFoundError:
        raise ImportError("Solver files need protobuf: install symstep's `caffe` extra.") from None
    kinds = descriptor_pb2.FieldDescriptorProto
    scalars = {str: "TYPE_STRING", int: "TYPE_INT32", float: "TYPE_DOUBLE", bool: "TYPE_BOOL"}
    file = descriptor_pb2.FileDescriptorProto(name="solver.proto", package="caffe")
    for name, choices in _ENUMS.items():
        values = [{"name": choice, "number": number} for number, choice in enumerate(choices)]
        file.enum_type.add(name=name.title(), value=values)
    for record in (NetState, SolverConfig):
        types = {f.name: f.type for f in dataclasses.fields(record) if f.compare}
        types |= {"solver_type": str} if record is SolverConfig else {}
        proto = file.message_type.add(name=record.__name__)
        for number, (name, annotation) in enumerate(types.items(), 1):
            label = (
                kinds.LABEL_REPEATED if get_origin(annotation) is tuple else kinds.LABEL_OPTIONAL
            )
            field = proto.field.add(name=name, number=number, label=label)
            kind: Any = (get_args(annotation) or [annotation])[0]
            if name in _ENUMS:
                field.type, field.type_name = kinds.TYPE_ENUM, f".caffe.{name.title()}"
            elif kind is NetState:
                field.type, field.type_name = kinds.TYPE_MESSAGE, ".caffe.NetState"
            else:
                field.type = getattr(kinds, scalars[kind])
    pool = descriptor_pool.DescriptorPool()
    pool.Add(file)
    descriptor = pool.FindMessageTypeByName("caffe.SolverConfig")
    return text_format, message_factory.GetMessageClass(descriptor)
