"""Writes Kubernetes manifests from YAML in which `$message: FULL.NAME` stands for that message's OpenAPI schema."""

from pathlib import Path
from typing import Any

import yaml

from deviceapi_codegen.errors import GeneratorError
from deviceapi_codegen.messages import Field, Message, Schema

_SCALARS: dict[str, dict[str, Any]] = {
    "string": {"type": "string"},
    "bool": {"type": "boolean"},
    "double": {"type": "number"},
    "int64": {"type": "integer", "format": "int64"},
    "uint32": {"type": "integer", "minimum": 0, "maximum": 2**32 - 1},
    "uint64": {"type": "integer", "format": "int64", "minimum": 0},
    ".google.protobuf.Timestamp": {"type": "string", "format": "date-time"},
}


def manifests_from(source: Path, header: str, schema: Schema) -> str:
    def expanded(value: Any) -> Any:
        if isinstance(value, list):
            return list(map(expanded, value))
        if not isinstance(value, dict):
            return value
        given = {key: expanded(each) for key, each in value.items() if key != "$message"}
        if "$message" not in value:
            return given
        message = schema.messages.get(f".{value['$message']}")
        if message is None:
            raise GeneratorError(f"{source}: there is no message {value['$message']}")
        return _merged(_of_message(message), given)

    documents = map(expanded, yaml.safe_load_all(source.read_bytes()))
    return f"# {header} Its source is {source.as_posix()}.\n{yaml.safe_dump_all(documents, sort_keys=False, width=120)}"


def _merged(base: Any, over: Any) -> Any:
    if not (isinstance(base, dict) and isinstance(over, dict)):
        return over
    return base | {key: _merged(base.get(key), value) for key, value in over.items()}


def _of_message(message: Message) -> dict[str, Any]:
    properties = {_camel_case(field.name): _of_field(message, field) for field in message.fields}
    return _described({"type": "object", "properties": properties}, message.comment)


def _of_field(holder: Message, field: Field) -> dict[str, Any]:
    scalar = _SCALARS.get(field.type_name or field.proto_type)
    one = _of_message(field.message) if field.message else dict(scalar or {})
    if not one:
        raise GeneratorError(f"{holder.name}.{field.name}: a definition cannot hold a field of this type")
    shapes = {"repeated": {"type": "array", "items": one}, "map": {"type": "object", "additionalProperties": one}}
    return _described(shapes.get(field.shape, one), field.comment)


def _described(schema: dict[str, Any], comment: list[str]) -> dict[str, Any]:
    return schema | {"description": " ".join(comment)} if comment else schema


def _camel_case(name: str) -> str:
    first, *rest = name.split("_")
    return first + "".join(word.capitalize() for word in rest)
