"""The rules and limits that every object obeys."""

import functools
import graphlib
import re
from collections.abc import Iterable, Sized
from typing import Any

from google.protobuf.descriptor import Descriptor, FieldDescriptor

from deviceapi.errors import Invalid
from deviceapi.internal.codec.descriptors import is_repeated, is_time, map_value
from deviceapi.internal.codec.names import check_label_value, check_name, check_qualified_name
from deviceapi.internal.runtime.text import quote
from deviceapi.runtime import Kind
from deviceapi.wire.device_v1alpha1 import Condition
from deviceapi_server.store.transaction import MAX_OBJECT_BYTES

MAX_LABELS = 128
MAX_ANNOTATIONS = 128
MAX_CONDITIONS = 128
MAX_FINALIZERS = 32
MAX_OWNERS = 32
MAX_ENTRIES = 10_000
MAX_REASON_LENGTH = 1024
MAX_MESSAGE_LENGTH = 32_768
# Parsers stop at 100 levels, and a list or a batch of events adds its own.
MAX_DEPTH = 32

_SECONDS = {
    "Timestamp": range(-62_135_596_800, 253_402_300_800),  # The years 1 to 9999.
    "Duration": range(-315_576_000_000, 315_576_000_001),
}


def check_size(kind: Kind, obj: Any, current: Any | None) -> None:
    """Checks the size limits. An object that the server's status or a cordon took past one may stay, but not grow."""
    size = obj.ByteSize()
    if size > MAX_OBJECT_BYTES and (current is None or size > current.ByteSize()):
        raise Invalid(f"the {kind.name} would have {size} bytes; the limit is {MAX_OBJECT_BYTES}")
    # An entry takes 2 bytes or more here, and hundreds in each client.
    entries = _count_entries(obj) if size > 2 * MAX_ENTRIES else 0
    if entries > MAX_ENTRIES and (current is None or entries > _count_entries(current)):
        raise Invalid(f"the {kind.name}'s lists and maps would hold more than the limit of {MAX_ENTRIES} messages")
    if kind.has_conditions:
        check_condition_count(obj.status.conditions, () if current is None else current.status.conditions)


def _count_entries(message: Any) -> int:
    """Counts the messages in its lists and maps, at any depth. It does not descend into a list past the limit."""
    count = 0
    for name, shape, has_entries in _message_fields(message.DESCRIPTOR):
        held = getattr(message, name)
        if shape == "single":
            count += _count_entries(held) if has_entries and message.HasField(name) else 0
            continue
        count += len(held)
        if has_entries and len(held) <= MAX_ENTRIES:
            count += sum(map(_count_entries, held.values() if shape == "map" else held))
    return count


def check_contents(kind: Kind, obj: Any) -> None:
    labels = obj.metadata.labels
    annotations = obj.metadata.annotations
    _check_count(labels, MAX_LABELS, "metadata.labels")
    _check_count(annotations, MAX_ANNOTATIONS, "metadata.annotations")
    for key in labels:
        check_qualified_name(key, "metadata.labels")
        check_label_value(labels[key], f"metadata.labels[{key}]")
    for key in annotations:
        check_qualified_name(key, "metadata.annotations")
    _check_finalizers_and_owners(obj.metadata)
    if kind.has_conditions:
        _check_conditions(obj.status.conditions)
    check_readable(obj)


def _check_finalizers_and_owners(metadata: Any) -> None:
    _check_count(metadata.finalizers, MAX_FINALIZERS, "metadata.finalizers")
    _check_count(metadata.owner_references, MAX_OWNERS, "metadata.ownerReferences")
    for finalizer in metadata.finalizers:
        check_qualified_name(finalizer, "metadata.finalizers")
    for owner in metadata.owner_references:
        for field, value in (("kind", owner.kind), ("name", owner.name), ("uid", owner.uid)):
            check_name(value, f"metadata.ownerReferences: {field}")
        if not re.fullmatch(r"([a-z0-9.-]{1,253}/)?[a-z0-9]{1,63}", owner.api_version):
            raise Invalid(f"metadata.ownerReferences: the apiVersion {quote(owner.api_version)} is not GROUP/VERSION")


