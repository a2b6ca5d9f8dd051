"""The interface between the server and a GPU driver, real or simulated."""

import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol

from deviceapi.wire.device_v1alpha1 import Hardware, KernelLogMark, Readings, Vitals
from deviceapi_server.driver.telemetry import Telemetry

# NVML's recovery action for a dead IMEX daemon. It is set on every GPU, and clears only when a new daemon runs.
RECOVER_IMEX = 5
# The vitals that one quick query returns, and which can therefore be polled often.
FAST_VITALS = ("hardware_slowdown", "thermal_slowdown", "power_brake_slowdown")
# The sources of an Xid: NVML, a kernel log line with its number, or a log line that only describes it.
NVML = "NVML"
XID_LINE = "its line"
OTHER_LINE = "a line that describes it"
# The intervals of time-slicing, in the order of nvidia-smi's numbers for them.
TIME_SLICE_INTERVALS = ("Default", "Short", "Medium", "Long")

SetTimeSlice = Callable[[str, str], None]
"""Takes a GPU's UUID and one of those intervals. It blocks, and raises DriverError if it fails."""


class DriverError(Exception):
    """The driver failed, and may work later. The message gives the cause and the remedy."""


@dataclass(frozen=True)
class Discovery:
    """The result of enumerating the node's GPUs."""

    gpus: Mapping[str, Hardware]
    """The GPUs that could be read, by UUID."""
    problems: Sequence[str] = ()
    """One message for each GPU that could not be read."""
    unreadable: Mapping[str, Hardware] = field(default_factory=dict)
    """What is known of the GPUs that NVML cannot read or does not list, by UUID, if the UUID is known."""
    display_adapters: frozenset[str] = frozenset()
    """The UUIDs of adapters that only drive a display, and are never offered."""
    on_the_bus: Sequence[str] | None = None
    """The PCI address of every GPU that the driver should manage, or None if that is unknown."""
    load_id: str = ""
    """Changes when the kernel module is reloaded. It is empty if unknown."""

    @property
    def count(self) -> int:
        return len(self.gpus) + len(self.problems) + len(self.display_adapters)


class MigLayout(NamedTuple):
    """Whether a GPU is in MIG mode, and its MIG devices' UUIDs. Comparing two layouts detects a repartition."""

    enabled: bool
    uuids: tuple[str, ...]

    @classmethod
    def of(cls, hardware: Hardware) -> "MigLayout":
        return cls(hardware.mig_enabled, tuple(mig.uuid for mig in hardware.mig_devices))


@dataclass(frozen=True)
class Probe:
    """The result of a quick health query on one GPU."""

    lost: bool = False
    """The driver lists the GPU, but cannot reach it."""
    missing: bool = False
    """The driver does not know the GPU."""
    error: str = ""
    """Any other error that the driver returned."""
    recovery_action: int | None = None
    """NVML's number for the recovery that the GPU needs: 0 for none, or None if the driver cannot say."""
    reports_xids: bool = True
    lacks_mig_rights: bool = False
    """The GPU is in MIG mode, and this process lacks the rights to receive its Xids."""
    is_mig_read_refused: bool = False
    """The GPU is in MIG mode, and the driver refuses to report its memory. Its Xids may still arrive."""
    mig_layout: MigLayout | None = None
    """The current layout, or None if the driver cannot report it."""

    @property
    def absent(self) -> bool:
        return self.lost or self.missing

    @property
    def answered(self) -> bool:
        return not (self.absent or self.error)

    @property
    def asks_for_recovery(self) -> bool:
        """Whether this GPU itself needs recovery. A dead IMEX daemon does not count."""
        return self.recovery_action not in (None, 0, RECOVER_IMEX)

    @property
    def asks_for_nothing(self) -> bool:
        return self.recovery_action is not None and not self.asks_for_recovery

    @property
    def good(self) -> bool:
        return self.answered and not self.asks_for_recovery


class Xid(NamedTuple):
    """One Xid error, from NVML or from the kernel log."""

    uuid: str
    code: int
    gpu_instance_id: int | None = None
    compute_instance_id: int | None = None
    source: str = NVML
    # Only the kernel log supplies the remaining fields.
    line: str = ""
    mark: KernelLogMark | None = None
    is_fatal: bool | None = None
    """Whether the driver marked an NVLink error as fatal, or None if it gave no mark."""
    logged_at: float = 0.0
    """When it was logged, on the monotonic clock, or 0 if that was just now."""

    @property
    def seconds_ago(self) -> float:
        return time.monotonic() - self.logged_at if self.logged_at else 0.0


class Driver(Protocol):
    """What the server needs from a GPU driver. Any call may block for ever.

    Three threads call it: one for `wait_for_xid`, one for `vitals`, `readings` and `telemetry`, and one for the rest.
    """

    def open(self) -> None: ...

    def discover(self) -> Discovery:
        """Describes every GPU, and subscribes to its Xids."""

    def count(self) -> int:
        """Returns how many GPUs the driver lists, readable or not."""

    def probe(self, uuid: str) -> Probe: ...

    def processes(self, uuid: str) -> list[int] | None:
        """Returns the host PIDs of the processes that use the GPU, or None if the driver does not report them."""

    def vitals(self, uuid: str, *, only_fast: bool) -> Vitals:
        """Reads a GPU's vitals. As with `readings`, a field that the GPU does not report is left unset."""

    def readings(self, uuid: str) -> Readings: ...

    def telemetry(self, uuid: str) -> Telemetry: ...

    def wait_for_xid(self, timeout: float) -> Xid | None: ...

    def close(self) -> None:
        """Releases every handle, after waiting for a running `wait_for_xid` to return."""
