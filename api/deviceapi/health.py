"""What counts against a GPU or a node, how grave it is, whom it concerns, and what to do about it.

This is the only place that decides those things. The server, the job module, repair, the Node's condition and
`device-ctl` all call it, and so can your own programs:

    for finding in findings(gpu):
        if finding.affects_running_pods:
            print(f"evacuate {gpu.key}: {finding}")

Every function takes the SDK's objects and the wire's messages alike.
"""

import enum
from collections.abc import Container, Iterable, Iterator
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from typing import TYPE_CHECKING, Any, Literal, Protocol, TypeAlias, TypeVar, cast

from deviceapi.internal.vocabulary import (
    BURN_IN_READY,
    CDI_READY,
    DEGRADED,
    NVML_READY,
    READY,
    REBOOT,
    RELEASED,
    REPAIR_READY,
    UNREACHABLE,
    decides_readiness,
    device_of,
    is_cordon,
)

__all__ = [
    "Action",
    "ActionName",
    "ConditionStatus",
    "EventSeverity",
    "Finding",
    "Scope",
    "Severity",
    "Source",
    "action_rank",
    "affected_holders",
    "findings",
    "gravest_action",
    "recommended_action",
]


class Action(enum.StrEnum):
    """The recommended actions that the server gives, in NVSentinel's words. A client may write any other string."""

    NONE = "NONE"
    COMPONENT_RESET = "COMPONENT_RESET"
    """Reset the GPU."""
    RESTART_VM = "RESTART_VM"
    """Restart the node's virtual machine."""
    RESTART_BM = "RESTART_BM"
    """Reboot the machine."""
    CONTACT_SUPPORT = "CONTACT_SUPPORT"
    """Have a person look at it."""


# These let a type checker catch a misspelt word. At run time the fields that have them take any string.
ActionName: TypeAlias = Literal["", "NONE", "COMPONENT_RESET", "RESTART_VM", "RESTART_BM", "CONTACT_SUPPORT"]
ConditionStatus: TypeAlias = Literal["True", "False", "Unknown"]
EventSeverity: TypeAlias = Literal["Info", "Warning", "Critical"]

if TYPE_CHECKING:

    class ActionField:
        """The type of a generated field that takes an `Action` or its name, and gives the name.

        A plain union of the two would let a comparison with any misspelt string pass.
        """

        def __get__(self, obj: object, owner: object) -> ActionName: ...

        def __set__(self, obj: object, value: ActionName | Action) -> None: ...

else:
    ActionField = str


class Severity(enum.StrEnum):
    """How grave a finding is, from the gravest down."""

    FAULT = "fault"
    """Something is wrong, and the device is out of service."""
    HOLD = "hold"
    """The device is out of service for another cause, such as a cordon."""
    UNKNOWN = "unknown"
    """The device's health cannot be told."""
    WARNING = "warning"
    """The device is degraded, and stays in service."""


class Scope(enum.StrEnum):
    """What a finding counts against."""

    MIG_DEVICE = "mig-device"
    GPU = "gpu"
    NODE = "node"


class Source(enum.StrEnum):
    """Where a finding comes from."""

    DRIVER = "driver"
    """An Xid, an SXid or a probe, or the lack of an answer to one."""
    CHECK = "check"
    """One of the server's checks, of a GPU's vitals or of the node."""
    CLIENT = "client"
    """A condition that a client has set, such as a monitor's."""
    CLIENT_ACTION = "client-action"
    """An action that a client has written to the status. NVIDIA's schema has none on a condition."""
    BURN_IN = "burn-in"
    CORDON = "cordon"
    GATE = "gate"
    """A readiness gate that is not True yet."""
    REPAIR = "repair"
    RELEASE = "release"
    """The driver is released, so that this GPU can be reset."""
    CDI = "cdi"
    """The CDI spec lacks the GPU, so no new container can start with it."""


