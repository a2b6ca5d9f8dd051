"""Which Xids take a GPU out of service, and what to do about each.

The classes are those of NVIDIA's Xid catalog (docs.nvidia.com/deploy/xid-errors), and the actions are NVSentinel's.
"""

from collections.abc import Iterable
from typing import NamedTuple

from deviceapi.health import Action

# fmt: off
_IGNORE = {14, 37, 38, 43, 44, 63, 66, 67, 92, 93, 106, 107, 108, 121, 137, 141, 152, 153, 157, 160, 161}
_RESTART_APP = {
    8, 11, 13, 25, 31, 32, 39, 40, 41, 60, 68, 69, 70, 71, 72, 75, 76, 77, 80, 82, 83, 84, 85, 86, 88, 89, 94,
    *range(96, 106), *range(126, 136), 139,
}
# fmt: on
# These only tell of the circuit that smooths a GPU's power draw. The GPU computes as well without it.
_IGNORE |= {162, 163, 164, 165}
# Xid 45 is the clean-up after a killed job, or after another Xid that is judged by itself.
_HARMLESS = _IGNORE | _RESTART_APP | {45}
_RESET_GPU = (46, 48, 62, 64, 74, 95, 109, 110, 119, 120, 136, 140, 143, 155, 156, 158)
_ACTIONS = dict.fromkeys(_RESET_GPU, Action.COMPONENT_RESET) | {79: Action.RESTART_BM, 151: Action.RESTART_VM}
_MEANINGS = {
    13: "graphics engine exception",
    31: "bad GPU memory access",
    46: "the GPU timed out",
    48: "double-bit ECC error",
    62: "a microcontroller halted",
    64: "a memory row could not be remapped",
    74: "NVLink error",
    79: "the GPU has fallen off the bus",
    94: "contained memory error",
    95: "uncontained memory error",
    109: "a context switch timed out",
    110: "security fault",
    119: "the GSP firmware timed out",
    120: "GSP firmware error",
    140: "ECC error that the driver could not handle",
    143: "the GPU failed to initialise",
    **dict.fromkeys(range(144, 151), "NVLink error"),
    151: "key rotation failed",
    154: "the driver's recovery advice changed",
    162: "power smoothing is on again",
    163: "power smoothing is off",
    164: "the power smoothing circuit is nearly worn out",
    165: "the power smoothing circuit is worn out",
}

# A reload of the kernel module boots the GSP firmware afresh, and so cures these. It is known to cure no other Xid.
GSP_FIRMWARE_XIDS = (119, 120)


class Recovery(NamedTuple):
    """What one of NVML's recovery actions asks for."""

    description: str
    action: Action
    spares_running_pods: bool = False


# The driver asks for this after a contained error. The jobs that still run are sound.
DRAIN_THEN_RESET = Recovery("a drain, then a GPU reset", Action.COMPONENT_RESET, spares_running_pods=True)
_RECOVERIES = {
    1: Recovery("a GPU reset", Action.COMPONENT_RESET),
    2: Recovery("a reboot", Action.RESTART_BM),
    3: Recovery("peer-to-peer traffic to be drained", Action.CONTACT_SUPPORT),
    4: DRAIN_THEN_RESET,
    6: Recovery("a bus reset", Action.COMPONENT_RESET),
    7: Recovery("a reboot", Action.RESTART_BM),
}


class XidPolicy:
    """Says which Xids are faults: those of the catalog, with an operator's overrides. Enabling beats disabling."""

    def __init__(self, disabled: Iterable[str], enabled: Iterable[str]) -> None:
        self._disabled = set(map(_normalized, disabled))
        self._enabled = set(map(_normalized, enabled))

    def is_fault(self, code: int) -> bool:
        return self.is_enabled_explicitly(code) or not (_names(code) & self._disabled or code in _HARMLESS)

    @property
    def disables_all(self) -> bool:
        return bool(self._disabled & {"all", "xids"})

    def is_enabled_explicitly(self, code: int) -> bool:
        return bool(_names(code) & self._enabled)


def _normalized(entry: str) -> str:
    return entry.lower().lstrip("0") or "0"


def _names(code: int) -> set[str]:
    return {str(code), "all", "xids"}


def describe(code: int) -> str:
    return f"Xid {code}: {_MEANINGS[code]}" if code in _MEANINGS else f"Xid {code}"


def action_for(code: int) -> Action:
    return _ACTIONS.get(code, Action.NONE if code in _IGNORE | _RESTART_APP else Action.CONTACT_SUPPORT)


def recovery(nvml_action: int) -> Recovery:
    return _RECOVERIES.get(nvml_action, Recovery(f"recovery action {nvml_action}", Action.CONTACT_SUPPORT))
