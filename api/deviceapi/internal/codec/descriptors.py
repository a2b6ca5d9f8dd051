"""Helpers that inspect protobuf descriptors."""

from google.protobuf.descriptor import Descriptor, FieldDescriptor


def is_repeated(field: FieldDescriptor) -> bool:
    # Only this test works in protobuf 5, 6 and 7: `label` is gone from 7, and `is_repeated` is not in 5.
    return isinstance(field.default_value, list)


def map_value(field: FieldDescriptor) -> FieldDescriptor | None:
    """Returns the field that describes a map's values, or None if this field is not a map."""
    entry = field.message_type
    return entry.fields_by_name["value"] if entry and entry.GetOptions().map_entry else None


def is_time(message: Descriptor) -> bool:
    return message.full_name in ("google.protobuf.Timestamp", "google.protobuf.Duration")
