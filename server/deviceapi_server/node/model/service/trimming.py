"""Keeps a service record within 90 days and 2 KiB. It gives up detail before it gives up any hours."""

import itertools
import json
from typing import Any

from deviceapi.internal.records import KEPT_FOR, OutageKind
from deviceapi.wire.device_v1alpha1 import Outage, ServiceRecord

MOST_BYTES = 2048 - len('"record":,')
_TIMESTAMP_BYTES = len('"2027-01-01T00:00:00Z"')
# JSON takes at most this many bytes for each byte on the wire, so a smaller record need not be measured.
_MOST_GROWTH = 16
_BRIEF_SECONDS = 3600
_LONGEST_SPAN_SECONDS = 3 * 86_400


def trim(record: ServiceRecord, now: int) -> None:
    horizon = now - int(KEPT_FOR.total_seconds())
    while record.outages and record.outages[0].HasField("end") and record.outages[0].end.seconds < horizon:
        _drop_oldest(record)
    while (
        record.ByteSize() * _MOST_GROWTH > MOST_BYTES and _json_bytes(record) > MOST_BYTES and len(record.outages) > 1
    ):
        if not (
            _merge_two(record, only_brief_holds=True)
            or _forget_pods(record)
            or _merge_two(record, only_brief_holds=False)
        ):
            _drop_oldest(record)


def _forget_pods(record: ServiceRecord) -> bool:
    named = next((outage for outage in record.outages[:-1] if outage.pods), None)
    if named is not None:
        named.ClearField("pods")
    return named is not None


def _merge_two(record: ServiceRecord, *, only_brief_holds: bool) -> bool:
    """Merges the two like outages that lie closest together, since a report must guess where in their span they lie."""

    def likeness(outage: Outage) -> object:
        return outage.kind, outage.cause, outage.xid, outage.ended_by, outage.driver, outage.of_the_node

    closed = [(at, each) for at, each in enumerate(record.outages) if each.HasField("end")]
    pairs = []
    for (at, earlier), (later_at, later) in itertools.combinations(closed, 2):
        span = later.end.seconds - min(earlier.start.seconds, later.start.seconds)
        is_a_fault = later.kind == OutageKind.FAULT
        is_brief_hold = not is_a_fault and _seconds_of(earlier) + _seconds_of(later) <= _BRIEF_SECONDS
        may_merge = is_brief_hold or (span <= _LONGEST_SPAN_SECONDS and not only_brief_holds)
        if may_merge and likeness(earlier) == likeness(later):
            pairs.append((span, at, later_at))
    if not pairs:
        return False
    _, at, later_at = min(pairs)
    earlier, later = record.outages[at], record.outages[later_at]
    later.seconds = _seconds_of(earlier) + _seconds_of(later)
    later.times = (earlier.times or 1) + (later.times or 1)
    later.pod_count += earlier.pod_count
    later.start.seconds = min(earlier.start.seconds, later.start.seconds)
    del record.outages[at]
    return True


def _drop_oldest(record: ServiceRecord) -> None:
    record.since.seconds = max(record.since.seconds, record.outages[0].end.seconds)
    del record.outages[0]


def _seconds_of(outage: Outage) -> int:
    return int(outage.seconds if outage.times else outage.end.seconds - outage.start.seconds)


def _json_bytes(value: Any) -> int:
    """protobuf's own JSON would cost the server's start an import."""
    if isinstance(value, str | int):
        return len(json.dumps(value))
    if not hasattr(value, "DESCRIPTOR"):
        return 1 + sum(_json_bytes(each) + 1 for each in value)
    if value.DESCRIPTOR.name == "Timestamp":
        return _TIMESTAMP_BYTES
    return 1 + sum(len(field.json_name) + len('"":,') + _json_bytes(each) for field, each in value.ListFields())
