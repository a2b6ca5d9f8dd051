"""Opens and closes a GPU's outages. It runs within each write of the Gpu, so the record costs no write of its own."""

from collections.abc import Sequence
from datetime import datetime

from deviceapi.health import Finding, Scope, Severity, Source, gpu_findings
from deviceapi.internal.burn_ins import Verdict
from deviceapi.internal.fleet.mirrors import EVENT_SOURCE
from deviceapi.internal.fleet.repairs import NEEDS_PERSON, PROGRESS
from deviceapi.internal.records import Ending, OutageKind
from deviceapi.internal.runtime.text import cut_to_bytes
from deviceapi.internal.vocabulary import GPU_MISSING, REPAIR_READY, REPEATED_FAULTS, device_of
from deviceapi.wire.device_v1alpha1 import Condition, Gpu, GpuStatus, Outage, RemovedGpu, ServiceRecord
from deviceapi_server.api.conditions import find
from deviceapi_server.node.model.devices import has_new_driver
from deviceapi_server.node.model.service.trimming import trim

NAME_BYTES = 48
_NAMED_PODS = 2
_PLANNED = (Source.CORDON, Source.RELEASE)
# After a fault has ended, these keep the GPU out as a part of its cure.
_HOLDS_AFTER_A_FAULT = (Source.REPAIR, Source.GATE, Source.RELEASE)


def update(old: GpuStatus, new: GpuStatus, now: datetime, ending: Ending | None = None) -> None:
    """Brings `new.record`, which starts as the old one, up to date. `ending` says who has made a client's write."""
    record = new.record
    time = int(now.timestamp())
    if not record.HasField("since"):
        record.first_seen.seconds = record.since.seconds = time
    known = {each.id for each in old.burn_ins}
    record.failed_tests += sum(each.verdict == Verdict.FAILED and each.id not in known for each in new.burn_ins)
    if has_new_driver(old.hardware, new.hardware):
        record.driver_change_time.seconds = time
        record.earlier_driver = old.hardware.driver_version[:NAME_BYTES]
        for outage in record.outages:
            outage.driver = outage.driver or old.hardware.driver_version[:NAME_BYTES]
    causes = [each for each in gpu_findings(new) if each.is_out_of_service]
    current = open_outage(record)
    if (
        current is not None
        and current.kind == OutageKind.PLANNED
        and any(each.source is Source.CORDON for each in causes)
    ):
        causes = [each for each in causes if each.reason != GPU_MISSING]  # It was cordoned to be taken out.
    if current is not None and current.kind == OutageKind.FAULT:
        has_fault = _kind_of(causes) is OutageKind.FAULT
        current.ended_by = "" if has_fault else current.ended_by or _ending(old, new, ending)
    if current is not None and not _goes_on(current, causes):
        close(record, time)
    if causes and open_outage(record) is None:
        _begin(record, causes, new, time)
    trim(record, time)


def ending_by(writer: str, *, otherwise: Ending) -> Ending:
    """Tells who has ended a fault from the user agent of the write. People use `device-ctl`."""
    return Ending.REPAIR if writer == EVENT_SOURCE else Ending.PERSON if "device-ctl" in writer else otherwise


def open_outage(record: ServiceRecord) -> Outage | None:
    return record.outages[-1] if record.outages and not record.outages[-1].HasField("end") else None


def close(record: ServiceRecord, time: int) -> None:
    if (outage := open_outage(record)) is not None:
        outage.end.seconds = max(time, outage.start.seconds)
        if outage.kind != OutageKind.PLANNED:
            record.seconds_out += outage.end.seconds - outage.start.seconds


def add_gap(record: ServiceRecord, cause: str, start: int, end: int) -> None:
    """Notes once that nothing watched the GPU. A GPU that was out of service counts as out all along."""
    latest = _accounted_until(record)
    if record.HasField("since") and open_outage(record) is None and latest < end:
        gap = record.outages.add(kind=OutageKind.UNKNOWN, cause=cause)
        gap.start.seconds = max(start, latest)
        gap.end.seconds = end


