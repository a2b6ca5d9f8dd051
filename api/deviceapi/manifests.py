"""Objects as Kubernetes-shaped dicts: `apiVersion`, `kind`, and fields in camelCase."""

import json
import re
from collections.abc import Mapping
from datetime import date
from typing import Any, TypeVar

from google.protobuf.descriptor import Descriptor

from deviceapi.errors import Invalid
from deviceapi.internal.codec.descriptors import is_repeated, map_value
from deviceapi.internal.codec.durations import seconds
from deviceapi.internal.codec.json import from_json, to_json
from deviceapi.objects import Object, to_wire

__all__ = ["from_manifest", "to_manifest"]

T = TypeVar("T", bound=Object)


def to_manifest(obj: Object) -> dict[str, Any]:
    """Returns the object as plain values, for `json.dump` or `yaml.safe_dump`. It omits fields at their defaults."""
    return to_json(obj._kind, to_wire(obj))


def from_manifest(kind: type[T], manifest: Mapping[str, Any]) -> T:
    """Reads what `json.load` or `yaml.safe_load` gave. An unknown field or a wrong type raises `Invalid`."""
    try:
        # YAML loads an unquoted time as a datetime.
        document = json.loads(json.dumps(manifest, default=_plain))
        document = _with_durations_in_seconds(kind._kind.message.DESCRIPTOR, document, "")
    except (TypeError, ValueError, RecursionError) as error:
        raise Invalid(f"not a {kind._kind.name}: {error}") from None
    obj: T = kind._from_wire(from_json(kind._kind, document))
    return obj


def _with_durations_in_seconds(message: Descriptor, value: Any, name: str) -> Any:
    """Rewrites Kubernetes' durations, such as 10m, as protobuf's 600s. Protobuf's parser reports any other mistake."""
    if message.full_name == "google.protobuf.Duration":
        if not isinstance(value, str) or re.fullmatch("-?[0-9.]+s?", value):
            return value
        try:
            return f"{seconds(value):.6f}s"
        except ValueError as error:
            raise ValueError(f"{name}: {error}") from None
    for field in message.fields if isinstance(value, dict) else ():
        inner = (map_value(field) or field).message_type
        if inner is None:
            continue
        for key in value.keys() & {field.json_name, field.name}:
            if map_value(field) and isinstance(value[key], dict):
                value[key] = {at: _with_durations_in_seconds(inner, each, key) for at, each in value[key].items()}
            elif is_repeated(field) and isinstance(value[key], list):
                value[key] = [_with_durations_in_seconds(inner, each, key) for each in value[key]]
            else:
                value[key] = _with_durations_in_seconds(inner, value[key], key)
    return value


def _plain(value: Any) -> object:
    return value.isoformat() if isinstance(value, date) else dict(value)
