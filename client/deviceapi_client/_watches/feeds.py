"""One interface to two watch RPCs: our server's batched watch, and the plain watch of NVIDIA's servers.

A feed reads either as batches of events, whose objects are still wire messages.
"""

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
    """An event's type says what happened to the object. Each member equals its own name as a string."""

    ADDED = "ADDED"
    MODIFIED = "MODIFIED"
    DELETED = "DELETED"


EVENT_TYPES = {member.value: member for member in EventType}


class Batch(NamedTuple):
    events: Sequence[tuple[str, Any]]
    """Each event's type and object. A bookmark is a batch with no events."""
    version: str
    """The resource version to resume from after these events. It is empty if the server gave none."""


class BatchedFeed:
    """This feed reads our server's watch, which sends batches and bookmarks, and applies selectors itself."""

    def __init__(self, stream: Stream, first: Any) -> None:
        self._stream = stream
        self.first = _batch_of(first)

    async def next(self, timeout: float | None) -> Batch | None:
        response = await self._stream.next(timeout)
        return None if response is None else _batch_of(response)

    async def next_or_end(self, timeout: float) -> Batch | None:
        response = await self._stream.next_or_end(timeout)
        return None if response is None else _batch_of(response)


def _batch_of(response: Any) -> Batch:
    events = [(type, event.object) for event in response.events[:] if (type := event.type) in EVENT_TYPES]
    return Batch(events, response.resource_version)


class PlainFeed:
    """This feed reads the watch of NVIDIA's servers, which send one event per message and ignore selectors."""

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
        return Batch(self._apply_selector(event.type, event.object) if event.type in EVENT_TYPES else (), "")

    def _apply_selector(self, type: str, obj: Any) -> list[tuple[str, Any]]:
        """Filters an event. An object that enters the selection is ADDED, and one that leaves it is DELETED."""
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
    """Opens the batched watch from `version` or, if the server lacks it, the plain watch from `plain_version`."""

    def stream(verb: str, version: str) -> contextlib.aclosing[Stream]:
        responses = collection.watch(verb, selector, version, bookmark_ms)
        return contextlib.aclosing(Stream(responses, is_intercepted=bool(collection.connection.interceptors)))

    async with stream("watch_batches", version) as batches:
        try:
            first = await batches.next(start_timeout)  # The server sends a batch at once, to confirm the watch.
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