def as_removed(gpu: Gpu, now: datetime) -> RemovedGpu:
    removed = RemovedGpu(uuid=gpu.spec.uuid, hardware=gpu.status.hardware, record=gpu.status.record)
    removed.faults.extend(gpu.status.faults)
    removed.burn_ins.extend(gpu.status.burn_ins)
    if gpu.status.HasField("vitals_at_fault"):
        removed.vitals_at_fault.CopyFrom(gpu.status.vitals_at_fault)
    removed.time.seconds = int(now.timestamp())
    for field in ("links", "mig_devices", "pci_bridges"):
        removed.hardware.ClearField(field)
    if (outage := open_outage(removed.record)) is not None and outage.kind == OutageKind.FAULT:
        outage.ended_by = Ending.REMOVAL
    close(removed.record, removed.time.seconds)
    return removed


def pods_on(status: GpuStatus, mig_uuid: str = "") -> list[str]:
    """Names the holders of the GPU, or those that a fault of this MIG device concerns."""
    others = {mig.uuid for mig in status.hardware.mig_devices} - {mig_uuid} if mig_uuid else set()
    holders = (held for held in status.allocations if held.pod and device_of(held) not in others)
    return list(dict.fromkeys(f"{held.namespace}/{held.pod}" for held in holders))


def _accounted_until(record: ServiceRecord) -> int:
    """Returns the Unix time before which no new outage may begin, so that none overlaps another."""
    return max([record.since.seconds, *(each.end.seconds for each in record.outages)])


def _kind_of(causes: Sequence[Finding]) -> OutageKind | None:
    if any(each.severity is Severity.FAULT for each in causes):
        return OutageKind.FAULT
    if any(each.source is Source.CORDON for each in causes) or (
        causes and all(each.source in _PLANNED for each in causes)
    ):
        return OutageKind.PLANNED
    return OutageKind.HOLD if causes else None


def _goes_on(outage: Outage, causes: Sequence[Finding]) -> bool:
    is_being_cured = outage.kind == OutageKind.FAULT and any(each.source in _HOLDS_AFTER_A_FAULT for each in causes)
    return is_being_cured or _kind_of(causes) == outage.kind


def _begin(record: ServiceRecord, causes: Sequence[Finding], status: GpuStatus, time: int) -> None:
    kind = _kind_of(causes)
    cordons = (each for each in causes if each.source is Source.CORDON and kind is OutageKind.PLANNED)
    faults = (each for each in causes if each.is_hardware_fault and each.reason != REPEATED_FAULTS)
    # A fault may be written late, as when the disk has hung, or be read from the kernel's log after a restart.
    first = min(
        faults, key=lambda each: each.since.timestamp() if each.since else time, default=next(cordons, causes[0])
    )
    start = int(first.since.timestamp()) if first.is_hardware_fault and first.since else time
    earliest = _accounted_until(record)
    outage = record.outages.add(kind=kind, cause=cut_to_bytes(first.reason, NAME_BYTES), xid=min(first.xid, 2**32 - 1))
    outage.of_the_node = first.scope is Scope.NODE and kind is OutageKind.FAULT
    outage.start.seconds = max(min(start, time), earliest)
    if any(each.affects_running_pods for each in causes):
        pods = pods_on(status, first.mig_uuid)
        outage.pod_count = len(pods)
        outage.pods.extend(cut_to_bytes(pod, NAME_BYTES) for pod in pods[:_NAMED_PODS])


def _ending(old: GpuStatus, new: GpuStatus, by_a_client: Ending | None) -> Ending:
    has_given_up = (find(old.conditions, PROGRESS) or Condition()).reason == NEEDS_PERSON
    if by_a_client is not Ending.PERSON and find(old.conditions, REPAIR_READY) and not has_given_up:
        return Ending.REPAIR
    if by_a_client:
        return by_a_client
    if any(fault.boot_id != new.boot_id for fault in old.faults) or old.boot_id != new.boot_id:
        return Ending.REBOOT
    was_reset = new.last_reset_time.ToSeconds() >= new.record.outages[-1].start.seconds
    return Ending.RESET if was_reset or old.driver_load_id != new.driver_load_id else Ending.ITSELF
