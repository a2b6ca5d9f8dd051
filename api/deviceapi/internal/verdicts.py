"""What calls for action on a GPU, and for which: what repair and `describe` agree on."""

from collections.abc import Iterator
from typing import NamedTuple

from deviceapi.internal.fleet.repairs import BURN_IN, HOLD
from deviceapi.internal.vocabulary import (
    CDI_READY,
    DEGRADED,
    DRAIN_THEN_RESET,
    NVML_READY,
    READY,
    RECOVERY_XID,
    decides_readiness,
    is_cordon,
)
from deviceapi.v1alpha1 import Condition, Gpu

RESET_ACTION = "COMPONENT_RESET"
REBOOT_ACTIONS = ("RESTART_BM", "RESTART_VM")
NO_ACTION = ("", "NONE")
_FIRST_TO_RESET_ALONE = 8
"""The compute capability of Ampere."""


class Cause(NamedTuple):
    text: str
    action: str
    is_urgent: bool
    """It has taken a device out of service. Any other is a warning."""
    mig_uuid: str = ""
    verdict: str = ""
    """Tells one of a client's verdicts from its next. No reset lifts those: only the client does."""
    spares_jobs: bool = False


def causes_of(gpu: Gpu) -> Iterator[Cause]:
    status = gpu.status
    for fault in status.faults:
        spares_jobs = fault.xid == RECOVERY_XID or fault.message.endswith(DRAIN_THEN_RESET)
        yield Cause(fault.message, fault.recommended_action, True, fault.mig_uuid, spares_jobs=spares_jobs)
    for each in status.conditions:
        if calls_for_action(each, gpu):
            verdict = (
                ""
                if each.type in (DEGRADED, BURN_IN)
                else f"{each.type} {each.recommended_action} {each.last_transition_time}"
            )
            text = each.message if each.type == DEGRADED else f"{each.type}: {each.message or each.reason}"
            takes_it_out = decides_readiness(each.type, status.readiness_gates)
            yield Cause(text, each.recommended_action, takes_it_out, verdict=verdict)
    # NVIDIA's schema has no action on a condition, so its clients write one beside theirs.
    action = status.client_action
    if action not in NO_ACTION:
        yield Cause(f"a client recommends {action}", action, any(failing_monitors(gpu)), verdict=action)


def action_for(gpu: Gpu) -> str:
    """Its own. With warnings alone the gravest: one that no reboot cures, then a reboot, then a reset."""
    causes = list(causes_of(gpu))
    if not causes or any(cause.is_urgent for cause in causes):
        return gpu.status.recommended_action
    actions = [cause.action for cause in reversed(causes)]  # So that a client's wins a tie.
    return max(actions, key=lambda action: (action != RESET_ACTION, action not in REBOOT_ACTIONS))


def resets_only_with_its_peers(gpu: Gpu) -> bool:
    hardware = gpu.status.hardware
    major = hardware.compute_capability.partition(".")[0]
    has_nvlinks = bool(hardware.nvswitch_links) or any(link.nvlinks for link in hardware.links)
    return has_nvlinks and major.isdecimal() and int(major) < _FIRST_TO_RESET_ALONE


def calls_for_action(condition: Condition, gpu: Gpu) -> bool:
    """One that decides readiness does while it is False. Any other is a warning, and does while it is True."""
    alarming = "False" if decides_readiness(condition.type, gpu.status.readiness_gates) else "True"
    return condition.status == alarming and condition.recommended_action not in NO_ACTION


def failing_monitors(gpu: Gpu) -> list[Condition]:
    """A cordon is no verdict, nor is a repair's hold."""
    return [
        each
        for each in gpu.status.conditions
        if each.status == "False"
        and decides_readiness(each.type, gpu.status.readiness_gates)
        and not (each.type in (READY, NVML_READY, CDI_READY, HOLD) or is_cordon(each.type))
    ]
