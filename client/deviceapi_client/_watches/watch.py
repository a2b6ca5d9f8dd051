"""The watch that a client's `watch` method returns. It starts from one version, and ends at its first error."""

import contextlib
from collections import deque
from dataclasses import dataclass
from typing import Any, Generic, Self, TypeVar

from deviceapi.errors import ApiError
from deviceapi.objects import Object
from deviceapi.selectors import Selector
from deviceapi_client._transport.collection import Collection
from deviceapi_client._watches.feeds import EVENT_TYPES, Batch, BatchedFeed, EventType, PlainFeed, open_feed

T = TypeVar("T", bound=Object)


@dataclass(slots=True)
class WatchEvent(Generic[T]):
    """An event is one change to an object. For DELETED, `object` is the last state."""

    type: EventType
    object: T


class Watch(Generic[T]):
    """A watch yields events to `async for`, inside `async with`. It ends only by raising: `Expired` means list again.

    Once it is entered, no later change can be missed. Cancelling a wait for the next event loses nothing.
    """

    def __init__(self, collection: Collection[T], selector: Selector, resource_version: str) -> None:
        self.resource_version = resource_version
        """The version from which a new watch would resume. It advances even while no selected object changes."""
        self._collection = collection
        self._selector = selector
        self._opened = contextlib.AsyncExitStack()
        self._feed: BatchedFeed | PlainFeed | None = None
        self._failure: ApiError | None = None
        # Events are converted one at a time. A whole batch would live long enough to slow the garbage collector.
        self._events: deque[tuple[str, Any]] = deque()
        self._batch_version = ""

    async def __aenter__(self) -> Self:
        if self._feed is not None:
            raise RuntimeError("the watch is already open")
        version = self.resource_version
        timeout = self._collection.connection.timeout
        opening = open_feed(self._collection, self._selector, version, plain_version=version, start_timeout=timeout)
        self._feed = await self._opened.enter_async_context(opening)
        self._failure = None
        self._take(self._feed.first)
        return self

    async def __aexit__(self, *_: object) -> None:
        self._feed = None
        self._events.clear()
        await self._opened.aclose()

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> WatchEvent[T]:
        while not self._events:
            await self._read()
        type, wire = self._events.popleft()
        obj = self._collection.cls._from_wire(wire)
        self.resource_version = (not self._events and self._batch_version) or obj.metadata.resource_version
        return WatchEvent(EVENT_TYPES[type], obj)

    async def _read(self) -> None:
        if self._feed is None:
            raise RuntimeError("the watch is not open; use it inside 'async with'")
        if self._failure:
            raise self._failure
        try:
            if batch := await self._feed.next(None):
                self._take(batch)
        except ApiError as error:
            self._failure = error
            raise

    def _take(self, batch: Batch) -> None:
        self._events.extend(batch.events)
        self._batch_version = batch.version
        if batch.version and not self._events:
            self.resource_version = batch.version
