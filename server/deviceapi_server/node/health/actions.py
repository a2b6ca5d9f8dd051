"""What a discovered GPU's faults, its conditions and its clients together say should be done about it."""

from collections.abc import Sequence

from deviceapi.internal.vocabulary import decides_readiness
from deviceapi.wire.device_v1alpha1 import GpuStatus
from deviceapi_server.node.health import xids
from deviceapi_server.node.health.checks import CHECK_REASONS

_CURED_BY_A_RESTART = ("", "NONE", "COMPONENT_RESET", "RESTART_VM", "RESTART_BM")


def recommended_action(status: GpuStatus, gates: Sequence[str]) -> str:
    """The driver's CONTACT_SUPPORT means only that nothing better is known. Anyone else's means that no reset helps."""
    judged = [fault.recommended_action for fault in status.faults if fault.reason in CHECK_REASONS]
    judged += [
        condition.recommended_action
        for condition in status.conditions
        if condition.status == "False" and decides_readiness(condition.type, gates)
    ]
    judged.append(status.client_action)
    incurable = next((action for action in judged if action not in _CURED_BY_A_RESTART), "")
    return incurable or xids.strongest([*judged, *(fault.recommended_action for fault in status.faults)])


def client_action(stored: GpuStatus, gates: Sequence[str]) -> str:
    """An older server kept it in `recommended_action` alone, and only while there was no fault."""
    if stored.faults or recommended_action(stored, gates) == stored.recommended_action:
        return stored.client_action
    return stored.recommended_action


def take_clients_action(status: GpuStatus, action: str, gates: Sequence[str]) -> None:
    """One that a fault outranks may be an earlier fault's, only written back. Kept, it would outlive them both."""
    earlier = status.client_action
    status.client_action = action
    if status.faults and not earlier and recommended_action(status, gates) != action:
        status.client_action = ""
