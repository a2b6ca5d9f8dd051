"""Says why a test of a GPU would now disturb a pod, or fail through no fault of the GPU."""

from deviceapi.health import Severity, findings
from deviceapi.internal.vocabulary import DRIVER_HUNG, DRIVER_RELEASED, DRIVER_SLOW, DRIVER_UNAVAILABLE, FABRIC_CHECK
from deviceapi.v1alpha1 import Gpu

_DRIVER_IS_AWAY = (DRIVER_HUNG, DRIVER_RELEASED, DRIVER_SLOW, DRIVER_UNAVAILABLE)


def why_not_testable(gpu: Gpu) -> str:
    """Returns why a burn-in now would fail through no fault of the GPU or disturb a pod, or else an empty string."""
    for finding in findings(gpu):
        if finding.severity is Severity.UNKNOWN and finding.reason in _DRIVER_IS_AWAY:
            return finding.message
    return "a pod may hold the GPU" if may_be_held(gpu) else ""


def may_be_held(gpu: Gpu) -> bool:
    return bool(gpu.status.allocations) or not gpu.status.allocations_known


def has_answered_since_reset(gpu: Gpu) -> bool:
    """Until the GPU has answered after a reset or a reboot, its status shows its old vitals and its old MIG layout."""
    return not (gpu.status.vitals_outdated or gpu.status.releases)


def why_not_recovered(gpu: Gpu) -> str:
    """Returns what the GPU is still waiting for, or an empty string."""
    status = gpu.status
    if not has_answered_since_reset(gpu):
        return "the driver has not given its vitals since the reset or reboot"
    # The server's check knows which GPUs need no registration, and whether the operator has turned it off.
    is_unregistered = any(check.name == FABRIC_CHECK and check.failing for check in status.checks)
    has_been_refused = status.vitals.fabric_state == "Failed" and status.faults
    if is_unregistered and not has_been_refused:
        return "it has not registered with the NVLink fabric; see Fabric Manager"
    if FABRIC_CHECK in status.vitals.unreadable and status.hardware.nvswitch_links and not status.hardware.mig_enabled:
        return "the driver does not say whether it has registered with the NVLink fabric"
    if status.faults and any(check.raised and not check.failing for check in status.checks):
        return "its checks pass again, but have yet to do so for long enough"
    return ""