@dataclass(frozen=True, kw_only=True, slots=True)
class Finding:
    """One thing that counts against a MIG device, a GPU or a node."""

    source: Source
    severity: Severity
    scope: Scope = Scope.GPU
    reason: str
    """One CamelCase word, such as XidError."""
    message: str = ""
    """For people. Decide nothing by it."""
    action: ActionName = ""
    """Usually an `Action`. Empty if none is recommended."""
    affects_running_pods: bool = False
    """Whether the pods that hold the device should stop. If not, it concerns only new pods."""
    mig_uuid: str = ""
    """Set if the scope is a MIG device."""
    condition: str = ""
    """The type of the condition that says so. Empty for a hardware fault and for a client's action."""
    xid: int = 0
    since: datetime | None = None

    @property
    def is_out_of_service(self) -> bool:
        """Whether new pods are kept off what it counts against."""
        return self.severity in (Severity.FAULT, Severity.HOLD)

    @property
    def is_hardware_fault(self) -> bool:
        """Whether it is a fault that the server itself has found, which a reset or a reboot may end."""
        return self.severity is Severity.FAULT and self.source in (Source.DRIVER, Source.CHECK)

    @property
    def calls_for_action(self) -> bool:
        """Whether someone should act on it. A hardware fault always does, even if it names no action."""
        names_an_action = self.action not in ("", Action.NONE)
        return self.is_hardware_fault or (names_an_action and self.severity is not Severity.UNKNOWN)

    def __str__(self) -> str:
        text = self.message or self.reason
        return text if self.condition in ("", DEGRADED) else f"{self.condition}: {text}"


class HasStatus(Protocol):
    """A `Gpu` or a `GpuNode`."""

    @property
    def status(self) -> Any: ...


A = TypeVar("A")


class _Allocations(Protocol[A]):
    allocations: list[A]


class _HasAllocations(Protocol[A]):
    """A `Gpu`, whose class this module does not import, so that a job can load it quickly."""

    @property
    def status(self) -> _Allocations[A]: ...


def findings(obj: HasStatus, *, device: str = "") -> list[Finding]:
    """Returns what counts against a Gpu or a GpuNode, gravest first. It is empty only if that is known to be healthy.

    Args:
        obj: The object, as last read.
        device: The UUID of one of the GPU's MIG devices. The faults of its neighbours are then left out.
    """
    status = obj.status
    if hasattr(status, "gpu_count"):
        return node_findings(status)
    found = gpu_findings(status)
    if any(mig.uuid == device for mig in status.hardware.mig_devices):
        return [finding for finding in found if finding.mig_uuid in ("", device)]
    return found


def affected_holders(gpu: _HasAllocations[A]) -> list[A]:
    """Returns the allocations whose pods should stop. One MIG device's fault spares the holders of its neighbours."""
    return [
        held
        for held in gpu.status.allocations
        if any(finding.affects_running_pods for finding in findings(gpu, device=device_of(held)))
    ]


def recommended_action(obj: HasStatus) -> ActionName:
    """Returns the object's recommended action or, if only warnings call for one, the gravest of theirs."""
    actionable = [finding for finding in findings(obj) if finding.calls_for_action]
    if actionable and not any(finding.is_out_of_service for finding in actionable):
        return gravest_action(actionable)
    return cast(ActionName, obj.status.recommended_action)


# Each also cures whatever those before it would.
_CURES = ("", Action.NONE, Action.CONTACT_SUPPORT, Action.COMPONENT_RESET, Action.RESTART_VM, Action.RESTART_BM)


def action_rank(action: str, source: Source = Source.CLIENT) -> int:
    """Returns a number that is higher for a graver action. An action that no reboot replaces is the gravest.

    From the driver, CONTACT_SUPPORT means only that nothing better is known, and so ranks below a reset. From anyone
    else it means that no reset helps.
    """
    if action not in _CURES or (action == Action.CONTACT_SUPPORT and source is not Source.DRIVER):
        return len(_CURES)
    return _CURES.index(action)


def gravest_action(found: Iterable[Finding]) -> ActionName:
    """Returns the action of the highest rank, and the first of those on a tie. It is empty if there is none."""
    gravest = max(found, key=_rank_of, default=None)
    return gravest.action if gravest else ""


