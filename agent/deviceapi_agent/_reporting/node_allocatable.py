"""Tells when the Node still counts devices that have gone out of service.

The kubelet refuses such a device at once, but by default updates the Node only every ten seconds. Meanwhile the
scheduler binds pods for it, each fails admission, and its controller makes the next.
"""

import math
from collections.abc import Iterable
from decimal import Decimal
from typing import NamedTuple

from deviceapi.clock import Clock
from deviceapi.internal.cluster.connection import Document
from deviceapi.v1alpha1 import OfferedResource

LONGEST_SECONDS = 30.0
"""A kubelet that takes longer is not waited for."""
_KUBELET_PERIOD_SECONDS = 10.0
# A flapping device gets only this many windows in that time, so that it cannot keep pods off its healthy neighbours.
_MOST_WINDOWS = 4
_BUDGET_SECONDS = 300.0


class _Window(NamedTuple):
    opened_at: float
    healthy: int
    allocatable: dict[str, int]


class AllocatableLag:
    """Compares the server's healthy counts with the Node's. DRA's classes are not among those, and so never lag."""

    def __init__(self, clock: Clock) -> None:
        self._clock = clock
        self._names: set[str] = set()
        self._recent: list[_Window] = []
        self._open: _Window | None = None
        self._lagging_at: int | None = None
        """The number of healthy devices at the last look, if the Node counted more."""
        self._lagged_until = -math.inf

    def is_waiting(self, resources: Iterable[OfferedResource], node: Document) -> bool:
        """Returns whether new pods should wait for the kubelet. Call it at each change, and while it is true."""
        now = self._clock.monotonic()
        healthy = {resource.name: resource.healthy for resource in resources}
        self._names |= healthy.keys()
        # A resource that a new config has dropped has none. With no resource at all, they may be another plugin's.
        counted = node.get("status", {}).get("allocatable", {})
        allocatable = {name: _count(counted.get(name, "0")) for name in (self._names if healthy else ())}
        lags = any(count > healthy.get(name, 0) for name, count in allocatable.items())
        total = sum(healthy.values())

        if lags or self._lagging_at is not None:
            self._lagged_until = now
        if lags and (self._lagging_at is None or total < self._lagging_at):
            self._begin(_Window(now, total, allocatable))
        self._lagging_at = total if lags else None

        if self._open:
            # If the device has only come back, it may be flapping, so the window stays open for one more update.
            is_over = allocatable != self._open.allocatable or now - self._lagged_until >= _KUBELET_PERIOD_SECONDS
            if (is_over and not lags) or now - self._open.opened_at >= LONGEST_SECONDS:
                self._open = None
        return self._open is not None

    def _begin(self, window: _Window) -> None:
        self._recent = [each for each in self._recent if window.opened_at - each.opened_at < _BUDGET_SECONDS]
        is_a_new_loss = all(window.healthy < each.healthy for each in self._recent)
        if is_a_new_loss or (self._open is None and len(self._recent) < _MOST_WINDOWS):
            self._recent.append(window)
            self._open = window


def _count(quantity: str) -> int:
    """The API server writes whole thousands with a suffix, as in `1k`."""
    return int(Decimal(quantity.replace("k", "e3").replace("M", "e6")))
