"""Works out from a GPU's findings what automatic repair does for it.

The agent acts on this, and `describe` tells it.
"""

import enum
from collections.abc import Iterable
from typing import NamedTuple

from deviceapi.health import Action, Finding, Scope, Source, findings, gravest_action, recommended_action
from deviceapi.internal.vocabulary import GPU_MISSING, device_of
from deviceapi.v1alpha1 import Allocation, Gpu

_AMPERE = 8
"""The major compute capability of the first GPUs that can be reset without their NVLink peers."""


class Remedy(enum.StrEnum):
    """What repair does about a recommended action."""

    RESET = "reset"
    REBOOT = "reboot"
    PERSON = "person"


_REMEDIES: dict[str, Remedy] = {
    Action.COMPONENT_RESET: Remedy.RESET,
    Action.RESTART_BM: Remedy.REBOOT,
    Action.RESTART_VM: Remedy.REBOOT,
}


def remedy_for(action: str) -> Remedy:
    return _REMEDIES.get(action, Remedy.PERSON)


class Need(NamedTuple):
    """The remedy that a GPU needs, with the findings that call for it."""

    remedy: Remedy
    action: str
    causes: list[Finding]
    why_no_reset: str = ""
    """It is set if the remedy is a reboot only in place of a reset."""

    @property
    def is_urgent(self) -> bool:
        """Whether a device is out of service. If not, all of the causes are warnings."""
        return any(cause.is_out_of_service for cause in self.causes)

    @property
    def ends_every_pod(self) -> bool:
        """A reboot in place of a reset waits for sound pods, as the reset would have."""
        return self.remedy is Remedy.REBOOT and not self.why_no_reset

    def describe(self) -> str:
        return "; ".join(dict.fromkeys(str(cause)[:200] for cause in self.causes[:3]))

    def victims(self, gpu: Gpu) -> list[Allocation]:
        """Returns the holders that must be evicted. The others may finish their work, unless the node reboots."""
        faulty = {cause.mig_uuid for cause in self.causes if cause.affects_running_pods}
        if self.ends_every_pod or "" in faulty:
            return gpu.status.allocations
        if faulty:  # A pod that holds the whole GPU also holds its faulty MIG device.
            faulty.add(gpu.spec.uuid)
        return [held for held in gpu.status.allocations if device_of(held) in faulty]


def need_of(gpu: Gpu) -> Need | None:
    """Returns None if no finding calls for action."""
    found = findings(gpu)
    # The server has yet to decide whether such a fault is the node's, or only one GPU's.
    undecided = [finding for finding in found if finding.scope is Scope.NODE and not finding.affects_running_pods]
    causes = [finding for finding in found if finding.calls_for_action and finding not in undecided]
    if not causes:
        return None
    urgent = [cause for cause in causes if cause.is_out_of_service]
    action = gravest_action(urgent or causes) if undecided else recommended_action(gpu)
    if is_missing(gpu) and not _has_fallen_out_of_this_boot(gpu):
        return Need(Remedy.PERSON, Action.CONTACT_SUPPORT, urgent)
    if urgent:
        return Need(remedy_for(action), action or Action.NONE, urgent)
    # A reboot ends the pods of healthy GPUs, and a reset destroys MIG devices. A warning is worth neither.
    may_be_reset = action == Action.COMPONENT_RESET and not gpu.status.hardware.mig_enabled
    return Need(Remedy.RESET if may_be_reset else Remedy.PERSON, action, causes)


def is_missing(gpu: Gpu) -> bool:
    return any(fault.reason == GPU_MISSING for fault in gpu.status.faults)


def is_replaced(gpu: Gpu, on_its_node: Iterable[Gpu]) -> bool:
    """Whether it is missing, and another GPU is at its PCI address."""
    present = (other.status.hardware.pci_address for other in on_its_node if not is_missing(other))
    return is_missing(gpu) and gpu.status.hardware.pci_address in filter(None, present)


def _has_fallen_out_of_this_boot(gpu: Gpu) -> bool:
    """Whether the driver has seen this very GPU fail since the boot. If not, a missing one may have been taken out."""
    own = (fault for fault in gpu.status.faults if fault.boot_id == gpu.status.boot_id and not fault.of_the_node)
    return any(remedy_for(fault.recommended_action) is Remedy.REBOOT for fault in own)


def problems_left_by_a_reset(gpu: Gpu) -> str:
    """Describes the server's own faults, and its warnings that a reset should have ended. Empty if there are none."""
    left = (
        finding
        for finding in findings(gpu)
        if finding.is_hardware_fault or (finding.source is Source.CHECK and finding.action == Action.COMPONENT_RESET)
    )
    return "; ".join(finding.message for finding in left)


def awaits_a_probe(gpu: Gpu) -> bool:
    """Whether all of its faults date from before a reboot. They stand until the driver answers again."""
    return bool(gpu.status.faults) and all(fault.boot_id != gpu.status.boot_id for fault in gpu.status.faults)


def resets_only_with_its_peers(gpu: Gpu) -> bool:
    hardware = gpu.status.hardware
    major = hardware.compute_capability.partition(".")[0]
    has_nvlinks = bool(hardware.nvswitch_links) or any(link.nvlinks for link in hardware.links)
    return has_nvlinks and major.isdecimal() and int(major) < _AMPERE
