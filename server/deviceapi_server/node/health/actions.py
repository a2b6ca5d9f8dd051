"""Works out a discovered GPU's `recommended_action` from its findings and from what a client has written there."""

from deviceapi.health import Source, gpu_findings, gravest_action
from deviceapi.wire.device_v1alpha1 import GpuStatus


def recommended_action(status: GpuStatus) -> str:
    """Returns the gravest action among the findings that keep the GPU out, and a client's. Warnings do not count."""
    found = gpu_findings(status)
    counted = [finding for finding in found if finding.is_out_of_service or finding.source is Source.CLIENT_ACTION]
    return gravest_action(counted) or status.client_action


def set_client_action(status: GpuStatus, action: str) -> None:
    """Ignores a client's action that a fault outranks.

    The client may only be writing back an earlier fault's action that it had read, which would then outlive the fault.
    """
    earlier = status.client_action
    status.client_action = action
    if status.faults and not earlier and recommended_action(status) != action:
        status.client_action = ""
