"""Works out the events of a write from the object's states before and after it."""

from collections.abc import Iterator, Mapping, Sequence
from datetime import UTC, datetime
from typing import Any, NamedTuple

from deviceapi.health import gpu_findings, node_findings
from deviceapi.internal import burn_ins
from deviceapi.internal.codec.event_notes import CRITICAL, INFO, WARNING
from deviceapi.internal.fleet.repairs import NEEDS_PERSON, PROGRESS
from deviceapi.internal.vocabulary import (
    DEGRADED,
    DRIVER_RELEASED,
    NICS_READY,
    NVML_READY,
    READY,
    REBOOTED,
    RELEASED,
    SERVER_WRITER,
    UNREACHABLE,
    is_check,
    is_cordon,
)
from deviceapi.wire.device_v1alpha1 import Condition, Fault, Gpu, GpuNodeStatus, GpuStatus, Hardware, NicStatus
from deviceapi_server.api.conditions import find
from deviceapi_server.history.pruner import Origin
from deviceapi_server.node.health import xids
from deviceapi_server.node.health.faults import key_of
from deviceapi_server.node.model.devices import has_new_driver

_BURN_IN_SEVERITIES: dict[str, str] = {burn_ins.Verdict.FAILED: CRITICAL, burn_ins.Verdict.NOT_RUN: WARNING}


class EventDraft(NamedTuple):
    """What an Event will say. The recorder makes a new Event of it, or adds it to the count of an earlier one."""

    reason: str
    message: str
    severity: str = INFO
    writer: str = SERVER_WRITER
    origin: Origin = Origin.NODE
    condition: str = ""
    xid: int = 0
    times: int = 1
    """It is 0 for a draft that only adds the kernel's line to an Xid that has been counted."""
    time: datetime | None = None
    """When it happened, if not now. An Xid may have been logged while the server was down."""
    report: bytes = b""
    """An encoded JobReport, since a draft must be hashable."""


def of_gpu(old: GpuStatus, new: GpuStatus, writer: str) -> Iterator[EventDraft]:
    """Yields the events of a change to a Gpu, with causes before their effects."""
    is_rebooted = old.boot_id not in ("", new.boot_id)
    this_boot = GpuStatus() if is_rebooted else old
    if is_rebooted:
        yield EventDraft(REBOOTED, "the node has rebooted")
    if has_new_driver(old.hardware, new.hardware):
        yield EventDraft(
            "DriverChanged", f"its driver was {old.hardware.driver_version}, and is {new.hardware.driver_version}"
        )
    yield from _releases(this_boot, new)
    if new.HasField("last_reset_time") and new.last_reset_time != this_boot.last_reset_time:
        yield EventDraft("Reset", "the GPU has been reset")
    for fault in _lacking_in(new.faults, old.faults):
        if writer == SERVER_WRITER:
            yield EventDraft("Recovered", f"this fault has ended: {_describe(fault)}")
        else:
            yield EventDraft("Cleared", f"this fault was cleared: {_describe(fault)}", INFO, writer)
    yield from _faults_and_xids(_lacking_in(old.faults, new.faults), this_boot, new)
    yield from _burn_ins(old, new)
    for before, after in _changed_conditions(old.conditions, new.conditions):
        if not _follows_from_the_rest(before, after):
            is_bad = after is not None and any(finding.condition == after.type for finding in gpu_findings(new))
            yield _of_condition(before, after, writer, is_bad=is_bad)
        if after and after.detail == UNREACHABLE and not (before and before.detail == UNREACHABLE):
            yield EventDraft(UNREACHABLE, f"it takes no new pods until it answers: {after.message}", CRITICAL)


def of_new_gpu(gpu: Gpu, earlier: Mapping[str, Hardware]) -> Iterator[EventDraft]:
    address = gpu.status.hardware.pci_address
    in_its_slot = [
        uuid for uuid in earlier if uuid != gpu.spec.uuid and address and earlier[uuid].pci_address == address
    ]
    for uuid in in_its_slot[-1:]:
        yield EventDraft(
            "Replaced", f"it has taken the place of {uuid}, serial {earlier[uuid].serial or 'unknown'}, at {address}"
        )


def of_node(old: GpuNodeStatus, new: GpuNodeStatus, writer: str) -> Iterator[EventDraft]:
    known = {(each.pci_address, each.code): each for each in old.sxids}
    is_same_boot = old.boot_id == new.boot_id
    for fault in _lacking_in(new.faults, old.faults):
        yield EventDraft("Recovered", f"this fault has ended: {fault.message}")
    for record in new.sxids:
        before = known.get((record.pci_address, record.code)) if is_same_boot else None
        count = record.count - (before.count if before else 0)
        if count > 0:
            yield EventDraft("Sxid", record.line, CRITICAL if record.fatal else WARNING, xid=record.code, times=count)
    for earlier, later in _changed_conditions(old.conditions, new.conditions):
        if not is_check(_type_of(earlier, later)):
            is_bad = later is not None and any(finding.condition == later.type for finding in node_findings(new))
            yield _of_condition(earlier, later, writer, is_bad=is_bad)
        # Ready only sums up the checks. A check that passes appears and vanishes with its subject, which is no event.
        elif (_is_failing(earlier) or _is_failing(later)) and _type_of(earlier, later) != READY:
            yield _of_condition(earlier, later, SERVER_WRITER, is_bad=_is_failing(later))