def _rank_of(finding: Finding) -> int:
    """A hardware fault that spares running pods, as the fabric's do, may only follow from one that a reset cures."""
    may_be_a_symptom = finding.is_hardware_fault and not finding.affects_running_pods
    return action_rank(finding.action, Source.DRIVER if may_be_a_symptom else finding.source)


def gpu_findings(status: Any) -> list[Finding]:
    """As `findings`, for the server, which judges a status before it is part of an object."""
    mig_uuids = {mig.uuid for mig in status.hardware.mig_devices}
    found = [_of_fault(fault, _scope_of(fault, mig_uuids)) for fault in status.faults]
    found += _of_readiness_conditions(status)
    found += _of_closed_gates(status)
    if status.releases:
        found.append(_of_release(status))
    if status.client_action not in ("", Action.NONE):
        found.append(_of_client_action(status.client_action, found))
    found += _of_warning_conditions(status)
    return _gravest_first(found)


def node_findings(status: Any) -> list[Finding]:
    """As `gpu_findings`, for a GpuNode's status. A check of the server that fails takes no GPU out by itself."""
    found = [_of_fault(fault, Scope.NODE) for fault in status.faults]
    for condition in status.conditions:
        # A False Ready only sums up the checks. An Unknown one means that the node no longer reports.
        if condition.type == READY and condition.status == "Unknown":
            found.append(_of_condition(condition, Source.CHECK, Severity.UNKNOWN, Scope.NODE))
        elif condition.type != READY and condition.status == "False":
            found.append(_of_condition(condition, Source.CHECK, Severity.WARNING, Scope.NODE))
    if not status.conditions:
        found.append(_not_reported(Scope.NODE))
    return _gravest_first(found)


_SEVERITIES = tuple(Severity)


def _gravest_first(found: list[Finding]) -> list[Finding]:
    return sorted(found, key=lambda each: (_SEVERITIES.index(each.severity), -_rank_of(each)))


def _scope_of(fault: Any, mig_uuids: Container[str]) -> Scope:
    if fault.of_the_node:
        return Scope.NODE
    # A fault outlives the MIG device that it named, and then keeps new pods off the whole GPU.
    return Scope.MIG_DEVICE if fault.mig_uuid in mig_uuids else Scope.GPU


def _of_fault(fault: Any, scope: Scope) -> Finding:
    # The destruction of a faulty MIG device does no harm to the work on its neighbours.
    has_outlived_its_device = bool(fault.mig_uuid) and scope is Scope.GPU
    return Finding(
        source=Source.CHECK if fault.source == Source.CHECK else Source.DRIVER,
        severity=Severity.FAULT,
        scope=scope,
        reason=fault.reason,
        message=fault.message,
        action=fault.recommended_action,
        affects_running_pods=not (fault.spares_running_pods or has_outlived_its_device),
        mig_uuid=fault.mig_uuid if scope is Scope.MIG_DEVICE else "",
        xid=fault.xid,
        since=_time_of(fault, "time"),
    )


def _of_readiness_conditions(status: Any) -> Iterator[Finding]:
    gates = status.readiness_gates
    deciding = [condition for condition in status.conditions if decides_readiness(condition.type, gates)]
    if not deciding:
        yield _not_reported(Scope.GPU)
    for condition in deciding:
        source = _source_of(condition, is_discovered=status.discovered)
        if condition.status == "True" or source is None:
            continue
        if condition.status == "False":
            yield _of_condition(condition, source, Severity.FAULT if source in _JUDGES else Severity.HOLD)
        elif condition.type not in gates:
            yield _of_condition(condition, source, Severity.UNKNOWN)
        if source is Source.DRIVER and condition.detail == UNREACHABLE:
            message = f"it has not answered for a long time, and takes no new pods until it does: {condition.message}"
            yield replace(_of_condition(condition, source, Severity.HOLD), reason=UNREACHABLE, message=message)


