"""Editing conditions on wire messages, and filling in their writers and transition times."""

from collections.abc import Iterable, MutableSequence
from datetime import datetime

from google.protobuf.timestamp_pb2 import Timestamp

from deviceapi.wire.device_v1alpha1 import Condition


def find(conditions: Iterable[Condition], type: str) -> Condition | None:
    return next((condition for condition in conditions if condition.type == type), None)


def put(conditions: MutableSequence[Condition], new: Condition) -> None:
    """Adds or replaces a condition. Its transition time is kept if its status is unchanged."""
    old = find(conditions, new.type)
    if old is None:
        conditions.append(new)
        return
    keeps_time = old.status == new.status and old.HasField("last_transition_time")
    time = old.last_transition_time.seconds, old.last_transition_time.nanos
    old.CopyFrom(new)
    if keeps_time:
        old.last_transition_time.seconds, old.last_transition_time.nanos = time


def remove(conditions: MutableSequence[Condition], *types: str) -> None:
    for index in reversed(range(len(conditions))):
        if conditions[index].type in types:
            del conditions[index]


def sign(previous: Iterable[Condition], conditions: Iterable[Condition], writer: str) -> None:
    """Sets `writer` on each condition that changed. One that a client only read and wrote back stays as it was."""
    before = {condition.type: condition for condition in previous}
    for condition in conditions:
        old = before.get(condition.type)
        if old is None or _basic_fields(old) != _basic_fields(condition):
            condition.writer = writer
        elif condition.writer and _extra_fields(condition) == _extra_fields(old):
            condition.writer = writer if condition.writer == writer else old.writer
            _copy_extra_fields(old, condition)
        elif condition.writer or any(_extra_fields(condition)):
            condition.writer = writer
        else:  # A client with NVIDIA's schema has dropped our fields, so restore them.
            condition.writer = old.writer
            _copy_extra_fields(old, condition)


def _basic_fields(condition: Condition) -> tuple[str, str, str]:
    """Returns the fields that NVIDIA's schema has too."""
    return condition.status, condition.reason, condition.message


def _extra_fields(condition: Condition) -> tuple[object, ...]:
    """Returns the fields that only our schema has, other than the writer."""
    expiry = condition.expire_time.seconds, condition.expire_time.nanos // 1000
    return condition.observed_generation, condition.recommended_action, condition.detail, *expiry


def _copy_extra_fields(source: Condition, target: Condition) -> None:
    target.observed_generation = source.observed_generation
    target.recommended_action = source.recommended_action
    target.detail = source.detail
    if source.HasField("expire_time"):
        target.expire_time.CopyFrom(source.expire_time)


def stamp(previous: Iterable[Condition], conditions: Iterable[Condition], now: datetime) -> None:
    """Gives a transition time to each condition that lacks one, or whose status changed under its old time."""
    before = {condition.type: condition for condition in previous}
    for condition in conditions:
        old = before.get(condition.type)
        time = condition.last_transition_time
        if condition.HasField("last_transition_time") and not (old and _same_time(time, old.last_transition_time)):
            continue
        if old is not None and old.status == condition.status:
            time.CopyFrom(old.last_transition_time)
        else:
            time.FromDatetime(now)


def _same_time(one: Timestamp, other: Timestamp) -> bool:
    # Python's clients hold microseconds, and must not seem to change a time by reading it and writing it back.
    return one.seconds == other.seconds and one.nanos // 1000 == other.nanos // 1000
