"""Converts JSON that the cluster has already validated to wire messages. `json_format` is too slow for a fleet."""

import functools
from collections.abc import Callable
from datetime import datetime
from typing import Any

from google.protobuf.descriptor import Descriptor, FieldDescriptor
from google.protobuf.timestamp_pb2 import Timestamp

from deviceapi.internal.codec.descriptors import is_repeated, map_value

_Convert = Callable[[Any], Any]


def read_message(cls: type[Any], document: dict[str, Any]) -> Any:
    """Skips unknown keys. A wrong value raises ValueError or TypeError. It cannot read enums, bytes or durations."""
    return cls(**_reader(cls.DESCRIPTOR)(document))


@functools.cache
def _reader(message: Descriptor) -> _Convert:
    fields = {field.json_name: (field.name, _converter(field)) for field in message.fields}

    def read(document: dict[str, Any]) -> dict[str, Any]:
        arguments = {}
        for key, value in document.items():
            if key in fields and value is not None:
                name, convert = fields[key]
                arguments[name] = convert(value) if convert else value
        return arguments

    return read


def _converter(field: FieldDescriptor) -> _Convert | None:
    if field.message_type is None or map_value(field):
        return None
    one = _time if field.message_type.name == "Timestamp" else _reader(field.message_type)
    return (lambda values: list(map(one, values))) if is_repeated(field) else one


@functools.lru_cache(4096)
def _time(text: str) -> dict[str, int]:
    time = Timestamp()
    time.FromDatetime(datetime.fromisoformat(text))
    return {"seconds": time.seconds, "nanos": time.nanos}
