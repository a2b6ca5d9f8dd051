"""The two kinds of watch that servers offer, as one kind of batch. Events stay wire messages here."""

import contextlib
import enum
from collections.abc import AsyncIterator, Sequence
from typing import Any, NamedTuple

from deviceapi.errors import DeadlineExceeded, Expired, Unimplemented
from deviceapi.keys import ObjectKey, key_of
from deviceapi.objects import to_wire
from deviceapi.selectors import Selector
from deviceapi_client._transport.collection import Collection
from deviceapi_client._watches.stream import Stream


class EventType(enum.StrEnum):
    """What happened to an object. Each member equals its own name as text."""

    ADDED = "ADDED"
    MODIFIED = "MODIFIED"
    DELETED = "DELETED"


EVENT_TYPES = {member.value: member for member in EventType}


class Batch(NamedTuple):
    events: Sequence[tuple[str, Any]]
    """Each one's type and object. A bookmark has none."""
    version: str
    """Where to resume after them, if the server says."""


class BatchedFeed:
    def __init__(self, stream: Stream, first: Any) -> None:
        self._stream = stream
        self.first = _batch_of(first)

    async def next(self, timeout: float | None) -> Batch | None:
        return _batch_of(response) if (response := await self._stream.next(timeout)) is not None else None

    async def next_or_end(self, timeout: float) -> Batch | None:
        return _batch_of(response) if (response := await self._stream.next_or_end(timeout)) is not None else None


def _batch_of(response: Any) -> Batch:
    events = [(type, event.object) for event in response.events[:] if (type := event.type) in EVENT_TYPES]
    return Batch(events, response.resource_version)


class PlainFeed:
    """From an older server, which sends one event a message and ignores selectors."""

    first = Batch((), "")

    def __init__(self, stream: Stream, selector: Selector, selected: Sequence[Any]) -> None:
        self._stream = stream
        self._selector = selector
        self._selected: dict[ObjectKey, Any] = {key_of(obj): obj for obj in selected}

    async def next(self, timeout: float | None) -> Batch | None:
        event = await self._stream.next(timeout)
        if event is None:
            return None
        if event.type == "ERROR":
            raise Expired("the server ended the watch with an error; list again")
        return Batch(self._as_selected(event.type, event.object) if event.type in EVENT_TYPES else (), "")

    def _as_selected(self, type: str, obj: Any) -> list[tuple[str, Any]]:
        if self._selector.selects_all:
            return [(type, obj)]
        last = self._selected.pop(key_of(obj), None)
        if self._selector.matches(obj):
            if type == "DELETED":
                return [(type, obj)]
            self._selected[key_of(obj)] = obj
            return [("ADDED" if last is None else type, obj)]
        if last is None:
            return []
        last.metadata.resource_version = obj.metadata.resource_version
        return [("DELETED", last)]


@contextlib.asynccontextmanager
async def open_feed(
    collection: Collection[Any],
    selector: Selector,
    version: str,
    *,
    plain_version: str,
    start_timeout: float | None,
    bookmark_ms: int = 0,
) -> AsyncIterator[BatchedFeed | PlainFeed]:
    def stream(verb: str, version: str) -> contextlib.aclosing[Stream]:
        responses = collection.watch(verb, selector, version, bookmark_ms)
        return contextlib.aclosing(Stream(responses, is_intercepted=bool(collection.connection.interceptors)))

    async with stream("watch_batches", version) as batches:
        try:
            first = await batches.next(start_timeout)  # It answers at once, which shows that it is under way.
        except Unimplemented:
            pass
        else:
            if first is None:
                raise DeadlineExceeded(f"the server did not begin the watch within {start_timeout} s")
            yield BatchedFeed(batches, first)
            return
    async with stream("watch", plain_version) as events:
        events.begin()
        selected = [] if selector.selects_all else (await collection.list(selector, None)).items
        yield PlainFeed(events, selector, list(map(to_wire, selected)))
