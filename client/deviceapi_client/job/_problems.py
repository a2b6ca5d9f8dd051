"""Turns the findings about a pod's devices into the problems that its job is told of."""

from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from datetime import datetime
from typing import Literal

from deviceapi.health import ActionName, Finding, Scope, Severity, Source, findings
from deviceapi.wire.device_v1alpha1 import Gpu
from deviceapi_client.job._devices import Device

Kind = Literal["fault", "monitor", "cordon", "gate", "unknown", "warning"]


@dataclass(frozen=True, kw_only=True)
class Problem:
    """One thing that counts against some of a pod's devices."""

    kind: Kind
    """`fault` and `monitor` are reasons to stop. `cordon` and `gate` only keep new pods away. A `warning` slows."""
    reason: str
    """One word, such as XidError."""
    message: str
    devices: tuple[Device, ...] = ()
    scope: Scope = Scope.GPU
    """Whether it is of a MIG device, a GPU or the whole node."""
    condition: str = ""
    """The type of the condition that says so. Empty for a hardware fault."""
    xid: int = 0
    recommended_action: ActionName = ""
    since: datetime | None = None

    def __str__(self) -> str:
        cause = ": ".join(filter(None, (self.condition, self.message or self.reason)))
        return f"{', '.join(device.uuid for device in self.devices)}: {cause}"


def problems_of(devices: Sequence[Device], gpus: Mapping[str, Gpu]) -> dict[Hashable, Problem]:
    """Returns the devices' problems, each under a key that stays the same for as long as that problem lasts.

    A problem of a whole GPU, or of the node, is listed once, however many of the pod's devices it concerns.
    """
    found: dict[Hashable, Problem] = {}
    for device in devices:
        for subject, problem in _problems_of_device(device, gpus):
            key = _key_of(subject, problem)
            earlier_devices = found[key].devices if key in found else ()
            found[key] = replace(problem, devices=(*earlier_devices, device))
    return found


def _key_of(subject: str, problem: Problem) -> Hashable:
    what = problem.kind, problem.condition or problem.reason, problem.xid
    if problem.scope is Scope.NODE:  # Each GPU has a copy, with a time of its own.
        return what, problem.message
    # One condition holds all of a GPU's warnings, so a further one shows only in its message.
    return subject, what, problem.since, problem.message if problem.kind == "warning" else ""


def _problems_of_device(device: Device, gpus: Mapping[str, Gpu]) -> Iterator[tuple[str, Problem]]:
    """Yields each problem with the UUID of the GPU or MIG device that it is about."""
    # A server that starts with no database lists its GPUs one by one, and each of them names its peers.
    peers = (link.peer_uuid for gpu in gpus.values() for link in gpu.status.hardware.links)
    if device.gpu_uuid not in gpus and (not gpus or device.gpu_uuid in peers):
        yield "", Problem(kind="unknown", reason="NotFoundYet", message="the server has yet to find it")
        return
    gpu = gpus.get(device.gpu_uuid, Gpu())
    mig_uuids = {mig.uuid for mig in gpu.status.hardware.mig_devices}
    if not gpu.status.discovered or (device.mig_profile and device.uuid not in mig_uuids):
        yield device.uuid, Problem(kind="fault", reason="DeviceGone", message="it is no longer on the node")
        return
    for finding in findings(gpu, device=device.uuid):
        # A client's action only adds advice to that client's condition, which is a problem of its own.
        if finding.source is not Source.CLIENT_ACTION:
            yield finding.mig_uuid or device.gpu_uuid, _as_problem(finding)


def _as_problem(finding: Finding) -> Problem:
    return Problem(
        kind=_kind_of(finding),
        reason=finding.reason,
        message=finding.message,
        scope=finding.scope,
        condition=finding.condition,
        xid=finding.xid,
        recommended_action=finding.action,
        since=finding.since,
    )


def _kind_of(finding: Finding) -> Kind:
    if finding.severity is Severity.UNKNOWN:
        return "unknown"
    if finding.severity is Severity.WARNING or finding.source is Source.NIC:
        return "warning"
    if not finding.affects_running_pods:
        return "gate" if finding.source is Source.GATE else "cordon"
    return "fault" if finding.is_hardware_fault or finding.source is Source.RELEASE else "monitor"