def of_nic(old: NicStatus, new: NicStatus) -> Iterator[EventDraft]:
    before = {problem.reason: problem for problem in old.problems}
    after = {problem.reason: problem for problem in new.problems}
    for reason, problem in (before | after).items():
        if reason not in before:
            yield EventDraft(reason, problem.message, WARNING)
        elif reason not in after:
            yield EventDraft("Recovered", f"this problem has ended: {problem.message}")


def of_auxiliary(old: Any, new: Any) -> Iterator[EventDraft]:
    for before, after in _changed_conditions(old.conditions, new.conditions):
        if before:
            yield _of_condition(before, after, SERVER_WRITER, is_bad=_is_failing(after))


def _is_failing(check: Condition | None) -> bool:
    return check is not None and check.status != "True"


def _releases(old: GpuStatus, new: GpuStatus) -> Iterator[EventDraft]:
    before = {release.id: release for release in old.releases}
    after = {release.id: release for release in new.releases}
    for id, release in (before | after).items():
        writer = release.writer or SERVER_WRITER
        if id not in before:
            yield EventDraft(RELEASED, "the driver is released for this GPU", INFO, writer, Origin.WRITE)
        if id not in after:
            yield EventDraft("ReleaseEnded", "its release has ended", INFO, writer, Origin.WRITE)


def _burn_ins(old: GpuStatus, new: GpuStatus) -> Iterator[EventDraft]:
    known = {each.id for each in old.burn_ins}
    for each in (each for each in new.burn_ins if each.id not in known):
        severity = _BURN_IN_SEVERITIES.get(each.verdict, INFO)
        message = f"{each.cause}: {burn_ins.describe(each)}" if each.cause else burn_ins.describe(each)
        yield EventDraft(f"BurnIn{each.verdict}", message, severity, each.writer, Origin.WRITE)


def _lacking_in(these: Sequence[Fault], others: Sequence[Fault]) -> list[Fault]:
    """Returns the faults of `others` that `these` do not have."""
    present = set(map(key_of, these))
    return [fault for fault in others if key_of(fault) not in present]


def _describe(fault: Fault) -> str:
    return f"{fault.message} (on {fault.mig_uuid})" if fault.mig_uuid else fault.message


def _faults_and_xids(new_faults: list[Fault], old: GpuStatus, new: GpuStatus) -> Iterator[EventDraft]:
    """Yields one event for an Xid and the fault that it brings, and one for each other new fault."""
    known = {record.code: record for record in old.xids}
    reported = set()
    for record in new.xids:
        before = known.get(record.code)
        count = record.count - (before.count if before else 0)
        if count > 0 or (before and before.line != record.line):
            reported.add(record.code)
            faults = [fault for fault in new.faults if fault.xid == record.code]
            message = "; ".join(map(_describe, faults)) or xids.describe(record.code)
            message += f"; the kernel says: {record.line}" if record.line else ""
            reason, severity = (faults[0].reason, CRITICAL) if faults else ("Xid", WARNING)
            time = record.times[-1].ToDatetime(UTC) if record.times else None
            yield EventDraft(reason, message, severity, xid=record.code, times=max(count, 0), time=time)
    for fault in new_faults:
        if fault.xid not in reported:
            yield EventDraft(fault.reason, _describe(fault), CRITICAL, xid=fault.xid)


def _changed_conditions(
    old: Sequence[Condition], new: Sequence[Condition]
) -> Iterator[tuple[Condition | None, Condition | None]]:
    earlier = {condition.type: condition for condition in old}
    for after in new:
        before = earlier.pop(after.type, None)
        if before is None or _has_changed(before, after):
            yield before, after
    yield from ((before, None) for before in earlier.values())


def _has_changed(before: Condition, after: Condition) -> bool:
    has_new_writer = before.writer != after.writer
    # Only these say in their message what they are about.
    has_new_cause = (after.type in (DEGRADED, NICS_READY) or is_cordon(after.type)) and before.message != after.message
    has_new_detail = after.type == NVML_READY and before.detail != after.detail
    return (
        (before.status, before.reason) != (after.status, after.reason)
        or has_new_detail
        or has_new_writer
        or has_new_cause
    )


def _type_of(before: Condition | None, after: Condition | None) -> str:
    return next(each.type for each in (after, before) if each)


def _follows_from_the_rest(before: Condition | None, after: Condition | None) -> bool:
    """Ready only sums up, and NVMLReady is False only for faults and releases, which have events of their own."""
    type = _type_of(before, after)
    if type != NVML_READY:
        return type == READY
    was, now = (each.status if each else "True" for each in (before, after))
    return not (now == "Unknown" or (was, now) == ("Unknown", "True"))


def _of_condition(before: Condition | None, after: Condition | None, writer: str, *, is_bad: bool) -> EventDraft:
    type = _type_of(before, after)
    both = [each for each in (before, after) if each]
    is_a_clients = writer != SERVER_WRITER or any(
        each.writer != SERVER_WRITER or each.reason == DRIVER_RELEASED for each in both
    )
    origin = Origin.WRITE if is_a_clients else Origin.NODE
    if after is None:
        was = "".join(f"{each.status} ({each.reason})" if each.reason else each.status for each in both)
        return EventDraft("ConditionRemoved", f"{type} is removed; it was {was}", INFO, writer, origin, type)
    message = f"{type} is {after.status}" + (f": {after.message}" if after.message else "")
    is_bad |= (type, after.reason) == (PROGRESS, NEEDS_PERSON)
    return EventDraft(after.reason or "ConditionChanged", message, WARNING if is_bad else INFO, writer, origin, type)


def readiness_of(obj: Any) -> str:
    return ready.status if (ready := find(obj.status.conditions, READY)) else ""
