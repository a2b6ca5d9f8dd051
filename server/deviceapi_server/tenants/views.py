"""Builds a tenant's copies of the node's objects.

A copy has only the fields that are listed here, so a new field stays private until someone decides otherwise.
"""

from collections.abc import Iterable

from deviceapi.health import Severity, gpu_findings, gravest_action, node_findings
from deviceapi.internal.vocabulary import (
    CORDON,
    DEGRADED,
    NIC_READY,
    NODE_CORDON,
    NVML_READY,
    READY,
    REBOOT,
    UNREACHABLE,
    is_check,
    is_cordon,
    replica_of,
)
from deviceapi.wire.device_v1alpha1 import Allocation, Condition, Gpu, GpuNode, GpuStatus, Hardware, ObjectMeta, Release
from deviceapi_server.api.conditions import find
from deviceapi_server.node.health.readiness import ready_of, set_conditions
from deviceapi_server.tenants.access import Access

# The server writes these messages about the hardware alone. Any other may hold a person's note, or a pod's name.
_SAFE_MESSAGES = (DEGRADED, NIC_READY)


def is_concerned(access: Access, gpu: Gpu) -> bool:
    uuids = (gpu.spec.uuid, *(mig.uuid for mig in gpu.status.hardware.mig_devices))
    return gpu.status.discovered and not (access.device_uuids | access.gpu_uuids).isdisjoint(uuids)


def is_exclusive(access: Access, gpu: Gpu) -> bool:
    """Whether the tenant has the whole GPU to itself, so that what is measured there is of its own work."""
    held = gpu.status.allocations
    is_whole = gpu.spec.uuid in access.device_uuids
    return is_whole and bool(held) and all(access.is_of(each) and not replica_of(each) for each in held)


def gpu_view(access: Access, gpu: Gpu) -> Gpu:
    full = gpu.status
    is_whole = gpu.spec.uuid in access.device_uuids
    faults = [each for each in full.faults if is_whole or each.mig_uuid in ("", *access.device_uuids)]
    status = GpuStatus(
        discovered=True,
        hardware=_own_hardware(access, gpu),
        faults=faults,
        allocations=[_without_time(held) for held in full.allocations if access.is_of(held)],
        allocations_known=full.allocations_known,
        releases=[Release()] if full.releases else [],
        readiness_gates=full.readiness_gates,
        client_action=full.client_action,
    )
    shown_types = {NVML_READY, *full.readiness_gates, *(finding.condition for finding in gpu_findings(full))}
    conditions = _redacted(each for each in full.conditions if each.type in shown_types)
    set_conditions(status, conditions, ())
    ready = ready_of(status)
    if ready.status == ready_of(full).status:
        ready.last_transition_time.CopyFrom(ready_of(full).last_transition_time)
    status.recommended_action = gravest_action(each for each in gpu_findings(status) if each.is_out_of_service)
    return Gpu(metadata=_identity(gpu.metadata), spec=gpu.spec, status=status)


def node_view(node: GpuNode) -> GpuNode:
    full = node.status
    shown_types = {
        finding.condition
        for finding in node_findings(full)
        if finding.severity is not Severity.WARNING or not is_check(finding.condition)
    }
    view = GpuNode(metadata=_identity(node.metadata))
    view.status.health = full.health
    view.status.recommended_action = full.recommended_action
    view.status.faults.extend(full.faults)
    view.status.conditions.extend(_redacted(each for each in full.conditions if each.type in (READY, *shown_types)))
    return view


def _identity(metadata: ObjectMeta) -> ObjectMeta:
    return ObjectMeta(
        name=metadata.name,
        namespace=metadata.namespace,
        uid=metadata.uid,
        creation_timestamp=metadata.creation_timestamp,
    )


def _own_hardware(access: Access, gpu: Gpu) -> Hardware:
    full = gpu.status.hardware
    hardware = Hardware()
    hardware.CopyFrom(full)
    hardware.ClearField("links")
    hardware.links.extend(link for link in full.links if link.peer_uuid in access.device_uuids)
    if gpu.spec.uuid not in access.device_uuids:
        hardware.ClearField("mig_devices")
        hardware.mig_devices.extend(mig for mig in full.mig_devices if mig.uuid in access.device_uuids)
    return hardware


def _without_time(held: Allocation) -> Allocation:
    """The time is renewed every minute, which is no news to the holder."""
    copy = Allocation()
    copy.CopyFrom(held)
    copy.ClearField("confirmed_time")
    return copy


def _redacted(conditions: Iterable[Condition]) -> list[Condition]:
    """Leaves out who wrote each condition, and its text. Named cordons become one plain cordon."""
    kept: list[Condition] = []
    for full in sorted(conditions, key=lambda each: is_cordon(each.type) and each.status != "False"):
        is_a_cordon = is_cordon(full.type)
        type = CORDON if is_a_cordon and full.type != NODE_CORDON else full.type
        if not find(kept, type):
            condition = Condition(
                type=type,
                status=full.status,
                reason="Cordoned" if is_a_cordon else full.reason,
                message=full.message if type in _SAFE_MESSAGES else "",
                detail=full.detail if full.detail in (REBOOT, UNREACHABLE) else "",
                recommended_action=full.recommended_action,
                last_transition_time=full.last_transition_time,
            )
            kept.append(condition)
    return kept
