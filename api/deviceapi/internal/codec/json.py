"""Wire messages as Kubernetes-shaped JSON values."""

import json
from typing import Any

from google.protobuf import json_format
from google.protobuf.descriptor import Descriptor, FieldDescriptor

from deviceapi.errors import Invalid
from deviceapi.internal.codec.descriptors import is_repeated, is_time, map_value
from deviceapi.internal.runtime.text import quote
from deviceapi.runtime import Kind


def to_json(kind: Kind, wire: Any) -> dict[str, Any]:
    return {"apiVersion": kind.api_version, "kind": kind.name, **fields_to_json(wire)}


def fields_to_json(wire: Any) -> dict[str, Any]:
    return _with_plain_integers(wire.DESCRIPTOR, json_format.MessageToDict(wire))


def from_json(kind: Kind, document: object) -> Any:
    if not isinstance(document, dict):
        raise Invalid(f"a {kind.name} must be a mapping, not {type(document).__name__}")
    fields = dict(document)
    for key, expected in (("apiVersion", kind.api_version), ("kind", kind.name)):
        given = fields.pop(key, expected)
        if given != expected:
            raise Invalid(f"{key}: {quote(str(given))} must be {expected!r}")
    try:
        json.dumps(fields, ensure_ascii=False).encode()  # JSON can spell a lone surrogate, which crashes ParseDict.
        return json_format.ParseDict(fields, kind.message())
    except (json_format.ParseError, ValueError, TypeError, OverflowError) as error:
        problem = " ".join(str(error).split()).rstrip(".")[:600]
        hint = "; put the value in quotes" if "expected string" in problem else ""
        raise Invalid(f"not a {kind.name}: {problem}{hint}") from None


def _with_plain_integers(message: Descriptor, fields: dict[str, Any]) -> dict[str, Any]:
    """Unquotes 64-bit integers, as Kubernetes' JSON has them, and sorts maps, which protobuf leaves unordered."""
    for field in message.fields:
        value = fields.get(field.json_name)
        if value is None:
            continue
        if values := map_value(field):
            fields[field.json_name] = {key: _plain(values, item) for key, item in sorted(value.items())}
        else:
            fields[field.json_name] = (
                [_plain(field, item) for item in value] if is_repeated(field) else _plain(field, value)
            )
    return fields


def _plain(field: FieldDescriptor, value: Any) -> Any:
    if field.message_type and not is_time(field.message_type):
        return _with_plain_integers(field.message_type, value)
    return int(value) if field.cpp_type in (field.CPPTYPE_INT64, field.CPPTYPE_UINT64) else value
