"""The seam between the server and a GPU driver, real or simulated."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol

from deviceapi.wire.device_v1alpha1 import Hardware, Readings, Vitals

# NVML's recovery action for a dead IMEX daemon. It is set on every GPU, and ends only when a new daemon runs.
RECOVER_IMEX = 5
# Those that cost one quick query.
FAST_VITALS = ("hardware_slowdown", "thermal_slowdown", "power_brake_slowdown")
# How an Xid was heard.
NVML = "NVML"
XID_LINE = "its line"
OTHER_LINE = "a line that describes it"


class DriverError(Exception):
    """The driver failed, and may work later. The message gives the cause and the remedy."""


@dataclass(frozen=True)
class Discovery:
    gpus: Mapping[str, Hardware]
    """By UUID."""
    problems: Sequence[str] = ()
    """One for each GPU that could not be read."""
    unreadable: Mapping[str, Hardware] = field(default_factory=dict)
    """Of the GPUs that could not be read or are not listed, those whose UUID is known, with what else is."""
    display_adapters: frozenset[str] = frozenset()
    """By UUID. They are no GPUs to offer."""
    on_the_bus: Sequence[str] | None = None
    """The PCI address of each GPU that should be ours, if that can be told."""
    load_id: str = ""
    """Differs after the kernel module has been loaded again. Empty if that cannot be told."""

    @property
    def count(self) -> int:
        return len(self.gpus) + len(self.problems) + len(self.display_adapters)


class MigLayout(NamedTuple):
    enabled: bool
    uuids: tuple[str, ...]

    @classmethod
    def of(cls, hardware: Hardware) -> "MigLayout":
        return cls(hardware.mig_enabled, tuple(mig.uuid for mig in hardware.mig_devices))


@dataclass(frozen=True)
class Probe:
    """A quick look at one GPU."""

    lost: bool = False
    """The driver knows the GPU, and cannot reach it."""
    missing: bool = False
    """The driver does not know the GPU."""
    error: str = ""
    """Any other error that the driver answered with."""
    recovery_action: int | None = None
    """What the driver says the GPU needs, by NVML's numbers: 0 for nothing, and None if it cannot say."""
    reports_xids: bool = True
    lacks_mig_rights: bool = False
    """The GPU is split, and the kernel keeps its Xids from this process."""
    is_mig_read_refused: bool = False
    """The GPU is split, and the driver refuses to tell its memory. Its Xids may be heard all the same."""
    mig_layout: MigLayout | None = None
    """None if the driver cannot say."""

    @property
    def absent(self) -> bool:
        return self.lost or self.missing

    @property
    def answered(self) -> bool:
        return not (self.absent or self.error)

    @property
    def asks_for_recovery(self) -> bool:
        """Of this GPU itself."""
        return self.recovery_action not in (None, 0, RECOVER_IMEX)

    @property
    def asks_for_nothing(self) -> bool:
        return self.recovery_action is not None and not self.asks_for_recovery

    @property
    def good(self) -> bool:
        return self.answered and not self.asks_for_recovery


class Xid(NamedTuple):
    uuid: str
    code: int
    gpu_instance_id: int | None = None
    compute_instance_id: int | None = None
    source: str = NVML
    # The rest is known only from the kernel's log.
    line: str = ""
    line_number: int | None = None
    is_fatal: bool | None = None
    """How the driver marked an NVLink error."""
    seconds_ago: float = 0.0


class Driver(Protocol):
    """Any call may block for ever. `wait_for_xid` has one thread, vitals and readings another, and the rest a third."""

    def open(self) -> None: ...

    def discover(self) -> Discovery:
        """Describes every GPU, and subscribes to its Xids."""

    def count(self) -> int:
        """How many GPUs it lists, readable or not."""

    def probe(self, uuid: str) -> Probe: ...

    def processes(self, uuid: str) -> list[int] | None:
        """The host's IDs of the processes that have work on the GPU. None if the driver will not say."""

    def vitals(self, uuid: str, *, only_fast: bool) -> Vitals:
        """Whatever the GPU does not answer is absent, here and in its readings."""

    def readings(self, uuid: str) -> Readings: ...

    def wait_for_xid(self, timeout: float) -> Xid | None: ...

    def close(self) -> None:
        """Lets go of every handle, once a running `wait_for_xid` has returned."""
