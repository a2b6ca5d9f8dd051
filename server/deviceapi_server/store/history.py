"""The recent changes of one kind. A watcher is only a position in it, so a slow one costs nothing and delays nobody."""

import asyncio
import bisect
from operator import attrgetter
from typing import NamedTuple

from deviceapi.clock import Clock
from deviceapi.errors import Expired
from deviceapi.keys import ObjectKey

KEPT_EVENTS = 10_000
KEPT_BYTES = 48 * 1024 * 1024


class Event(NamedTuple):
    """One committed change of one object."""

    revision: int
    key: ObjectKey
    data: bytes
    """The encoded object: for a deletion, its last state with the deletion's version."""
    previous: bytes | None
    deleted: bool

    @property
    def size(self) -> int:
        return max(len(self.data), len(self.previous or b""))


class History:
    """A bounded log of changes, from which watches are served."""

    def __init__(self, floor: int) -> None:
        self._floor = floor
        self._events: list[Event] = []
        self._bytes = 0
        self._waiters: set[asyncio.Event] = set()

    @property
    def latest(self) -> int:
        return self._events[-1].revision if self._events else self._floor

    def append(self, event: Event) -> None:
        self._events.append(event)
        self._bytes += event.size
        # Trimmed in steps, since each trim moves the whole list.
        if len(self._events) > KEPT_EVENTS * 1.05 or self._bytes > KEPT_BYTES * 1.05:
            self._trim()
        self.wake()

    def expire(self, revision: int) -> None:
        """Forgets everything up to the store's present revision."""
        self._floor = revision
        self._events = []
        self._bytes = 0
        self.wake()

    def _trim(self) -> None:
        dropped = 0
        while len(self._events) - dropped > KEPT_EVENTS or self._bytes > KEPT_BYTES:
            self._bytes -= self._events[dropped].size
            self._floor = self._events[dropped].revision
            dropped += 1
        del self._events[:dropped]

    def after(self, revision: int, limit: int) -> list[Event]:
        if revision < self._floor:
            raise Expired(f"resource version {revision} is too old: history starts at {self._floor}; list again")
        start = bisect.bisect_right(self._events, revision, key=attrgetter("revision"))
        return self._events[start : start + limit]

    async def changed(self, timeout: float | None) -> None:
        """Returns after the next event or `wake`, or when the time is up."""
        waiter = asyncio.Event()
        self._waiters.add(waiter)
        try:
            await (waiter.wait() if timeout is None else Clock().wait(waiter, timeout))
        finally:
            self._waiters.discard(waiter)

    def wake(self) -> None:
        while self._waiters:
            self._waiters.pop().set()
