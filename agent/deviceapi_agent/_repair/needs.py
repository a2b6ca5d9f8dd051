"""What a GPU needs, and whose pods must go for it."""

import enum
from typing import NamedTuple

from deviceapi.internal.verdicts import REBOOT_ACTIONS, RESET_ACTION, Cause, action_for, causes_of
from deviceapi.internal.vocabulary import DEGRADED, device_of
from deviceapi.v1alpha1 import Allocation, Gpu


class Remedy(enum.StrEnum):
    RESET = "reset"
    REBOOT = "reboot"
    PERSON = "person"


_REMEDIES = {RESET_ACTION: Remedy.RESET} | dict.fromkeys(REBOOT_ACTIONS, Remedy.REBOOT)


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
    causes = list(causes_of(gpu))
    if not causes:
        return None
    action = action_for(gpu)
    if urgent := [cause for cause in causes if cause.is_urgent]:
        return Need(_REMEDIES.get(action, Remedy.PERSON), action or "NONE", urgent)
    # A reboot ends the pods of good GPUs, so no warning gets one.
    return Need(Remedy.RESET if action == RESET_ACTION else Remedy.PERSON, action, causes)


def what_a_reset_left(gpu: Gpu) -> str:
    """Of what the server itself finds."""
    warnings = (
        each for each in gpu.status.conditions if (each.type, each.recommended_action) == (DEGRADED, RESET_ACTION)
    )
    return "; ".join([*(fault.message for fault in gpu.status.faults), *(each.message for each in warnings)])


def awaits_a_probe(gpu: Gpu) -> bool:
    """After a reboot, its faults stand until the driver answers."""
    return bool(gpu.status.faults) and all(fault.boot_id != gpu.status.boot_id for fault in gpu.status.faults)
