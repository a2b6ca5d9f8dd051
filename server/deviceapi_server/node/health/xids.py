"""Which Xids take a GPU out of service, and what to do about each.

The classes are those of NVIDIA's Xid catalog (docs.nvidia.com/deploy/xid-errors), and the actions are NVSentinel's.
"""

from collections.abc import Collection, Iterable

from deviceapi.internal.vocabulary import DRAIN_THEN_RESET

# fmt: off
_IGNORE = {14, 37, 38, 43, 44, 63, 66, 67, 92, 93, 106, 107, 108, 121, 137, 141, 152, 153, 157, 160, 161}
_RESTART_APP = {
    8, 11, 13, 25, 31, 32, 39, 40, 41, 60, 68, 69, 70, 71, 72, 75, 76, 77, 80, 82, 83, 84, 85, 86, 88, 89, 94,
    *range(96, 106), *range(126, 136), 139,
}
# fmt: on
# 45 is the teardown after a job is killed or after another Xid, which speaks for itself.
_HARMLESS = _IGNORE | _RESTART_APP | {45}
_RESET_GPU = (46, 48, 62, 64, 95, 109, 110, 119, 120, 136, 140, 143, 155, 156, 158)
_ACTIONS = dict.fromkeys(_RESET_GPU, "COMPONENT_RESET") | {79: "RESTART_BM", 151: "RESTART_VM"}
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
}

# Loading the module boots this firmware afresh, or fails. The driver's source shows that of no other Xid's cause.
OF_THE_GSP_FIRMWARE = (119, 120)

_RECOVERIES = {
    1: ("a GPU reset", "COMPONENT_RESET"),
    2: ("a reboot", "RESTART_BM"),
    3: ("peer-to-peer traffic to be drained", "CONTACT_SUPPORT"),
    4: (DRAIN_THEN_RESET, "COMPONENT_RESET"),
    6: ("a bus reset", "COMPONENT_RESET"),
    7: ("a reboot", "RESTART_BM"),
}
# Any other advice can end with no reset, as when peer traffic goes idle.
RESETS = ("COMPONENT_RESET", "RESTART_BM")
# Each also cures what those before it would. CONTACT_SUPPORT only means that nothing better is known.
_BY_REACH = ("", "NONE", "CONTACT_SUPPORT", "COMPONENT_RESET", "RESTART_VM", "RESTART_BM")


class XidPolicy:
    """The catalog, under an operator's overrides. Enabling beats disabling."""

    def __init__(self, disabled: Iterable[str], enabled: Iterable[str]) -> None:
        self._disabled, self._enabled = (
            {entry.lower().lstrip("0") or "0" for entry in entries} for entries in (disabled, enabled)
        )

    def is_fault(self, code: int) -> bool:
        return self.insists_on(code) or not (_names(code) & self._disabled or code in _HARMLESS)

    @property
    def disables_all(self) -> bool:
        return bool(self._disabled & {"all", "xids"})

    def insists_on(self, code: int) -> bool:
        return bool(_names(code) & self._enabled)


def _names(code: int) -> set[str]:
    return {str(code), "all", "xids"}


def describe(code: int) -> str:
    return f"Xid {code}: {_MEANINGS[code]}" if code in _MEANINGS else f"Xid {code}"


def action_for(code: int) -> str:
    return _ACTIONS.get(code, "NONE" if code in _IGNORE | _RESTART_APP else "CONTACT_SUPPORT")


def recovery(action: int) -> tuple[str, str]:
    """What NVML's recovery action asks for, in words and as a recommended action."""
    return _RECOVERIES.get(action, (f"recovery action {action}", "CONTACT_SUPPORT"))


def strongest(actions: Iterable[str]) -> str:
    return max(actions, key=lambda action: _BY_REACH.index(action) if action in _BY_REACH else 0, default="")


def gravest_warning(actions: Collection[str]) -> str:
    """Only checks give these, and no reset cures what one of them wants support for."""
    return "CONTACT_SUPPORT" if "CONTACT_SUPPORT" in actions else strongest(actions)
