"""What stands against a pod's devices. That is not their GPUs' `Ready`, which speaks of new pods and of whole GPUs."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from typing import Literal

from deviceapi.internal.vocabulary import CDI_READY, NVML_READY, READY, RELEASED, decides_readiness, is_cordon
from deviceapi.wire.device_v1alpha1 import Condition, Gpu
from deviceapi_client.job._devices import Device

Kind = Literal["fault", "monitor", "cordon", "gate", "unknown"]


@dataclass(frozen=True, kw_only=True)
class Problem:
    """One thing that stands against some of a pod's devices."""

    kind: Kind
    """The first two are reasons to stop. A cordon or a gate only keeps new pods away, and unknown may be well."""
    reason: str
    """One word, such as XidError."""
    message: str
    devices: tuple[Device, ...] = ()
    condition: str = ""
    """The type of the condition that says so, if it is no fault."""
    xid: int = 0
    recommended_action: str = ""
    since: datetime | None = None

    def __str__(self) -> str:
        cause = ": ".join(filter(None, (self.condition, self.message or self.reason)))
        return f"{', '.join(device.uuid for device in self.devices)}: {cause}"


def problems_of(devices: Sequence[Device], gpus: Mapping[str, Gpu]) -> dict[object, Problem]:
    """By what tells each from another, and from the next of its like. A GPU's is one for all of its MIG devices."""
    found: dict[object, Problem] = {}
    for device in devices:
        for scope, problem in _against(device, gpus):
            identity = scope, problem.kind, problem.condition or problem.reason, problem.xid, problem.since
            found[identity] = replace(problem, devices=(*found.get(identity, problem).devices, device))
    return found


def _against(device: Device, gpus: Mapping[str, Gpu]) -> Iterator[tuple[str, Problem]]:
    """Each with the UUID of what it is about."""
    # After a start with no database, they appear one by one, and each names its peers.
    peers = (link.peer_uuid for gpu in gpus.values() for link in gpu.status.hardware.links)
    if device.gpu_uuid not in gpus and (not gpus or device.gpu_uuid in peers):
        yield "", Problem(kind="unknown", reason="NotFoundYet", message="the server has yet to find it")
        return
    status = gpus.get(device.gpu_uuid, Gpu()).status
    slices = {mig.uuid for mig in status.hardware.mig_devices}
    if not status.discovered or (device.mig_profile and device.uuid not in slices):
        yield device.uuid, Problem(kind="fault", reason="DeviceGone", message="it is no longer on the node")
        return
    for fault in status.faults:
        if not device.mig_profile or fault.mig_uuid == device.uuid or fault.mig_uuid not in slices:
            problem = Problem(kind="fault", reason=fault.reason, message=fault.message, xid=fault.xid)
            problem = replace(problem, recommended_action=fault.recommended_action, since=fault.time.ToDatetime(UTC))
            yield fault.mig_uuid or device.gpu_uuid, problem
    gates = status.readiness_gates
    by_type = {each.type: each for each in status.conditions}
    for condition in (*by_type.values(), *(_not_true_yet(gate) for gate in gates if gate not in by_type)):
        if kind := _kind_of(condition, gates):
            yield device.gpu_uuid, _of_condition(kind, condition)


def _not_true_yet(gate: str) -> Condition:
    return Condition(type=gate, status="Unknown", reason="AwaitingGate", message="not True yet")


def _kind_of(condition: Condition, gates: Sequence[str]) -> Kind | None:
    type = condition.type
    if condition.status == "True" or type == READY or not decides_readiness(type, gates):
        return None
    if condition.status != "False":
        return "gate" if type in gates else "unknown"
    if type == NVML_READY:  # Otherwise it only repeats the faults.
        return "fault" if condition.reason == RELEASED else None
    return "cordon" if is_cordon(type) or type == CDI_READY else "monitor"


def _of_condition(kind: Kind, condition: Condition) -> Problem:
    return Problem(
        kind=kind,
        reason=condition.reason or condition.type,
        message=condition.message,
        condition=condition.type,
        recommended_action=condition.recommended_action,
        since=condition.last_transition_time.ToDatetime(UTC) if condition.HasField("last_transition_time") else None,
    )
