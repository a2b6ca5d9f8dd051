"""What a GPU needs, and whose pods must go for it."""

import enum
from collections.abc import Iterator
from typing import NamedTuple

from deviceapi.internal.repairs import BURN_IN
from deviceapi.internal.verdicts import NO_ACTION, REBOOT_ACTIONS, RESET_ACTION, calls_for_action, failing_monitors
from deviceapi.internal.vocabulary import DEGRADED, DRAIN_THEN_RESET, RECOVERY_XID, decides_readiness, device_of
from deviceapi.v1alpha1 import Allocation, Gpu


class Remedy(enum.StrEnum):
    RESET = "reset"
    REBOOT = "reboot"
    PERSON = "person"


_REMEDIES = {RESET_ACTION: Remedy.RESET} | dict.fromkeys(REBOOT_ACTIONS, Remedy.REBOOT)


class Cause(NamedTuple):
    text: str
    action: str
    is_urgent: bool
    """It has taken a device out of service. Any other is a warning."""
    mig_uuid: str = ""
    verdict: str = ""
    """Tells one of a client's verdicts from its next. No reset lifts those: only the client does."""
    spares_jobs: bool = False


class Need(NamedTuple):
    remedy: Remedy
    action: str
    causes: list[Cause]

    @property
    def is_urgent(self) -> bool:
        return any(cause.is_urgent for cause in self.causes)

    @property
    def told(self) -> str:
        return "; ".join(dict.fromkeys(cause.text[:200] for cause in self.causes[:3]))

    def victims(self, gpu: Gpu) -> list[Allocation]:
        """Those that hold a faulty device. A reboot takes every MIG device with it."""
        slices = {mig.uuid for mig in gpu.status.hardware.mig_devices}
        faulty = {cause.mig_uuid for cause in self.causes if cause.is_urgent and not cause.spares_jobs}
        if self.remedy is Remedy.REBOOT or faulty - slices:
            return gpu.status.allocations
        faulty |= {gpu.spec.uuid} if faulty else set()
        return [held for held in gpu.status.allocations if device_of(held) in faulty]


def need_of(gpu: Gpu) -> Need | None:
    causes, action = list(_causes(gpu)), gpu.status.recommended_action
    if urgent := [cause for cause in causes if cause.is_urgent]:
        return Need(_REMEDIES.get(action, Remedy.PERSON), action or "NONE", urgent)
    if not causes:
        return None
    # A reboot ends the pods of good GPUs, so no warning gets one.
    other = next((cause.action for cause in causes if cause.action != RESET_ACTION), "")
    return Need(Remedy.PERSON if other else Remedy.RESET, other or RESET_ACTION, causes)


def what_a_reset_left(gpu: Gpu) -> str:
    """Of what the server itself finds."""
    warnings = (
        each for each in gpu.status.conditions if (each.type, each.recommended_action) == (DEGRADED, RESET_ACTION)
    )
    return "; ".join([*(fault.message for fault in gpu.status.faults), *(each.message for each in warnings)])


def awaits_a_probe(gpu: Gpu) -> bool:
    """After a reboot, its faults stand until the driver answers."""
    return bool(gpu.status.faults) and all(fault.boot_id != gpu.status.boot_id for fault in gpu.status.faults)


def _causes(gpu: Gpu) -> Iterator[Cause]:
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
    if (action := status.client_action) not in NO_ACTION:
        yield Cause(f"a client recommends {action}", action, any(failing_monitors(gpu)), verdict=action)
