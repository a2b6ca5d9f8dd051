"""Makes the GPUs' records from what is stored, as the server starts."""

from dataclasses import replace

from deviceapi.internal.records import SERVER_WAS_DOWN, WAS_REMOVED
from deviceapi.wire.device_v1alpha1 import EVENT_KIND, Event, RemovedGpu
from deviceapi_server.api.objects import Objects
from deviceapi_server.node.model.gpu_record import GpuRecord
from deviceapi_server.node.model.offenders import STORM_SECONDS
from deviceapi_server.node.model.service.backfill import records_from
from deviceapi_server.node.model.service.tally import Tally
from deviceapi_server.store.store import Store


def resume_records(gpus: Objects, store: Store, boot_id: str, gap: tuple[int, int] | None) -> dict[str, GpuRecord]:
    """A Gpu that an earlier release stored, before an upgrade or after a rollback, gets its past from the events."""
    discovered = [gpu for gpu in gpus.list() if gpu.status.discovered]
    stored = {gpu.metadata.name: gpu.status for gpu in discovered}
    lacking = {
        gpu.metadata.name: gpu.metadata.creation_timestamp.seconds
        for gpu in discovered
        if not gpu.status.record.HasField("since")
    }
    events = map(Event.FromString, store.tables[EVENT_KIND].objects.values()) if lacking else ()
    from_events = records_from(events, lacking, STORM_SECONDS)
    records = {}
    for uuid, status in stored.items():
        record = GpuRecord.from_stored(uuid, status, boot_id)
        if uuid not in lacking:
            record = replace(record, tally=record.tally._replace(gap=(SERVER_WAS_DOWN, *gap) if gap else None))
        elif uuid in from_events:
            record = replace(record, tally=Tally.of(from_events[uuid])._replace(earlier_record=from_events[uuid]))
        records[uuid] = record
    return records


def tally_of_returned(removed: RemovedGpu, now: int) -> Tally:
    """A GPU that comes back goes on with its record. A person has cleared it, so its faults count afresh."""
    gap = WAS_REMOVED, removed.time.seconds, now
    return Tally.of(removed.record)._replace(fault_times=(), earlier_record=removed.record, gap=gap)
