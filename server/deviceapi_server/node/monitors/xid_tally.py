"""Tells an Xid that is heard a second way from a second Xid."""

from collections import Counter
from dataclasses import dataclass, field

import cachetools

from deviceapi.clock import Clock
from deviceapi_server.driver.interface import NVML, XID_LINE, Xid

SAME_WITHIN_SECONDS = 10.0
_Likeness = tuple[str, int, int | None]


@dataclass
class _Run:
    counts: Counter[str] = field(default_factory=Counter)
    """By source."""
    brought_a_fault: bool = False


class XidTally:
    """NVML's events carry no time or number to match a line by. So as many have happened as the fullest source says."""

    def __init__(self, clock: Clock) -> None:
        self._runs: cachetools.TTLCache[_Likeness, _Run] = cachetools.TTLCache(
            4096, SAME_WITHIN_SECONDS, clock.monotonic
        )

    def is_new(self, xid: Xid, *, has_its_fault: bool) -> bool:
        """One that comes after its fault has ended is news, however soon."""
        run = self._runs.get(likeness(xid))
        if run is None or (run.brought_a_fault and not has_its_fault):
            self._runs.pop(likeness(xid), None)
            return True
        return run.counts[xid.source] == max(run.counts.values())

    def with_instance(self, line: Xid) -> Xid | None:
        """A line that names no MIG instance, with that of an event which NVML has told of and the log has not."""
        for (uuid, code, instance), run in self._runs.items():
            if (uuid, code) == (line.uuid, line.code) and run.counts[NVML] > run.counts[XID_LINE]:
                return line._replace(gpu_instance_id=instance)
        return None

    def is_only_logged(self, line: Xid) -> bool:
        """Whether NVML has just kept silent about one like it."""
        run = self._runs.get(likeness(line))
        return run is not None and run.counts[XID_LINE] > run.counts[NVML]

    def count(self, xid: Xid, *, has_its_fault: bool) -> None:
        run = self._runs[likeness(xid)] = self._runs.get(likeness(xid)) or _Run()
        run.counts[xid.source] += 1
        run.brought_a_fault = has_its_fault


def likeness(xid: Xid) -> _Likeness:
    return xid.uuid, xid.code, xid.gpu_instance_id
