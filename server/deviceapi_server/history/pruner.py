"""Deletes the events that are too old or too many."""

import asyncio
import contextlib
import enum
import itertools
from collections import defaultdict
from collections.abc import Iterable
from datetime import UTC, timedelta

from deviceapi.clock import Clock
from deviceapi.errors import NotFound, Unavailable
from deviceapi.internal.codec.event_notes import CRITICAL, WARNING
from deviceapi.internal.records import KEPT_FOR
from deviceapi.internal.vocabulary import READY
from deviceapi.keys import ObjectKey
from deviceapi.wire.device_v1alpha1 import EVENT_KIND, GPU_KIND, Event
from deviceapi_server.api.objects import Objects
from deviceapi_server.store import history
from deviceapi_server.store.store import Store
from deviceapi_server.system.parts import Part
from deviceapi_server.system.triggers import Trigger

_PRUNE_SECONDS = 3600.0
_DELETED_AT_ONCE = 100


class Origin(enum.StrEnum):
    """Who can cause an event at will. An event is named by its origin and a rising number."""

    NODE = "node"
    WRITE = "write"
    """A client, by changing an object."""
    NOTE = "note"
    """A client, with `record_event`."""
    REPORT = "report"
    """A job, through its pod's own socket."""


class _Worth(enum.IntEnum):
    """Where there are too many events, those of the least worth go first, and the oldest of those."""

    HARMLESS_XID = enum.auto()
    ORDINARY = enum.auto()
    CRITICAL = enum.auto()


def _worth_of(event: Event) -> _Worth:
    took_a_gpu_out = event.object_kind == GPU_KIND.name and event.condition.endswith(READY) and event.ready == "False"
    if event.severity == CRITICAL or (event.severity == WARNING and took_a_gpu_out):
        return _Worth.CRITICAL
    return _Worth.HARMLESS_XID if event.xid else _Worth.ORDINARY


# Each limit is for that origin and those listed before it together, so each origin has room for some.
KEPT_EVENTS = {Origin.NODE: 8000, Origin.WRITE: 9000, Origin.NOTE: 10_000, Origin.REPORT: 11_000}
_XIDS = (Origin.NODE, _Worth.HARMLESS_XID)
# What goes when an origin's limit is passed, in order. Of the node's own events, a client displaces only harmless Xids.
_DISPLACED = {
    Origin.NODE: (_XIDS, (Origin.NODE, _Worth.ORDINARY), (Origin.NODE, _Worth.CRITICAL)),
    Origin.WRITE: ((Origin.WRITE, _Worth.ORDINARY), _XIDS, (Origin.WRITE, _Worth.CRITICAL)),
    Origin.NOTE: (
        (Origin.NOTE, _Worth.ORDINARY),
        _XIDS,
        (Origin.WRITE, _Worth.ORDINARY),
        (Origin.NOTE, _Worth.CRITICAL),
    ),
    Origin.REPORT: ((Origin.REPORT, _Worth.ORDINARY),),
}


class EventPruner(Part):
    """Prunes after each new event, and once an hour."""

    def __init__(self, store: Store, clock: Clock) -> None:
        self._events = Objects(EVENT_KIND, store, clock, trusted=True, observes=True)
        self._keys: defaultdict[tuple[str, _Worth], dict[ObjectKey, None]] = defaultdict(dict)
        """The events of each origin and worth, oldest first."""
        for key in store.tables[EVENT_KIND].sorted_keys:
            self._index(key, self._events.get(key))
        self._clock = clock
        self._started = (clock.now(), clock.monotonic())
        self.trigger = Trigger(clock)
        self._events.subscribe(self._follow)

    def _follow(self, change: history.Event) -> None:
        if change.deleted:
            for keys in self._keys.values():
                keys.pop(change.key, None)
        elif change.previous is None:
            self._index(change.key, Event.FromString(change.data))
            self.trigger.fire()

    def _index(self, key: ObjectKey, event: Event) -> None:
        self._keys[key.name.partition("-")[0], _worth_of(event)][key] = None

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
        """Returns some of the events that must go. It is called until there are none."""
        if too_old := [key for keys in self._keys.values() for key in self._too_old(keys)]:
            return too_old
        count = 0
        for origin, most in KEPT_EVENTS.items():
            count += sum(len(self._keys[origin, worth]) for worth in _Worth)
            if count > most:
                least_first = itertools.chain.from_iterable(self._keys[group] for group in _DISPLACED[origin])
                return list(itertools.islice(least_first, count - most))
        return []

    def _too_old(self, keys: Iterable[ObjectKey]) -> list[ObjectKey]:
        # A clock that is set years ahead by mistake must not erase the history.
        time_of_day, monotonic = self._started
        now = min(self._clock.now(), time_of_day + timedelta(seconds=self._clock.monotonic() - monotonic))
        found = []
        for key in itertools.islice(keys, _DELETED_AT_ONCE):
            event = self._events.get(key)
            if now - event.first_time.ToDatetime(UTC) <= KEPT_FOR:
                break
            if now - event.time.ToDatetime(UTC) > KEPT_FOR:
                found.append(key)
        return found
