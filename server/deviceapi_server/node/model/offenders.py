"""Finds the GPUs that keep failing, and those on which unrelated jobs keep having trouble."""

from collections.abc import Iterable, Mapping
from dataclasses import replace
from datetime import datetime

from deviceapi.health import Action, Source
from deviceapi.internal.vocabulary import GPU_MISSING, REPEATED_FAULTS
from deviceapi.wire.device_v1alpha1 import Fault
from deviceapi_server.config.checks import FAIL, OFF, REPEATED_FAULTS_CHECK, SUSPECTED_BY_JOBS_CHECK, WARN, CheckRule
from deviceapi_server.node.health import signals
from deviceapi_server.node.model.gpu_record import GpuRecord, HealthNote
from deviceapi_server.node.model.service.tally import ENOUGH

APPLICATION_XIDS = (13, 31, 43)
"""A program's own bug causes these, and so can a GPU that is going bad."""
STORM_SECONDS = 600
_SUSPECTED_BY_JOBS = "SuspectedByJobs"


def with_new_fault_counted(before: GpuRecord | None, after: GpuRecord, now: datetime) -> GpuRecord:
    """A fault is a separate one if no other stands, and the last began over ten minutes ago."""
    time = int(now.timestamp())
    is_new = before is not None and any(map(_counts, after.faults)) and not any(map(_counts, before.faults))
    if not is_new or any(abs(time - each) <= STORM_SECONDS for each in after.tally.fault_times[-1:]):
        return after
    return replace(after, tally=after.tally.with_fault(time))


def judged(record: GpuRecord, gpus: Iterable[GpuRecord], rules: Mapping[str, CheckRule], now: datetime) -> GpuRecord:
    """Returns the record with its fault and its warnings as a repeat offender."""
    rule = rules[REPEATED_FAULTS_CHECK]
    recent = [time for time in record.tally.fault_times if now.timestamp() - time <= rule.clear_after_seconds]
    message = f"it has had {ENOUGH} separate hardware faults within {rule.clear_after_seconds / 86_400:g} days"
    standing = next((fault for fault in record.faults if fault.reason == REPEATED_FAULTS), None)
    faults = record.faults
    if rule.action != FAIL:
        faults = faults.without_reason(REPEATED_FAULTS) if standing else faults
    elif standing is None and len(recent) >= ENOUGH:
        faults = faults.with_report(_fault(message, record.boot_id, now))
    elif standing and standing.boot_id != record.boot_id:  # Otherwise it would seem to await the first probe.
        faults = faults.with_report(_fault(standing.message, record.boot_id, now))
    warnings = []
    if rule.action == WARN and len(recent) >= ENOUGH:
        warnings.append(HealthNote(REPEATED_FAULTS, message, Action.NONE))
    if _is_suspected_by_jobs(record, gpus, rules[SUSPECTED_BY_JOBS_CHECK], now):
        message = "several unrelated jobs have had errors on it or reported it, and not its siblings"
        warnings.append(HealthNote(_SUSPECTED_BY_JOBS, message, Action.NONE))
    return replace(record, faults=faults, record_warnings=tuple(warnings))


def forgiven(record: GpuRecord) -> GpuRecord:
    """Forgets what has made it an offender, since a person has looked at it."""
    reasons = {each.reason for each in record.faults} | {each.reason for each in record.record_warnings}
    tally = record.tally._replace(fault_times=()) if REPEATED_FAULTS in reasons else record.tally
    tally = tally._replace(troubles=()) if _SUSPECTED_BY_JOBS in reasons else tally
    return replace(record, tally=tally, record_warnings=())


def _counts(fault: Fault) -> bool:
    """The node's faults and the fabric's are not this GPU's doing, and a GPU may be missing on purpose."""
    is_of_the_fabric = fault.source == Source.CHECK and fault.spares_running_pods
    is_absence = fault.reason in (GPU_MISSING, signals.GPU_UNREADABLE)
    return not (fault.of_the_node or is_of_the_fabric or is_absence or fault.reason == REPEATED_FAULTS)


def _fault(message: str, boot_id: str, now: datetime) -> Fault:
    fault = Fault(reason=REPEATED_FAULTS, message=message, source=Source.CHECK, boot_id=boot_id)
    fault.recommended_action = Action.CONTACT_SUPPORT
    fault.time.FromDatetime(now)
    return fault


def _is_suspected_by_jobs(record: GpuRecord, gpus: Iterable[GpuRecord], rule: CheckRule, now: datetime) -> bool:
    def jobs_on(gpu: GpuRecord) -> set[str]:
        return {job for job, time in gpu.tally.troubles if now.timestamp() - time <= rule.clear_after_seconds}

    if rule.action == OFF or len(record.tally.troubles) < ENOUGH:
        return False
    siblings = [jobs_on(gpu) for gpu in gpus if gpu.uuid != record.uuid]
    # Where jobs often have bugs, every GPU collects some. With no sibling, nothing tells the two apart.
    stands_out = bool(siblings) and all(len(jobs) <= 1 for jobs in siblings)
    return stands_out and len(jobs_on(record).difference(*siblings)) >= ENOUGH
