"""Sums up a discovered GPU's findings as its `Ready` condition, and as a verdict on each of its devices."""

from collections.abc import Iterable

from deviceapi.health import Severity, Source, gpu_findings
from deviceapi.internal.vocabulary import NVML_READY, READY, SERVER_CONDITIONS, SERVER_WRITER
from deviceapi.wire.device_v1alpha1 import Condition, Gpu, GpuStatus
from deviceapi_server.api.conditions import find

_MESSAGE_LENGTH = 1024


def set_conditions(status: GpuStatus, servers: Iterable[Condition], clients: Iterable[Condition]) -> None:
    """Makes the status hold `Ready`, the server's other conditions and the clients', in that order."""
    parts = [condition for condition in servers if condition.type != READY]
    parts += [condition for condition in clients if condition.type not in SERVER_CONDITIONS]
    copied = GpuStatus(conditions=[Condition(type=READY), *parts])
    status.ClearField("conditions")
    status.MergeFrom(copied)
    ready_of(status).CopyFrom(_sum_up(status))
    ready_of(status).writer = SERVER_WRITER


def _sum_up(status: GpuStatus) -> Condition:
    """Names the causes in the order of the conditions, so that the reason does not change as more are added."""
    found = [finding for finding in gpu_findings(status) if not finding.mig_uuid]
    # NVMLReady speaks for the hardware faults.
    blocking = {NVML_READY if each.is_hardware_fault else each.condition for each in found if each.is_out_of_service}
    causes = [each for each in status.conditions if each.type in blocking and each.status == "False"]
    causes += [
        Condition(type=finding.condition, status="False", reason=finding.reason, message=finding.message)
        for finding in found
        if finding.source is Source.DRIVER and finding.severity is Severity.HOLD
    ]
    causes += [
        Condition(type=finding.condition, status="False", reason="AwaitingGate", message="not True yet")
        for finding in found
        if finding.source is Source.GATE
    ]
    if not causes:
        unknown = {finding.condition for finding in found if finding.severity is Severity.UNKNOWN}
        causes = [condition for condition in status.conditions if condition.type in unknown]
    if not causes:
        return Condition(type=READY, status="True", reason="InService")
    message = "; ".join(f"{each.type}: {each.message or each.reason or each.status}" for each in causes)
    first = causes[0]
    return Condition(
        type=READY, status=first.status, reason=first.reason or first.type, message=message[:_MESSAGE_LENGTH]
    )


def ready_of(status: GpuStatus) -> Condition:
    """Returns the `Ready` condition of a status that `set_conditions` has filled."""
    ready = find(status.conditions, READY)
    assert ready is not None
    return ready


def reasons_out_of_service(gpu: Gpu) -> dict[str, str]:
    """Maps the UUID of the GPU and of each MIG device to why it is out of service, or to an empty text if it is not."""
    ready = ready_of(gpu.status)
    mig_uuids = [mig.uuid for mig in gpu.status.hardware.mig_devices]
    if ready.status == "False":
        return dict.fromkeys((gpu.spec.uuid, *mig_uuids), ready.message)
    mig_faults = [finding for finding in gpu_findings(gpu.status) if finding.mig_uuid] if mig_uuids else []
    # A GPU that is offered whole includes its faulty MIG devices.
    reasons = {gpu.spec.uuid: "; ".join(fault.message for fault in mig_faults)}
    for uuid in mig_uuids:
        reasons[uuid] = "; ".join(fault.message for fault in mig_faults if fault.mig_uuid == uuid)
    return reasons
