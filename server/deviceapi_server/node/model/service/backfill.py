"""Makes the service records of a database that has none, from its events."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence

from deviceapi.internal.codec.event_notes import CRITICAL, INFO
from deviceapi.internal.records import Ending, OutageKind
from deviceapi.internal.runtime.text import cut_to_bytes
from deviceapi.internal.vocabulary import READY, REBOOTED, RELEASED, REPAIR_READY, UNREACHABLE, is_cordon
from deviceapi.wire.device_v1alpha1 import GPU_KIND, Event, ServiceRecord
from deviceapi_server.node.model.service.outages import NAME_BYTES, close, open_outage
from deviceapi_server.node.model.service.tally import REPEAT_THRESHOLD

_ENDINGS = {"Cleared": Ending.PERSON, REPAIR_READY: Ending.REPAIR, REBOOTED: Ending.REBOOT, "Reset": Ending.RESET}
"""By an event's condition or reason. The first that an outage has counts."""


def records_from(
    events: Iterable[Event], first_seen: Mapping[str, int], storm_seconds: int
) -> dict[str, ServiceRecord]:
    """Returns these GPUs' records by UUID. None begins before the node's first event, as older ones may be gone."""
    in_order = sorted(events, key=lambda event: (event.first_time.seconds, event.metadata.name.partition("-")[2]))
    by_gpu = defaultdict[str, list[Event]](list)
    for event in in_order:
        if event.object_kind == GPU_KIND.name:
            by_gpu[event.object_name].append(event)
    if not in_order:
        return {}
    oldest = in_order[0].first_time.seconds
    return {uuid: _record(by_gpu[uuid], max(time, oldest), storm_seconds) for uuid, time in first_seen.items()}


def _record(events: Sequence[Event], since: int, storm_seconds: int) -> ServiceRecord:
    record = ServiceRecord()
    record.first_seen.seconds = record.since.seconds = since
    for event in (event for event in events if event.first_time.seconds >= since):
        time = event.first_time.seconds
        if event.reason == "Cleared":  # A person has looked at it.
            record.ClearField("fault_times")
        kind = _kind_of(event)
        current = open_outage(record)
        if current is not None and (event.ready != "False" or (kind is OutageKind.FAULT and current.kind != kind)):
            current.ended_by = _ending(events, current.start.seconds, time) if current.kind == OutageKind.FAULT else ""
            close(record, time)
        if event.ready == "False" and open_outage(record) is None:
            cause = cut_to_bytes(event.reason, NAME_BYTES)
            record.outages.add(kind=kind, cause=cause, xid=min(event.xid, 2**32 - 1), start={"seconds": time})
            is_separate = all(time - each.seconds > storm_seconds for each in record.fault_times)
            if event.severity == CRITICAL and event.xid and is_separate:
                record.faults += 1
                record.fault_times.add(seconds=time)
    # Faults from before the rule existed do not take a GPU out by themselves.
    del record.fault_times[: 1 - REPEAT_THRESHOLD]
    return record


def _ending(events: Sequence[Event], start: int, end: int) -> Ending:
    meanwhile = {event.condition or event.reason for event in events if start <= event.first_time.seconds <= end}
    return next((ending for sign, ending in _ENDINGS.items() if sign in meanwhile), Ending.ITSELF)


def _kind_of(event: Event) -> OutageKind:
    if is_cordon(event.condition) or event.reason == RELEASED:
        return OutageKind.PLANNED
    is_a_monitors = event.condition.endswith(READY) and event.severity != INFO and event.condition != REPAIR_READY
    is_a_fault = event.severity == CRITICAL and event.reason != UNREACHABLE
    return OutageKind.FAULT if is_a_fault or is_a_monitors else OutageKind.HOLD