_JUDGES = (Source.CLIENT, Source.BURN_IN)
"""The sources whose False condition says that the GPU is bad, and not only that it is to be left alone."""
_SOURCES = {CDI_READY: Source.CDI, REPAIR_READY: Source.REPAIR, BURN_IN_READY: Source.BURN_IN}


def _source_of(condition: Any, *, is_discovered: bool) -> Source | None:
    """Returns None for a condition that only repeats other findings."""
    if is_cordon(condition.type):
        return Source.CORDON
    if not is_discovered:  # On such a Gpu, as on NVIDIA's server, every condition is a client's.
        return Source.CLIENT
    if condition.type == READY:
        return None
    if condition.type != NVML_READY:
        return _SOURCES.get(condition.type, Source.CLIENT)
    return None if condition.status == "False" else Source.DRIVER


def _of_release(status: Any) -> Finding:
    """Only a forced release can find pods on the GPU, and the reset that follows ends their work."""
    driver = next((condition for condition in status.conditions if condition.type == NVML_READY), None)
    return Finding(
        source=Source.RELEASE,
        severity=Severity.HOLD,
        reason=RELEASED,
        message="the driver is released for this GPU",
        affects_running_pods=True,
        condition=NVML_READY,
        since=_time_of(driver, "last_transition_time") if driver else None,
    )


def _of_closed_gates(status: Any) -> Iterator[Finding]:
    """A gate that is False is not among these. It has failed, and counts as any client's condition does."""
    for gate in status.readiness_gates:
        condition = next((condition for condition in status.conditions if condition.type == gate), None)
        if condition is None or condition.status == "Unknown":
            yield Finding(
                source=Source.GATE,
                severity=Severity.HOLD,
                reason=(condition.reason or gate) if condition else "AwaitingGate",
                message=condition.message if condition else "not True yet",
                condition=gate,
                since=_time_of(condition, "last_transition_time") if condition else None,
            )


def _of_client_action(action: ActionName, others: list[Finding]) -> Finding:
    """NVIDIA's clients write their action beside their condition, so it is a fault only while such a condition is."""
    is_fault = any(other.source in _JUDGES and other.severity is Severity.FAULT for other in others)
    return Finding(
        source=Source.CLIENT_ACTION,
        severity=Severity.FAULT if is_fault else Severity.WARNING,
        reason="ActionRecommended",
        message=f"a client recommends {action}",
        action=action,
        affects_running_pods=is_fault,
    )


def _of_warning_conditions(status: Any) -> Iterator[Finding]:
    """A condition that does not decide readiness warns while it is True, if it names an action or is Degraded."""
    true = [each for each in status.conditions if each.status == "True"]
    for condition in true:
        names_an_action = condition.recommended_action not in ("", Action.NONE)
        is_clients = condition.type != DEGRADED and not decides_readiness(condition.type, status.readiness_gates)
        if names_an_action and is_clients:
            yield _of_condition(condition, Source.CLIENT, Severity.WARNING)
    # The server's own warning comes last, so that a client's action wins a tie.
    yield from (_of_condition(each, Source.CHECK, Severity.WARNING) for each in true if each.type == DEGRADED)


def _of_condition(condition: Any, source: Source, severity: Severity, scope: Scope = Scope.GPU) -> Finding:
    return Finding(
        source=source,
        severity=severity,
        scope=scope,
        reason=condition.reason or condition.type,
        message=condition.message,
        action=condition.recommended_action,
        affects_running_pods=severity is Severity.FAULT or (source is Source.REPAIR and condition.detail == REBOOT),
        condition=condition.type,
        since=_time_of(condition, "last_transition_time"),
    )


def _not_reported(scope: Scope) -> Finding:
    message = "nothing has reported on its health"
    return Finding(source=Source.CHECK, severity=Severity.UNKNOWN, scope=scope, reason="NotReported", message=message)


def _time_of(message: Any, field: str) -> datetime | None:
    time = getattr(message, field)
    if time is None or isinstance(time, datetime):
        return time
    return time.ToDatetime(UTC) if message.HasField(field) else None
