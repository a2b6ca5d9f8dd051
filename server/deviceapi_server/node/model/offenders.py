"""Finds the GPUs that keep failing, and those on which unrelated jobs keep having trouble."""

import re
from collections.abc import Iterable, Mapping
from dataclasses import replace
from datetime import datetime

from deviceapi.health import Action, Source
from deviceapi.internal.vocabulary import GPU_MISSING, RECOVERY_XID, REPEATED_FAULTS, SUSPECTED_BY_JOBS
from deviceapi.wire.device_v1alpha1 import Fault
from deviceapi_server.config.checks import FAIL, OFF, REPEATED_FAULTS_CHECK, SUSPECTED_BY_JOBS_CHECK, WARN, CheckRule
from deviceapi_server.node.health import signals
from deviceapi_server.node.model.gpu_record import GpuRecord, HealthNote
from deviceapi_server.node.model.service.tally import REPEAT_THRESHOLD

APPLICATION_XIDS = (13, 31, 43)
"""A program's own bug causes these, and so can a GPU that is going bad."""
STORM_SECONDS = 600
_NOT_COUNTED = (GPU_MISSING, signals.GPU_UNREADABLE, "Slowdown", REPEATED_FAULTS)


def with_new_fault_counted(after: GpuRecord, gpus: Mapping[str, GpuRecord], now: datetime) -> GpuRecord:
    """`gpus` has the records from before. A fault is a separate one if no other stands, or began just now."""
    before = gpus.get(after.uuid)
    new = list(filter(_counts, after.faults))
    if before is None or not new or any(map(_counts, before.faults)):
        return after
    time = int(now.timestamp())
    # One GPU's failure often brings the same Xid on its peers.
    just_begun = (each for gpu in gpus.values() for each in gpu.faults if time - each.time.seconds <= STORM_SECONDS)
    is_a_siblings = {(each.reason, each.xid) for each in new} <= {(each.reason, each.xid) for each in just_begun}
    if is_a_siblings or any(abs(time - each) <= STORM_SECONDS for each in after.tally.fault_times[-1:]):
        return after
    return replace(after, tally=after.tally.with_fault(time))


def judged(record: GpuRecord, gpus: Iterable[GpuRecord], rules: Mapping[str, CheckRule], now: datetime) -> GpuRecord:
    """Returns the record with its fault and its warnings as a repeat offender."""
    rule = rules[REPEATED_FAULTS_CHECK]
    recent = [time for time in record.tally.fault_times if now.timestamp() - time <= rule.clear_after_seconds]
    message = (
        f"it has had {REPEAT_THRESHOLD} separate hardware faults within {rule.clear_after_seconds / 86_400:g} days"
    )
    standing = next((fault for fault in record.faults if fault.reason == REPEATED_FAULTS), None)
    faults = record.faults
    if rule.action != FAIL:
        faults = faults.without_reason(REPEATED_FAULTS) if standing else faults
    elif standing is None and len(recent) >= REPEAT_THRESHOLD:
        faults = faults.with_report(_fault(message, record.boot_id, now))
    elif standing and standing.boot_id != record.boot_id:  # Otherwise it would seem to await the first probe.
        faults = faults.with_report(_fault(standing.message, record.boot_id, now))
    warnings = []
    if rule.action == WARN and len(recent) >= REPEAT_THRESHOLD:
        warnings.append(HealthNote(REPEATED_FAULTS, message, Action.NONE))
    if _is_suspected_by_jobs(record, gpus, rules[SUSPECTED_BY_JOBS_CHECK], now):
        message = "several unrelated jobs have had errors on it or reported it, and not its siblings"
        warnings.append(HealthNote(SUSPECTED_BY_JOBS, message, Action.NONE))
    return replace(record, faults=faults, offender_warnings=tuple(warnings))


def forgiven(record: GpuRecord) -> GpuRecord:
    """Forgets what has made it an offender, since a person has looked at it."""
    reasons = {each.reason for each in record.faults} | {each.reason for each in record.offender_warnings}
    tally = record.tally._replace(fault_times=()) if REPEATED_FAULTS in reasons else record.tally
    tally = tally._replace(troubles=()) if SUSPECTED_BY_JOBS in reasons else tally
    return replace(record, tally=tally, offender_warnings=())


def _counts(fault: Fault) -> bool:
    """Leaves out what is not this GPU's doing: the node, the fabric, the cooling, and a GPU taken out on purpose."""
    is_advice = fault.xid == RECOVERY_XID or fault.reason == signals.RECOVERY_REQUIRED
    is_advice_for_the_node = is_advice and fault.recommended_action != Action.COMPONENT_RESET
    is_of_the_fabric = fault.spares_running_pods and (is_advice or fault.source == Source.CHECK)
    return not (fault.of_the_node or is_advice_for_the_node or is_of_the_fabric or fault.reason in _NOT_COUNTED)


def _fault(message: str, boot_id: str, now: datetime) -> Fault:
    fault = Fault(reason=REPEATED_FAULTS, message=message, source=Source.CHECK, boot_id=boot_id)
    fault.recommended_action = Action.CONTACT_SUPPORT
    fault.time.FromDatetime(now)
    return fault


def _is_suspected_by_jobs(record: GpuRecord, gpus: Iterable[GpuRecord], rule: CheckRule, now: datetime) -> bool:
    def jobs_on(gpu: GpuRecord) -> set[str]:
        """The jobs of a sweep begin with the same word, and share their bugs."""
        recent = (job for job, time in gpu.tally.troubles if now.timestamp() - time <= rule.clear_after_seconds)
        return {re.sub(r"(/[^-]*).*", r"\1", job) for job in recent}

    if rule.action == OFF or len(record.tally.troubles) < REPEAT_THRESHOLD:
        return False
    siblings = [jobs_on(gpu) for gpu in gpus if gpu.uuid != record.uuid]
    # Where jobs often have bugs, every GPU collects some. With no sibling, nothing tells the two apart.
    stands_out = bool(siblings) and all(len(jobs) <= 1 for jobs in siblings)
    return stands_out and len(jobs_on(record).difference(*siblings)) >= REPEAT_THRESHOLD
