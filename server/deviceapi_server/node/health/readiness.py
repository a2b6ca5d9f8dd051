"""How a discovered GPU's conditions sum up to `Ready`."""

from collections.abc import Iterable, Sequence

from deviceapi.internal.vocabulary import READY, SERVER_CONDITIONS, SERVER_WRITER, decides_readiness
from deviceapi.wire.device_v1alpha1 import Condition, Gpu, GpuStatus
from deviceapi_server.api.conditions import find

_MESSAGE_LENGTH = 1024


def set_conditions(
    status: GpuStatus, servers: Iterable[Condition], clients: Iterable[Condition], gates: Sequence[str]
) -> None:
    """Makes the status hold `Ready`, the server's other conditions and the clients', in that order."""
    parts = [condition for condition in servers if condition.type != READY]
    parts += [condition for condition in clients if condition.type not in SERVER_CONDITIONS]
    summed = GpuStatus(conditions=[_sum_up(parts, gates), *parts])
    ready_of(summed).writer = SERVER_WRITER
    status.ClearField("conditions")
    status.MergeFrom(summed)


def _sum_up(conditions: Sequence[Condition], gates: Sequence[str]) -> Condition:
    verdicts = [each for each in conditions if decides_readiness(each.type, gates)]
    closed = [
        Condition(type=gate, status="False", reason="AwaitingGate", message="not True yet")
        for gate in gates
        if (condition := find(conditions, gate)) is None or condition.status == "Unknown"
    ]
    for status in ("False", "Unknown"):
        if causes := [each for each in (*verdicts, *closed) if each.status == status]:
            message = "; ".join(f"{each.type}: {each.message or each.reason or status}" for each in causes)
            reason = causes[0].reason or causes[0].type
            return Condition(type=READY, status=status, reason=reason, message=message[:_MESSAGE_LENGTH])
    return Condition(type=READY, status="True", reason="InService")


def ready_of(status: GpuStatus) -> Condition:
    """The sum, of a status that `set_conditions` has been over."""
    ready = find(status.conditions, READY)
    assert ready is not None
    return ready


def reasons_out_of_service(gpu: Gpu) -> dict[str, str]:
    """By the UUID of the GPU and of each of its MIG devices: why it is out, or an empty text if it is in service."""
    ready = ready_of(gpu.status)
    faults = gpu.status.faults
    of_them_all = ready.message if ready.status == "False" else ""
    # Offered whole, a GPU includes its faulty MIG devices.
    reasons = {gpu.spec.uuid: of_them_all or "; ".join(fault.message for fault in faults)}
    for mig in gpu.status.hardware.mig_devices:
        reasons[mig.uuid] = of_them_all or "; ".join(fault.message for fault in faults if fault.mig_uuid == mig.uuid)
    return reasons
