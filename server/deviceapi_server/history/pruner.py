"""Deletes the events that are too old or too many."""

import asyncio
import bisect
import contextlib
import enum
from datetime import UTC, timedelta
from operator import attrgetter

from deviceapi.clock import Clock
from deviceapi.errors import NotFound, Unavailable
from deviceapi.keys import ObjectKey
from deviceapi.wire.device_v1alpha1 import EVENT_KIND
from deviceapi_server.api.objects import Objects
from deviceapi_server.store.store import Store
from deviceapi_server.system.parts import Part
from deviceapi_server.system.triggers import Trigger

KEPT_FOR = timedelta(days=90)
_PRUNE_SECONDS = 3600.0
_DELETED_AT_ONCE = 100


class Origin(enum.StrEnum):
    """Who can cause an event at will. An event is named by its origin and a rising number."""

    NODE = "node"
    WRITE = "write"
    """A client, by changing an object."""
    NOTE = "note"
    """A client, with `record_event`."""


# Each limit is for that origin and those listed before it together. So no origin displaces the events of an earlier
# one, and each has room for some.
KEPT_EVENTS = {Origin.NODE: 8000, Origin.WRITE: 9000, Origin.NOTE: 10_000}


class EventPruner(Part):
    """Prunes after each new event, and once an hour."""

    def __init__(self, store: Store, clock: Clock) -> None:
        self._events = Objects(EVENT_KIND, store, clock, trusted=True)
        self._table = store.tables[EVENT_KIND]
        self._clock = clock
        self._started = (clock.now(), clock.monotonic())
        self.trigger = Trigger(clock)
        self._events.subscribe(lambda change: self.trigger.fire() if change.previous is None else None)

    async def run(self) -> None:
        while True:
            with contextlib.suppress(Unavailable):
                while surplus := self._surplus():
                    await asyncio.gather(*map(self._delete, surplus[:_DELETED_AT_ONCE]))
            await self.trigger.wait(_PRUNE_SECONDS)

    async def _delete(self, key: ObjectKey) -> None:
        with contextlib.suppress(NotFound):
            await self._events.delete(key)

    def _surplus(self) -> list[ObjectKey]:
        surplus = []
        kept_above = 0
        for origin, most in KEPT_EVENTS.items():
            keys = self._oldest_first(origin)
            too_many = max(kept_above + len(keys) - most, 0)
            surplus += keys[:too_many] or self._too_old(keys)
            kept_above += len(keys) - too_many
        return surplus

    def _oldest_first(self, origin: Origin) -> list[ObjectKey]:
        keys = self._table.sorted_keys
        start, end = (bisect.bisect(keys, f"{origin}{mark}", key=attrgetter("name")) for mark in "-.")
        return keys[start:end]

    def _too_old(self, keys: list[ObjectKey]) -> list[ObjectKey]:
        # A clock that is set years ahead by mistake must not erase the history.
        time_of_day, monotonic = self._started
        now = min(self._clock.now(), time_of_day + timedelta(seconds=self._clock.monotonic() - monotonic))
        found = []
        for key in keys[:_DELETED_AT_ONCE]:
            event = self._events.get(key)
            if now - event.first_time.ToDatetime(UTC) <= KEPT_FOR:
                break
            if now - event.time.ToDatetime(UTC) > KEPT_FOR:
                found.append(key)
        return found
