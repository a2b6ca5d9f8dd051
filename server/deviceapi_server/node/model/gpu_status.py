"""A GPU's record, as the server's part of its `Gpu` object."""

from collections.abc import Iterator, Sequence

from deviceapi.internal.vocabulary import CDI_READY, DEGRADED, NVML_READY, OFFERED, RELEASED
from deviceapi.wire.device_v1alpha1 import Condition, Fault, Gpu, GpuStatus
from deviceapi_server.node.health import actions, xids
from deviceapi_server.node.health.readiness import set_conditions
from deviceapi_server.node.model.allocatable import SPEC_INCOMPLETE
from deviceapi_server.node.model.gpu_record import GpuRecord

DRIVER_RELEASED = "DriverReleased"


def write_record(gpu: Gpu, record: GpuRecord, gates: Sequence[str]) -> None:
    """Puts the server's part into the object, and keeps the clients' part."""
    old = gpu.status
    faults = list(record.faults)
    new = GpuStatus(
        client_action=actions.client_action(old, gates),
        discovered=True,
        readiness_gates=gates,
        requests=old.requests,
        hardware=record.hardware,
        faults=faults,
        xids=[record.xids[code] for code in sorted(record.xids)],
        allocations=record.allocations,
        allocations_known=record.allocations_known,
        boot_id=record.boot_id,
        last_reset_time=record.reset_time,
        releases=record.releases.values(),
        driver_load_id=record.driver_load_id,
        vitals=record.vitals,
        checks=record.checks.values(),
        kernel_log_position=record.kernel_log_position,
    )
    # A fault outlives the instance that it named, and then stands against the whole GPU.
    instances = {mig.uuid for mig in record.hardware.mig_devices}
    of_the_whole = [fault for fault in faults if fault.mig_uuid not in instances]
    for mig in new.hardware.mig_devices:
        mig.healthy = not of_the_whole and all(fault.mig_uuid != mig.uuid for fault in faults)
    # What passed a gate before a reboot or a reset must pass it again.
    is_fresh = (old.boot_id, old.last_reset_time) != (new.boot_id, new.last_reset_time)
    clients = [condition for condition in old.conditions if not (is_fresh and condition.type in gates)]
    set_conditions(new, _servers_conditions(record, of_the_whole), clients, gates)
    new.recommended_action = actions.recommended_action(new, gates)
    gpu.metadata.ClearField("deletion_timestamp")  # It has come back before its finalizers let it go.
    gpu.spec.uuid = record.uuid
    gpu.status.CopyFrom(new)


def _servers_conditions(record: GpuRecord, faults: Sequence[Fault]) -> Iterator[Condition]:
    if faults:
        status = "False"
        reason = faults[0].reason
        message = "; ".join(fault.message for fault in faults)
    elif record.releases:
        status = "False"
        reason = RELEASED
        message = "the driver is released for this GPU"
    elif record.unmonitored:
        status = "Unknown"
        reason = record.unmonitored.reason
        message = record.unmonitored.message
    else:
        status = "True"
        reason = "Responding"
        message = ""
    yield Condition(type=NVML_READY, status=status, reason=reason, message=message)
    if record.cdi_problem:
        yield Condition(type=CDI_READY, status="False", reason=SPEC_INCOMPLETE, message=record.cdi_problem)
    if record.is_excluded:
        yield Condition(type=OFFERED, status="False", reason="Excluded", message="not offered: --exclude-gpus names it")
    elif record.withheld:
        message = f"not offered: {min(record.withheld.values())}"
        yield Condition(type=OFFERED, status="False", reason="HeldUnderEarlierSettings", message=message)
    if warnings := [*record.warnings, *record.vital_warnings]:
        yield Condition(
            type=DEGRADED,
            status="True",
            reason=warnings[0].reason,
            message="; ".join(warning.message for warning in warnings),
            recommended_action=xids.gravest_warning([warning.action for warning in warnings]),
        )
