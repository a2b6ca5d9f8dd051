"""Works out the findings in the status of a Gpu, a Nic and a GpuNode."""

from collections.abc import Container, Iterator
from dataclasses import replace
from datetime import UTC, datetime
from typing import Any

from deviceapi.health._finding import Action, ActionName, Finding, Scope, Severity, Source
from deviceapi.health._ranking import gravest_first
from deviceapi.internal.vocabulary import (
    BURN_IN_READY,
    BURN_IN_SLOW,
    CDI_READY,
    DEGRADED,
    FROM_THE_NODE,
    NIC_READY,
    NVML_READY,
    READY,
    REBOOT,
    RELEASED,
    REPAIR_READY,
    UNREACHABLE,
    decides_readiness,
    is_check,
    is_cordon,
)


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
    return gravest_first(found)


def node_findings(status: Any) -> list[Finding]:
    """As `gpu_findings`, for a GpuNode's status. A check of the server that fails takes no GPU out by itself."""
    found = [_of_fault(fault, Scope.NODE) for fault in status.faults]
    for condition in status.conditions:
        if not is_check(condition.type):
            found += _of_a_clients_node_condition(condition)
        # A False Ready only sums up the checks. An Unknown one means that the node no longer reports.
        elif condition.type == READY and condition.status == "Unknown":
            found.append(_of_condition(condition, Source.CHECK, Severity.UNKNOWN, Scope.NODE))
        elif condition.type != READY and condition.status == "False":
            found.append(_of_condition(condition, Source.CHECK, Severity.WARNING, Scope.NODE))
    if not status.conditions:
        found.append(_not_reported(Scope.NODE))
    return gravest_first(found)


def nic_findings(status: Any) -> list[Finding]:
    """As `gpu_findings`, for a Nic's status. A job that already uses the port notices its trouble by itself."""
    ready = next((condition for condition in status.conditions if condition.type == READY), None)
    found = [
        Finding(
            source=Source.NIC,
            severity=Severity.FAULT if problem.takes_gpus_out else Severity.WARNING,
            scope=Scope.NIC,
            reason=problem.reason,
            message=problem.message,
            since=_time_of(ready, "last_transition_time") if ready else None,
        )
        for problem in status.problems
    ]
    if ready and ready.status == "Unknown":
        found.append(_of_condition(ready, Source.NIC, Severity.UNKNOWN, Scope.NIC))
    elif not status.role:
        found.append(_not_reported(Scope.NIC))
    return gravest_first(found)


def _of_a_clients_node_condition(condition: Any) -> Iterator[Finding]:
    """These count as they would on a Gpu."""
    source = Source.CORDON if is_cordon(condition.type) else Source.CLIENT
    if not decides_readiness(condition.type, ()):
        if condition.status == "True" and condition.recommended_action not in ("", Action.NONE):
            yield _of_condition(condition, source, Severity.WARNING, Scope.NODE)
    elif condition.status == "False":
        yield _of_condition(condition, source, Severity.FAULT if source in _JUDGES else Severity.HOLD, Scope.NODE)
    elif condition.status != "True":
        yield _of_condition(condition, source, Severity.UNKNOWN, Scope.NODE)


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
        scope = Scope.NODE if condition.type in FROM_THE_NODE else Scope.GPU
        if condition.status == "False":
            yield _of_condition(condition, source, Severity.FAULT if source in _JUDGES else Severity.HOLD, scope)
        elif condition.type not in gates:
            yield _of_condition(condition, source, Severity.UNKNOWN, scope)
        if source is Source.DRIVER and condition.detail == UNREACHABLE:
            message = f"it has not answered for a long time, and takes no new pods until it does: {condition.message}"
            yield replace(_of_condition(condition, source, Severity.HOLD), reason=UNREACHABLE, message=message)


_JUDGES = (Source.CLIENT, Source.BURN_IN)
"""The sources whose False condition says that the GPU is bad, and not only that it is to be left alone."""
_SOURCES = {CDI_READY: Source.CDI, REPAIR_READY: Source.REPAIR, BURN_IN_READY: Source.BURN_IN, NIC_READY: Source.NIC}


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
            source = Source.BURN_IN if condition.type == BURN_IN_SLOW else Source.CLIENT
            yield _of_condition(condition, source, Severity.WARNING)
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
