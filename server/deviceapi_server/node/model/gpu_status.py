"""Writes a GPU's record into the server's part of its `Gpu` object."""

from collections.abc import Iterator, Sequence
from datetime import datetime
from typing import NamedTuple

from deviceapi.health import action_rank, gpu_findings
from deviceapi.internal.records import Ending
from deviceapi.internal.vocabulary import (
    CDI_READY,
    DEGRADED,
    GPU_MISSING,
    NIC_READY,
    NIC_WARNING,
    NVML_READY,
    OFFERED,
    RELEASED,
    REPEATED_FAULTS,
    UNREACHABLE,
)
from deviceapi.wire.device_v1alpha1 import Condition, Fault, Gpu, GpuStatus, Vitals
from deviceapi_server.node.health import actions
from deviceapi_server.node.health.readiness import set_conditions
from deviceapi_server.node.model.allocatable import SPEC_INCOMPLETE
from deviceapi_server.node.model.gates import Gates, conditions_that_stand
from deviceapi_server.node.model.gpu_record import GpuRecord, HealthNote, only_bests
from deviceapi_server.node.model.service import outages


class NicEffects(NamedTuple):
    """The problems of the network ports that a GPU uses."""

    warnings: tuple[HealthNote, ...] = ()
    failures: tuple[HealthNote, ...] = ()
    """Those that keep new pods off it."""


class FromTheNode(NamedTuple):
    """What counts against a GPU that is none of its own doing."""

    conditions: Sequence[Condition]
    nics: NicEffects


def write_record(
    gpu: Gpu, record: GpuRecord, gates: Gates, around: FromTheNode, now: datetime, *, ending: Ending | None = None
) -> None:
    """Puts the server's part into the object, and keeps the clients' part."""
    old = gpu.status
    faults = list(record.faults)
    new = GpuStatus(
        client_action=old.client_action,
        discovered=True,
        requests=old.requests,
        hardware=record.hardware,
        faults=faults,
        monotonic_unwatched_times=record.faults.unwatched_times,
        xids=[record.xids[code] for code in sorted(record.xids)],
        allocations=record.allocations,
        allocations_known=record.allocations_known,
        boot_id=record.boot_id,
        last_reset_time=record.reset_time,
        releases=record.releases.values(),
        driver_load_id=record.driver_load_id,
        vitals=record.vitals,
        vitals_outdated=record.vitals_outdated,
        checks=record.checks.values(),
        kernel_log_position=record.kernel_log_mark.number + 1 if record.kernel_log_mark.HasField("number") else 0,
        kernel_log_mark=record.kernel_log_mark if record.kernel_log_mark.lines else None,
        monotonic_unreachable_since=record.unreachable_since,
        running_burn_in=record.running_burn_in,
        burn_ins=record.burn_ins,
        record=old.record,
        vitals_at_fault=_vitals_at_fault(old, record),
    )
    new.readiness_gates.extend(gates.of(old, new, record))
    for time in record.corrected_pcie_errors:
        new.corrected_pcie_error_times.add().FromDatetime(time)
    faulty_migs = {finding.mig_uuid for finding in gpu_findings(new) if finding.mig_uuid} if faults else set()
    whole_gpu_faults = [fault for fault in faults if fault.mig_uuid not in faulty_migs]
    for mig in new.hardware.mig_devices:
        mig.healthy = not whole_gpu_faults and mig.uuid not in faulty_migs
    set_conditions(new, _servers_conditions(record, whole_gpu_faults, around), conditions_that_stand(old, new))
    new.recommended_action = actions.recommended_action(new)
    record.tally.write_into(new.record)
    outages.update(old, new, now, ending)
    gpu.metadata.ClearField("deletion_timestamp")  # A removed GPU may come back before its finalizers let it go.
    gpu.spec.uuid = record.uuid
    gpu.status.CopyFrom(new)


def _vitals_at_fault(old: GpuStatus, record: GpuRecord) -> Vitals | None:
    """Vitals follow an Xid by a moment, so they are taken again for as long as the fault stands and they are read."""
    has_own_fault = any(
        fault.reason not in (REPEATED_FAULTS, GPU_MISSING) and not fault.of_the_node for fault in record.faults
    )
    is_read = record.vitals != only_bests(record.vitals) and not record.vitals.unreadable and not record.vitals_outdated
    if has_own_fault and (is_read or not old.faults):
        return record.vitals
    return old.vitals_at_fault if old.HasField("vitals_at_fault") else None


def _servers_conditions(record: GpuRecord, faults: Sequence[Fault], around: FromTheNode) -> Iterator[Condition]:
    yield _nvml_ready(record, faults)
    yield from around.conditions
    if failures := around.nics.failures:
        message = "; ".join(failure.message for failure in failures)
        yield Condition(type=NIC_READY, status="False", reason=failures[0].reason, message=message)
    if record.cdi_problem:
        yield Condition(type=CDI_READY, status="False", reason=SPEC_INCOMPLETE, message=record.cdi_problem)
    if record.is_excluded:
        yield Condition(type=OFFERED, status="False", reason="Excluded", message="not offered: --exclude-gpus names it")
    elif why := record.why_stuck_in_a_test:
        yield Condition(type=OFFERED, status="False", reason="BurnInStuck", message=f"not offered: {why}")
    elif record.withheld:
        message = f"not offered: {min(record.withheld.values())}"
        yield Condition(type=OFFERED, status="False", reason="HeldUnderEarlierSettings", message=message)
    if warnings := [*record.warnings, *record.vital_warnings, *record.offender_warnings, *around.nics.warnings]:
        yield Condition(
            type=DEGRADED,
            status="True",
            reason=warnings[0].reason,
            detail=NIC_WARNING if around.nics.warnings else "",
            message="; ".join(warning.message for warning in warnings),
            recommended_action=max((warning.action for warning in warnings), key=action_rank),
        )


def _nvml_ready(record: GpuRecord, faults: Sequence[Fault]) -> Condition:
    if faults:
        message = "; ".join(fault.message for fault in faults)
        return Condition(type=NVML_READY, status="False", reason=faults[0].reason, message=message)
    if record.releases:
        return Condition(
            type=NVML_READY, status="False", reason=RELEASED, message="the driver is released for this GPU"
        )
    if why := record.unmonitored:
        detail = UNREACHABLE if record.is_unreachable else ""
        return Condition(type=NVML_READY, status="Unknown", reason=why.reason, detail=detail, message=why.message)
    return Condition(type=NVML_READY, status="True", reason="Responding")
