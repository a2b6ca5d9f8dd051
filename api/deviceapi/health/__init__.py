"""What counts against a GPU, a network port or a node, how grave it is, whom it concerns, and what to do about it.

This is the only place that decides those things. The server, the job module, repair, the Node's condition and
`device-ctl` all call it, and so can your own programs:

    for finding in findings(gpu):
        if finding.affects_running_pods:
            print(f"evacuate {gpu.key}: {finding}")

Every function takes the SDK's objects and the wire's messages alike.
"""

from typing import Any, Protocol, TypeVar, cast

from deviceapi.health._finding import (
    Action,
    ActionName,
    ConditionStatus,
    EventSeverity,
    Finding,
    Health,
    Scope,
    Severity,
    Source,
)
from deviceapi.health._finding import ActionField as ActionField
from deviceapi.health._ranking import action_rank, gravest_action
from deviceapi.health._rules import gpu_findings as gpu_findings
from deviceapi.health._rules import nic_findings
from deviceapi.health._rules import node_findings as node_findings
from deviceapi.health._summary import device_health as device_health
from deviceapi.health._summary import is_drained_for_a_reboot as is_drained_for_a_reboot
from deviceapi.health._summary import is_ready_unknown
from deviceapi.health._summary import node_health as node_health
from deviceapi.internal.vocabulary import device_of

__all__ = [
    "Action",
    "ActionName",
    "ConditionStatus",
    "EventSeverity",
    "Finding",
    "Health",
    "Scope",
    "Severity",
    "Source",
    "action_rank",
    "affected_holders",
    "findings",
    "gravest_action",
    "health_of",
    "recommended_action",
]


class HasStatus(Protocol):
    """A `Gpu`, a `Nic` or a `GpuNode`."""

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
    """Returns what counts against a Gpu, a Nic or a GpuNode, gravest first. It is empty only if that is known healthy.

    Args:
        obj: The object, as last read.
        device: The UUID of one of the GPU's MIG devices. The faults of its neighbours are then left out.
    """
    status = obj.status
    if hasattr(status, "gpu_count"):
        return node_findings(status)
    if hasattr(status, "link_layer"):
        return nic_findings(status)
    found = gpu_findings(status)
    if any(mig.uuid == device for mig in status.hardware.mig_devices):
        return [finding for finding in found if finding.mig_uuid in ("", device)]
    return found


def health_of(obj: HasStatus) -> Health:
    """Sums up a Gpu, a Nic or a GpuNode in one word. That of a GpuNode covers its GPUs and network ports too."""
    status = obj.status
    if not hasattr(status, "gpu_count"):
        return device_health(status, findings(obj))
    is_known = status.health in tuple(Health) and not is_ready_unknown(status)
    return Health(status.health) if is_known else Health.UNKNOWN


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
    return cast(ActionName, getattr(obj.status, "recommended_action", ""))  # A Nic has none.
