"""The checks of a network port. Their delays work as those of a GPU's checks do."""

from collections.abc import Callable
from typing import NamedTuple

from deviceapi.internal.vocabulary import NIC_MISSING
from deviceapi.wire.device_v1alpha1 import NicStatus
from deviceapi_server.driver.rdma.interface import ACTIVE, DOWN
from deviceapi_server.node.health.checks import Verdict

FLAPS = 3
FLAP_SECONDS = 600.0
HOT_SECONDS = 1800.0
"""The kernel does not say when a card has cooled down."""

_PASS = Verdict("")
_IF_BY_DESIGN = "if that is by design, run 'device-ctl accept-nic' on it"


class Evidence(NamedTuple):
    """What the checks of one port need to know besides its status."""

    read_error: str = ""
    rising_counters: tuple[str, ...] | None = None
    """It is None until the counters have been read twice."""
    below_siblings: str = ""
    """How its card has always been worse than most like it, if it has."""


class NicCheck(NamedTuple):
    """One row of the table. The config file says by its name whether it warns or takes GPUs out."""

    name: str
    judge: Callable[[NicStatus, Evidence], Verdict | None]
    """Returns None if it cannot tell. A problem is a predicate, whose subject is the port."""

    @property
    def reason(self) -> str:
        return self.name[0].upper() + self.name[1:]


def _firmware(status: NicStatus, _: Evidence) -> Verdict:
    line = status.history.firmware_line
    return Verdict(line and f"has firmware that has failed; the kernel says: {line}")


def _flapping(status: NicStatus, _: Evidence) -> Verdict:
    flaps = len(status.history.down_times) >= FLAPS
    return Verdict(f"has gone down {FLAPS} times or more in {FLAP_SECONDS / 60:g} minutes") if flaps else _PASS


def _missing(status: NicStatus, _: Evidence) -> Verdict:
    return Verdict(f"has vanished; {_IF_BY_DESIGN}") if status.state == NIC_MISSING else _PASS


def _down(status: NicStatus, _: Evidence) -> Verdict | None:
    if status.state == DOWN:
        return Verdict(f"is down ({status.physical_state})" if status.physical_state else "is down")
    return _PASS if status.state == ACTIVE else None


def _inactive(status: NicStatus, _: Evidence) -> Verdict | None:
    if status.state in ("Init", "Armed"):
        return Verdict("has a link, but no subnet manager has made it active")
    return _PASS if status.state == ACTIVE else None


def _rate(status: NicStatus, _: Evidence) -> Verdict | None:
    best = status.history.best_rate_gbps
    if 0 < status.rate_gbps < best:
        return Verdict(f"fell from {best:g} Gb/s to {status.rate_gbps:g}")
    return _PASS if status.rate_gbps else None


def _pcie_width(status: NicStatus, _: Evidence) -> Verdict | None:
    best = status.history.best_pcie_width
    if 0 < status.pcie_width < best:
        return Verdict(f"has a PCIe link that fell from {best} lanes to {status.pcie_width}")
    return _PASS if status.pcie_width else None


def _errors(_: NicStatus, seen: Evidence) -> Verdict | None:
    if seen.rising_counters:
        return Verdict(f"has rising error counters: {', '.join(seen.rising_counters)}")
    return None if seen.rising_counters is None else _PASS


def _hot(status: NicStatus, _: Evidence) -> Verdict:
    line = status.history.heat_line
    return Verdict(line and f"is too hot; the kernel says: {line}")


def _below_siblings(_: NicStatus, seen: Evidence) -> Verdict:
    return Verdict(seen.below_siblings and f"{seen.below_siblings}; {_IF_BY_DESIGN}")


def _unreadable(_: NicStatus, seen: Evidence) -> Verdict:
    return Verdict(seen.read_error and f"cannot be read, and so is not checked: {seen.read_error}")


FIRMWARE = NicCheck("nicFirmware", _firmware)
VANISHED = NicCheck("nicMissing", _missing)
INACTIVE = NicCheck("nicInactive", _inactive)
HOT = NicCheck("nicHot", _hot)
BELOW_SIBLINGS = NicCheck("nicBelowSiblings", _below_siblings)
UNREADABLE = NicCheck("nicUnreadable", _unreadable)
# Causes come before their effects, since GPUs and the node name only a port's first problem.
NIC_CHECKS = (
    FIRMWARE,
    NicCheck("nicFlapping", _flapping),
    VANISHED,
    NicCheck("nicDown", _down),
    INACTIVE,
    NicCheck("nicRate", _rate),
    NicCheck("nicPcieWidth", _pcie_width),
    NicCheck("nicErrors", _errors),
    HOT,
    BELOW_SIBLINGS,
    UNREADABLE,
)
