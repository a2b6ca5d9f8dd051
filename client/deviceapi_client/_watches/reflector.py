"""The list-and-watch loop: it lists, watches from the list's version, and recovers from whatever ends the watch.

    list ──► watch ──► Unavailable, or silence ──► pause ──► watch again from the last version
      ▲        │
      └────────┘ Expired

NVIDIA's servers cannot all resume a watch, send the existing objects, or report that they dropped events. With them,
the reflector opens the watch first, then lists, and lists again periodically.
"""

import logging
import math
import time
from collections.abc import Sequence
from typing import Any, Generic, NoReturn, Protocol, TypeVar

from deviceapi.errors import ApiError, Expired, Forbidden, Invalid, Unavailable, Unimplemented
from deviceapi.internal.codec.resource_versions import revision_of
from deviceapi.internal.runtime.backoff import Backoff
from deviceapi.objects import Object
from deviceapi.selectors import Selector
from deviceapi_client._transport.collection import Collection
from deviceapi_client._transport.connection import KindNotServed
from deviceapi_client._watches.feeds import Batch, PlainFeed, open_feed

log = logging.getLogger("deviceapi_client")

T = TypeVar("T", bound=Object)

STALL_SECONDS = 15.0
RELIST_SECONDS = 10.0
# A plain watch does not confirm that it has begun, and may drop events in a burst. So list again soon after either.
_EARLY_RELIST_SECONDS = 0.5
_BURST_EVENTS = 10
_LONGEST_BOOKMARK_SECONDS = 3600.0  # The request's field cannot hold an infinite interval.


class Sink(Protocol):
    """A reflector writes into a sink, like client-go's `Store`. The objects are wire messages."""

    def replace(self, objects: Sequence[Any]) -> None: ...

    def put(self, obj: Any) -> None: ...

    def delete(self, obj: Any) -> None: ...


class Reflector(Generic[T]):
    """A reflector keeps a sink equal to the server's objects, until it is cancelled or gets a permanent error."""

    def __init__(
        self, collection: Collection[T], selector: Selector, sink: Sink, stall_timeout: float = STALL_SECONDS
    ) -> None:
        self._collection = collection
        self._selector = selector
        self._sink = sink
        self._stall_timeout = stall_timeout
        self._must_list = True
        self._is_unserved = False
        self._backoff = Backoff(*collection.connection.retry_pauses)
        self.version = ""
        self.connected = False
        self.problem = ""
        self.heard_at = self.listed_at = -math.inf
        self.lists = 0

    async def run(self) -> None:
        while True:
            try:
                await self._follow()
            except Expired:
                self._must_list = True
            except ApiError as error:
                if isinstance(error, Invalid | Forbidden | Unimplemented) and not isinstance(error, KindNotServed):
                    raise  # Asking again would get the same answer.
                # Log an outage once, and once more if the server comes back without the kind.
                is_unserved = isinstance(error, KindNotServed)
                if not self.problem or (is_unserved and not self._is_unserved):
                    log.warning("Watching %s failed, and is tried again: %s", self._collection.kind.plural, error)
                self.problem = str(error)
                self._is_unserved = is_unserved
            finally:
                self.connected = False
            await self._backoff.sleep()

    async def _follow(self) -> None:
        if self._must_list:
            await self._list()
        stall_timeout = self._stall_timeout
        async with open_feed(
            self._collection,
            self._selector,
            self.version,
            plain_version="",
            start_timeout=stall_timeout,
            bookmark_ms=int(min(stall_timeout / 3, _LONGEST_BOOKMARK_SECONDS) * 1000),
        ) as feed:
            if isinstance(feed, PlainFeed):
                await self._follow_nvidia_server(feed)
            self._note_connected()
            batch: Batch | None = feed.first
            while batch:
                self._apply(batch.events)
                self.version = batch.version or self.version
                self._backoff.reset()
                batch = await feed.next_or_end(stall_timeout)
            raise Unavailable(f"the server has sent nothing, not even a bookmark, for {stall_timeout:g} s")

    async def _follow_nvidia_server(self, feed: PlainFeed) -> NoReturn:
        period = _EARLY_RELIST_SECONDS
        while True:
            uids = await self._list()
            self._must_list = True
            self._note_connected()
            listed = revision_of(self.version)
            due = time.monotonic() + period
            seen = 0
            while (left := due - time.monotonic()) > 0 and (batch := await feed.next(left)):
                for type, wire in batch.events:
                    metadata = wire.metadata
                    is_newer = not 0 < revision_of(metadata.resource_version) <= listed
                    # Some servers send a deletion with the object's last version, but a uid is deleted only once.
                    if is_newer or (type == "DELETED" and metadata.uid in uids):
                        self._apply([(type, wire)])
                        self.version = metadata.resource_version if is_newer else self.version
                seen += len(batch.events)
                if seen >= _BURST_EVENTS:
                    due = min(due, time.monotonic() + _EARLY_RELIST_SECONDS)
            period = _EARLY_RELIST_SECONDS if seen >= _BURST_EVENTS else RELIST_SECONDS
            self._backoff.reset()

    async def _list(self) -> set[str]:
        """Replaces the sink's contents, and returns the uids of the listed objects."""
        asked_at = time.monotonic()
        # As in client-go, the watch makes up for a first list that is stale. A later one must not go back in time.
        listed = await self._collection.list_wire(self._selector, self._stall_timeout, may_be_stale=not self.version)
        self.version = listed.metadata.resource_version
        self._must_list = False
        self.heard_at = self.listed_at = asked_at
        self.lists += 1
        self._sink.replace(listed.items)
        return {obj.metadata.uid for obj in listed.items} - {""}

    def _apply(self, events: Sequence[tuple[str, Any]]) -> None:
        self.heard_at = time.monotonic()
        for type, wire in events:
            (self._sink.delete if type == "DELETED" else self._sink.put)(wire)

    def _note_connected(self) -> None:
        had_failed = bool(self.problem)
        self.connected = True
        self.problem = ""
        if had_failed:
            log.info("Watching %s again", self._collection.kind.plural)
            for callback in list(self._collection.connection.on_return):
                callback()
