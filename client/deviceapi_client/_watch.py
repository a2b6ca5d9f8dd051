"""One watch, from one version, until its first error."""

import asyncio
import enum
from collections import deque
from collections.abc import AsyncGenerator
from dataclasses import dataclass
from typing import Any, Generic, Self, TypeVar

from deviceapi.errors import DeadlineExceeded, Expired, Unavailable, Unimplemented
from deviceapi.keys import ObjectKey
from deviceapi.objects import Object
from deviceapi.selectors import Selector
from deviceapi_client._client import Client

T = TypeVar("T", bound=Object)


class EventType(enum.StrEnum):
    """What happened to an object. Each member equals its own name as text."""

    ADDED = "ADDED"
    MODIFIED = "MODIFIED"
    DELETED = "DELETED"


_EVENT_TYPES = {member.value: member for member in EventType}


@dataclass(slots=True)
class WatchEvent(Generic[T]):
    """One change. For DELETED, `object` is the last state."""

    type: EventType
    object: T


class Watch(Generic[T]):
    """Events, for `async for` inside `async with`. It ends only by raising: `Expired` means list again.

    Once it is entered, no later change can be missed. Cancelling a wait for the next event loses nothing.
    """

    def __init__(self, client: Client[T], selector: Selector, resource_version: str) -> None:
        self.resource_version = resource_version
        """Where a new watch would resume. It also moves on while nothing that is selected changes."""
        self._client, self._selector = client, selector
        self._plain_version = resource_version
        self._patience = client._connection.timeout
        self._bookmark_ms = 0
        self._is_plain = False
        self._responses: AsyncGenerator[Any, None] | None = None
        self._reading: asyncio.Task[Any] | None = None
        self._events: deque[WatchEvent[T]] = deque()
        self._batch_version = ""
        self._selected: dict[ObjectKey, T] = {}

    async def __aenter__(self) -> Self:
        if self._responses is not None:
            raise RuntimeError("the watch is already open")
        try:
            try:
                # A batched watch answers at once, which shows that it is under way.
                self._open("watch_batches", self.resource_version)
                if not await self._arrives(self._patience):
                    raise DeadlineExceeded(f"the server did not begin the watch within {self._patience} s")
                self._take_response()
            except Unimplemented:
                await self._close()
                await self._open_plain()
        except BaseException:
            await self._close()
            raise
        return self

    async def __aexit__(self, *_: object) -> None:
        await self._close()

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> WatchEvent[T]:
        while not self._events:
            await self._arrives(None)
            self._take_response()
        event = self._events.popleft()
        self.resource_version = (not self._events and self._batch_version) or event.object.metadata.resource_version
        return event

    async def _next_events(self, timeout: float) -> list[WatchEvent[T]] | None:
        """All that is waiting, which is nothing for a bookmark. None if the server was silent for that long."""
        if not self._events:
            if not await self._arrives(timeout):
                return None
            self._take_response()
        events, self._events = list(self._events), deque()
        self.resource_version = self._batch_version or self.resource_version
        return events

    async def _open_plain(self) -> None:
        self._is_plain = True
        self._open("watch", self._plain_version)
        if not self._selector.selects_all:  # To tell what leaves the selection, on a server that ignores it.
            self._selected = {obj.key: obj for obj in (await self._client._list(self._selector, None)).items}

    def _open(self, verb: str, version: str) -> None:
        client = self._client
        client._connection.transport()
        request = client._scoped_request(verb, self._selector)
        request.opts.resource_version, request.opts.bookmark_interval_ms = version, self._bookmark_ms
        self._responses = client._connection.stream(client._kind, verb, request)
        self._read()

    def _read(self) -> asyncio.Task[Any]:
        """Reads in a task of its own, because gRPC ends the whole stream when one read is cancelled."""
        if self._responses is None:
            raise RuntimeError("the watch is not open; use it inside 'async with'")
        if self._reading is None:
            self._reading = asyncio.ensure_future(anext(self._responses, None))
        return self._reading

    async def _arrives(self, timeout: float | None) -> bool:
        if not (reading := self._read()).done():
            await asyncio.wait([reading], timeout=timeout)
        return reading.done()

    def _take_response(self) -> None:
        # A failed read stays in place, and fails every later one too.
        if (response := self._read().result()) is None:
            raise Unavailable("the server ended the watch; watch again from its resource_version")
        if self._is_plain and response.type == "ERROR":
            raise Expired("the server ended the watch with an error; list again")
        self._reading = None
        convert = self._client._class._from_wire
        for event in [response] if self._is_plain else response.events[:]:
            if type := _EVENT_TYPES.get(event.type):
                self._accept(WatchEvent(type, convert(event.object)))
        self._batch_version = "" if self._is_plain else response.resource_version
        if self._batch_version and not self._events:
            self.resource_version = self._batch_version

    def _accept(self, event: WatchEvent[T]) -> None:
        if not self._is_plain or self._selector.selects_all:
            self._events.append(event)
            return
        obj = event.object
        last = self._selected.pop(obj.key, None)
        if self._selector.matches(obj):
            if event.type is not EventType.DELETED:
                self._selected[obj.key] = obj._copy()
                event.type = EventType.ADDED if last is None else event.type
            self._events.append(event)
        elif last is not None:
            last.metadata.resource_version = obj.metadata.resource_version
            self._events.append(WatchEvent(EventType.DELETED, last))

    async def _close(self) -> None:
        reading, responses, self._reading, self._responses = self._reading, self._responses, None, None
        if reading:
            reading.cancel()
            await asyncio.gather(reading, return_exceptions=True)
        if responses:
            await responses.aclose()