def check_condition_count(conditions: Sized, before: Sized) -> None:
    if len(conditions) > len(before):
        _check_count(conditions, MAX_CONDITIONS, "status.conditions")


def _check_count(items: Sized, limit: int, field: str) -> None:
    if len(items) > limit:
        raise Invalid(f"{field}: there would be {len(items)}; the limit is {limit}")


def _check_conditions(conditions: Iterable[Condition]) -> None:
    seen = set()
    for condition in conditions:
        type = condition.type
        check_qualified_name(type, "a condition's type")
        if type in seen:
            raise Invalid(f"status.conditions: {type} is given twice; keep one")
        seen.add(type)
        if condition.status not in ("True", "False", "Unknown"):
            raise Invalid(
                f"condition {type}: the status {quote(condition.status)} must be 'True', 'False' or 'Unknown'"
            )
        words = {"reason": condition.reason, "action": condition.recommended_action, "detail": condition.detail}
        for name, word in words.items():
            if len(word) > MAX_REASON_LENGTH:
                raise Invalid(f"condition {type}: the {name} is past the limit of {MAX_REASON_LENGTH} characters")
        if len(condition.message) > MAX_MESSAGE_LENGTH:
            raise Invalid(f"condition {type}: the message is past the limit of {MAX_MESSAGE_LENGTH} characters")


def check_readable(message: Any, depth: int = 1) -> None:
    """Refuses times and nesting that protobuf allows but clients cannot decode. One such object breaks every list."""
    if depth > MAX_DEPTH:
        raise Invalid(f"the object nests deeper than the limit of {MAX_DEPTH} levels")
    for field, time, shape in _fields_to_check(message.DESCRIPTOR):
        if shape == "single":
            values = (getattr(message, field),) if message.HasField(field) else ()
        else:
            values = getattr(message, field).values() if shape == "map" else getattr(message, field)[:]
        for value in values:
            if not time:
                check_readable(value, depth + 1)
            elif value.seconds not in _SECONDS[time] or not _nanos_fit(time, value.seconds, value.nanos):
                raise Invalid(f"{field}: {value.seconds} seconds and {value.nanos} nanoseconds is not a valid {time}")


def _nanos_fit(time: str, seconds: int, nanos: int) -> bool:
    return abs(nanos) < 10**9 and (nanos >= 0 if time == "Timestamp" else seconds * nanos >= 0)


@functools.cache
def _fields_to_check(message: Descriptor) -> list[tuple[str, str, str]]:
    """Returns the name, time type and shape of each field that is a time, or may hold one, or may nest without end."""
    fields = []
    for field in message.fields:
        held = _held_message(field)
        if held and (is_time(held) or _may_be_unreadable(held)):
            fields.append((field.name, held.name if is_time(held) else "", _shape_of(field)))
    return fields


@functools.cache
def _message_fields(message: Descriptor) -> list[tuple[str, str, bool]]:
    """Returns the name and shape of each field that holds messages, and whether those hold messages in turn."""
    return [
        (field.name, _shape_of(field), any(map(_held_message, held.fields)))
        for field in message.fields
        if (held := _held_message(field))
    ]


def _shape_of(field: FieldDescriptor) -> str:
    return "map" if map_value(field) else "repeated" if is_repeated(field) else "single"


@functools.cache
def _may_be_unreadable(message: Descriptor) -> bool:
    """Returns whether the message type can hold a time, or a recursive type, at any depth."""
    holds: dict[Descriptor, list[Descriptor]] = {}
    pending = [message]
    while pending:
        each = pending.pop()
        if each not in holds:
            holds[each] = list(filter(None, map(_held_message, each.fields)))
            pending += holds[each]
    try:
        graphlib.TopologicalSorter(holds).prepare()
    except graphlib.CycleError:
        return True
    return any(map(is_time, holds))


def _held_message(field: FieldDescriptor) -> Descriptor | None:
    return (map_value(field) or field).message_type
