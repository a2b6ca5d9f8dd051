"""Tells from a port's counters whether errors are rising, and how often its link has gone down.

Only a rise between two readings counts. So an old total, or a counter that is stuck at its ceiling, raises no alarm.
"""

from collections import Counter
from collections.abc import Mapping
from typing import NamedTuple

from deviceapi_server.driver.rdma.interface import LINK_DOWNED


class _Limit(NamedTuple):
    rise: int
    """The most that is harmless."""
    seconds: float


# Programs and congestion can raise the other counters, which therefore only go to the metrics.
_LIMITS = {
    "excessive_buffer_overrun_errors": _Limit(0, 60),
    "local_link_integrity_errors": _Limit(0, 60),
    "link_error_recovery": _Limit(5, 60),
    "port_rcv_errors": _Limit(600, 60),
    "symbol_error": _Limit(120, 3600),
}


class _Rise(NamedTuple):
    counter: str
    amount: int
    counts_until: float


class CounterHistory:
    """One port's recent counters. They are not stored, so each start of the server takes a new baseline."""

    def __init__(self) -> None:
        self.latest: Mapping[str, int] = {}
        self._has_compared = False
        self._rises: list[_Rise] = []
        self._has_been_down = False
        self._downs_seen = 0
        """The losses of the link that polls have seen since the last reading."""

    @property
    def is_quiet(self) -> bool:
        """Whether neither the passing of time nor the same reading again can change anything."""
        return not self._rises and (not self.latest or (self._has_compared and not self._has_been_down))

    def note_state(self, *, is_active: bool, went_down: bool) -> None:
        """Takes a poll of the state."""
        self._has_been_down |= not is_active
        self._downs_seen += went_down

    def note_counters(self, counters: Mapping[str, int], now: float, *, is_active: bool) -> int:
        """Takes a reading, and returns how many losses of the link it shows that the polls of the state have missed."""
        earlier = self.latest
        self.latest = counters
        rises = {name: counters[name] - earlier[name] for name in counters.keys() & earlier.keys()}
        if not earlier or any(rise < 0 for rise in rises.values()):  # A fall means that they were cleared.
            rises = {}
        self._has_compared |= bool(earlier) or not counters
        # A link that goes down or comes up counts a burst of errors, which says nothing of it afterwards.
        if not (self._has_been_down or rises.get(LINK_DOWNED)):
            counted = ((name, limit) for name, limit in _LIMITS.items() if rises.get(name))
            self._rises += (_Rise(name, rises[name], now + limit.seconds) for name, limit in counted)
        self._has_been_down = not is_active
        missed = max(rises.get(LINK_DOWNED, 0) - self._downs_seen, 0)
        self._downs_seen = 0
        return missed

    def forget_baseline(self) -> None:
        """Call it when readings pause, since a rise over a long time would pass for a quick one."""
        self.latest = {}
        self._has_compared = False

    def rising(self, now: float) -> tuple[str, ...] | None:
        """Returns the counters that have risen past their limits, or None until two readings have been compared."""
        self._rises = [rise for rise in self._rises if rise.counts_until > now]
        totals = Counter[str]()
        for rise in self._rises:
            totals[rise.counter] += rise.amount
        rising = tuple(name for name, limit in _LIMITS.items() if totals[name] > limit.rise)
        return rising if self._has_compared else None
