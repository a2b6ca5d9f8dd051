"""Makes the GPUs' records from what is stored, as the server starts."""

from dataclasses import replace

from deviceapi.wire.device_v1alpha1 import EVENT_KIND, Event
from deviceapi_server.api.objects import Objects
from deviceapi_server.node.model.gpu_record import GpuRecord
from deviceapi_server.node.model.offenders import STORM_SECONDS
from deviceapi_server.node.model.service.backfill import records_from
from deviceapi_server.node.model.service.tally import Tally
from deviceapi_server.store.store import Store


def resume_records(gpus: Objects, store: Store, boot_id: str, gap: tuple[int, int] | None) -> dict[str, GpuRecord]:
    """A Gpu that an earlier release stored, before an upgrade or after a rollback, gets its past from the events."""
    stored = {gpu.metadata.name: gpu.status for gpu in gpus.list() if gpu.status.discovered}
    lacking = {uuid for uuid, status in stored.items() if not status.record.HasField("since")}
    events = map(Event.FromString, store.tables[EVENT_KIND].objects.values()) if lacking else ()
    from_events = records_from(events, STORM_SECONDS)
    records = {}
    for uuid, status in stored.items():
        record = GpuRecord.from_stored(uuid, status, boot_id)
        if uuid not in lacking:
            record = replace(record, tally=record.tally._replace(gap=gap))
        elif uuid in from_events:
            record = replace(record, tally=Tally.of(from_events[uuid])._replace(from_events=from_events[uuid]))
        records[uuid] = record
    return records
