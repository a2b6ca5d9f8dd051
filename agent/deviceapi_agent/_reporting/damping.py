"""Decides when the parts of a Gpu or GpuNode that change often are worth a write of their own to the cluster."""

import math
from collections import deque

from deviceapi.clock import Clock
from deviceapi.internal.cluster.connection import Document
from deviceapi.wire.device_v1alpha1 import GPU_KIND
from deviceapi_agent._reporting.documents import WAVERING_PARTS, without_volatile_fields

# A change of Xid counts alone is written once they have stopped changing, and at most once in each interval.
_COUNTS_QUIET_SECONDS = 60.0
_COUNTS_INTERVAL_SECONDS = 600.0
# A GPU's first change of vitals in each interval is written at once. All of the node's GPUs share a few more writes.
_VITALS_INTERVAL_SECONDS = 300.0
_SHARED_WRITES = 2
_SHARED_SECONDS = 120.0


class Damping:
    """Keeps a storm of Xids, or a slowdown that comes and goes, from costing a write at each change."""

    def __init__(self, clock: Clock) -> None:
        self._clock = clock
        self._counts: dict[str, tuple[object, float]] = {}
        self._counts_written_at: dict[str, float] = {}
        self._vitals_written_at: dict[str, float] = {}
        self._shared_write_times = deque([-math.inf] * _SHARED_WRITES, maxlen=_SHARED_WRITES)

    def is_due(self, name: str, status: Document, found: Document | None) -> bool:
        """Returns whether to write this mirror's status now. If so, the write is counted."""
        written = (found or {}).get("status", {})
        return self._are_counts_due(name, status, written) or self._are_vitals_due(name, status, written)

    def _are_counts_due(self, name: str, status: Document, written: Document) -> bool:
        now = self._clock.monotonic()
        counts = (status.get("xids"), status.get("sxids"))
        if name not in self._counts or self._counts[name][0] != counts:
            self._counts[name] = counts, now
        _, changed_at = self._counts[name]
        written_at = self._counts_written_at.get(name, -math.inf)
        due_at = max(changed_at + _COUNTS_QUIET_SECONDS, written_at + _COUNTS_INTERVAL_SECONDS)
        is_due = counts != (written.get("xids"), written.get("sxids")) and now >= due_at
        if is_due:
            self._counts_written_at[name] = now
        return is_due

    def _are_vitals_due(self, name: str, status: Document, written: Document) -> bool:
        if all(status.get(part) == written.get(part) for part in WAVERING_PARTS):
            return False
        if without_volatile_fields(GPU_KIND, status) != without_volatile_fields(GPU_KIND, written):
            return False  # It is written anyway.
        now = self._clock.monotonic()
        if now - self._vitals_written_at.get(name, -math.inf) < _VITALS_INTERVAL_SECONDS:
            if now - self._shared_write_times[0] < _SHARED_SECONDS:
                return False
            self._shared_write_times.append(now)
        self._vitals_written_at[name] = now
        return True
