"""Notices a reconcile that keeps waking itself, as one does that writes the time to its own object."""

import logging
import math
import time
from dataclasses import dataclass, field

import cachetools

from deviceapi.internal.runtime import write_log
from deviceapi.internal.runtime.write_log import MAX_VERSIONS, Version
from deviceapi.keys import ObjectKey

log = logging.getLogger("deviceapi_client")

MAX_STREAK = 50
"""A key may wake itself this often in a row, as a state machine does with each step."""
PAUSE_SECONDS = 0.1
_LOG_INTERVAL_SECONDS = 600.0
_MAX_KEYS = 10_000

OTHER_CAUSE = Version("", "another cause")
"""Stands for a wake that cannot be the echo of a write, such as a resync."""
_OWN_REQUEST = Version("", "its own request")


@dataclass(slots=True)
class _History:
    written: set[Version] = field(default_factory=set)
    """What the key's latest run has written."""
    written_before: set[Version] = field(default_factory=set)
    """What the run before that wrote, since a watch may lag."""
    wakes: set[Version] = field(default_factory=set)
    """The changes that have queued the key since its latest run began."""
    streak: int = 0


class SelfWakeDetector:
    """Counts each key's runs in a row that nothing caused but the key's own earlier runs.

    A change is the key's own if a write of its reconcile returned that version. Any other change ends the streak.
    """

    def __init__(self, name: str) -> None:
        self._name = name
        self._histories: cachetools.LRUCache[ObjectKey, _History] = cachetools.LRUCache(_MAX_KEYS)
        self._logged_at = -math.inf
        self.count = 0
        """The number of runs that were part of such a loop."""

    def note_change(self, key: ObjectKey, version: Version) -> None:
        history = self._histories.get(key)
        if history:
            history.wakes.add(version if len(history.wakes) < MAX_VERSIONS else OTHER_CAUSE)

    def note_request(self, key: ObjectKey) -> None:
        """Notes an `enqueue`, or a requeue with no delay."""
        history = self._histories.get(key)
        if history and history.written is write_log.current.get():
            history.written.add(_OWN_REQUEST)
            history.wakes.add(_OWN_REQUEST)
        else:
            self.note_change(key, OTHER_CAUSE)

    def begin_run(self, key: ObjectKey) -> bool:
        """Starts a new write log in this task, and returns whether the run must first wait for `PAUSE_SECONDS`.

        A write that changes nothing returns the latest version, which may be another writer's. So a writer that is in
        step with the reconcile looks like the reconcile itself. Only such a writer goes on during the pause.
        """
        last = self._histories.get(key) or _History()
        is_self_woken = bool(last.wakes) and last.wakes <= last.written | last.written_before
        history = _History(written_before=last.written, streak=last.streak + 1 if is_self_woken else 0)
        self._histories[key] = history
        write_log.current.set(history.written)
        if history.streak > MAX_STREAK:
            self._report(key, last.wakes)
        return history.streak == MAX_STREAK

    def end_run(self, key: ObjectKey) -> None:
        history = self._histories.get(key)
        if history and not (history.written or history.written_before):
            del self._histories[key]

    def _report(self, key: ObjectKey, wakes: set[Version]) -> None:
        self.count += 1
        if time.monotonic() - self._logged_at < _LOG_INTERVAL_SECONDS:
            return
        self._logged_at = time.monotonic()
        if written := wakes - {_OWN_REQUEST}:
            cause = f"its own write to {min(written).name}. Write only what has changed, and no time or count of runs"
        else:
            cause = "its own enqueue or requeue. Return a Result with a requeue_after above 0"
        log.warning(
            "%s keeps waking itself on %s: over %d runs in a row had no cause but %s",
            self._name,
            key,
            MAX_STREAK,
            cause,
        )
