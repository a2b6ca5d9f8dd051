"""Converts a message to the OpenAPI schema of its JSON form, as a custom resource definition needs it."""

from collections.abc import Mapping
from typing import Any

from deviceapi_codegen.errors import GeneratorError
from deviceapi_codegen.messages import Field, Message

Json = dict[str, Any]

_INT_OR_STRING = {"x-kubernetes-int-or-string": True}
_ANYTHING = {"x-kubernetes-preserve-unknown-fields": True}

PLAIN_TYPES: Mapping[str, Json] = {
    **{name: {"type": "integer", "format": "int32"} for name in ("int32", "sint32", "sfixed32")},
    **{name: {"type": "integer", "format": "int64"} for name in ("int64", "sint64", "sfixed64")},
    **{name: {"type": "integer", "minimum": 0, "maximum": 2**32 - 1} for name in ("uint32", "fixed32")},
    "uint64": {"type": "integer", "format": "int64", "minimum": 0},
    "double": {"type": "number"},
    "string": {"type": "string"},
    "bool": {"type": "boolean"},
    ".google.protobuf.Timestamp": {"type": "string", "format": "date-time"},
}
"""The types of Gpu and GpuNode, whose values the server keeps within what JSON's numbers can hold."""

ALL_TYPES: Mapping[str, Json] = {
    **PLAIN_TYPES,
    **dict.fromkeys(("uint64", "fixed64"), _INT_OR_STRING),  # Kubernetes' integers end at 2**63.
    **dict.fromkeys(("double", "float"), _ANYTHING),  # NaN and the infinities are strings.
    "enum": _INT_OR_STRING,  # A value that has no name is a number.
    "bytes": {"type": "string"},
    ".google.protobuf.Duration": {"type": "string"},
}
"""These take any value that a client may store."""


def schema_of(message: Message, types: Mapping[str, Json], enclosing: tuple[str, ...] = ()) -> Json:
    if message.full_name in enclosing:  # A definition cannot be recursive.
        return {"type": "object", **_ANYTHING}
    properties = {field.json_name: _of_field(message, field, types, enclosing) for field in message.fields}
    return described({"type": "object", "properties": properties}, message.comment)


def described(schema: Json, comment: list[str]) -> Json:
    return schema | {"description": " ".join(comment)} if comment else schema


def _of_field(holder: Message, field: Field, types: Mapping[str, Json], enclosing: tuple[str, ...]) -> Json:
    if field.message:
        one = schema_of(field.message, types, (*enclosing, holder.full_name))
    elif scalar := types.get(field.type_name) or types.get(field.proto_type):
        one = dict(scalar)
    else:
        raise GeneratorError(f"{holder.name}.{field.name}: a definition cannot hold a field of this type")
    shapes = {"repeated": {"type": "array", "items": one}, "map": {"type": "object", "additionalProperties": one}}
    return described(shapes.get(field.shape, one), field.comment)
