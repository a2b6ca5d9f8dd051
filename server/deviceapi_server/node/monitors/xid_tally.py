"""Tells a new Xid from one that a second source reports again."""

from collections import Counter
from dataclasses import dataclass, field

import cachetools

from deviceapi.clock import Clock
from deviceapi_server.driver.interface import NVML, XID_LINE, Xid

SAME_WITHIN_SECONDS = 10.0
_Identity = tuple[str, int, int | None]


@dataclass
class _Burst:
    """The recent reports of one Xid code on one device."""

    counts: Counter[str] = field(default_factory=Counter)
    """How many each source has reported."""
    brought_a_fault: bool = False


class XidTally:
    """Counts recent Xids by source.

    NVML and the kernel log report one Xid without an id, so the larger count is right.
    """

    def __init__(self, clock: Clock) -> None:
        self._bursts: cachetools.TTLCache[_Identity, _Burst] = cachetools.TTLCache(
            4096, SAME_WITHIN_SECONDS, clock.monotonic
        )

    def is_new(self, xid: Xid, *, has_its_fault: bool) -> bool:
        """Whether no other source has reported this one. One that follows the end of its fault is new, however soon."""
        burst = self._bursts.get(identity_of(xid))
        if burst is None or (burst.brought_a_fault and not has_its_fault):
            self._bursts.pop(identity_of(xid), None)
            return True
        return burst.counts[xid.source] == max(burst.counts.values())

    def with_instance(self, line: Xid) -> Xid | None:
        """Returns the line with the MIG instance of an NVML event that has no line yet, if there is such an event."""
        for (uuid, code, instance), burst in self._bursts.items():
            if (uuid, code) == (line.uuid, line.code) and burst.counts[NVML] > burst.counts[XID_LINE]:
                return line._replace(gpu_instance_id=instance)
        return None

    def is_only_logged(self, line: Xid) -> bool:
        """Whether NVML sent no event for the last line like this one."""
        burst = self._bursts.get(identity_of(line))
        return burst is not None and burst.counts[XID_LINE] > burst.counts[NVML]

    def count(self, xid: Xid, *, has_its_fault: bool) -> None:
        burst = self._bursts[identity_of(xid)] = self._bursts.get(identity_of(xid)) or _Burst()
        burst.counts[xid.source] += 1
        burst.brought_a_fault = has_its_fault


def identity_of(xid: Xid) -> _Identity:
    return xid.uuid, xid.code, xid.gpu_instance_id
