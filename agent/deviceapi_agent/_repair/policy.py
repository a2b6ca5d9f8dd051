"""The operator's settings for automatic repair."""

import enum
from dataclasses import dataclass
from fractions import Fraction
from pathlib import Path

from deviceapi.internal.cluster.shares import Limit


class Mode(enum.StrEnum):
    OFF = "off"
    """No repair begins, but one that an earlier agent began is still wound up."""
    DRY_RUN = "dry-run"
    ON = "on"


@dataclass(frozen=True, kw_only=True)
class Policy:
    """The values of the repair flags. Times are in seconds."""

    mode: Mode = Mode.OFF
    reset_command: str = ""
    driver_root: Path = Path("/")
    host_root: Path | None = None
    host_proc: Path = Path("/proc")
    reboot_sentinel: Path = Path("/var/run/reboot-required")
    no_reboots: bool = False
    max_attempts: int = 2
    max_concurrent_repairs: Limit = Limit(3)
    max_repairs_per_hour: Limit = Limit(10, Fraction(1, 100))
    max_failures_per_hour: Limit = Limit(3, Fraction(1, 200))
    drain_timeout: float = 1800
    reset_timeout: float = 300
    reboot_timeout: float = 21_600
