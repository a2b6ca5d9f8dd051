"""Keeps a sink equal to the server: lists, watches from the list's version, and recovers from whatever ends the watch.

    list ──► watch ──► Unavailable, or silence ──► pause ──► watch again from the last version
      ▲        │
      └────────┘ Expired

An older peer cannot be trusted to resume, to send what exists, or to say that it dropped events. There the watch comes
first, then a list, and then more lists from time to time.
"""

import asyncio
import logging
import math
import random
import time
from collections.abc import Sequence
from typing import Generic, Protocol, TypeVar

from deviceapi.errors import ApiError, Expired, Forbidden, Invalid, Unavailable, Unimplemented
from deviceapi.objects import Object
from deviceapi.selectors import Selector
from deviceapi_client._client import Client
from deviceapi_client._versions import revision_of
from deviceapi_client._watch import EventType, Watch, WatchEvent

log = logging.getLogger("deviceapi_client")

T = TypeVar("T", bound=Object)
T_contra = TypeVar("T_contra", contravariant=True)

STALL_SECONDS = 15.0
_LONGEST_PAUSE = 0.3
RELIST_SECONDS = 10.0
# A plain watch does not say when it has begun, and drops events only in a burst. A list soon follows either.
_EARLY_RELIST_SECONDS = 0.5
_BURST_EVENTS = 10


class Sink(Protocol[T_contra]):
    def replace(self, objects: Sequence[T_contra]) -> None: ...

    def put(self, obj: T_contra) -> None: ...

    def delete(self, obj: T_contra) -> None: ...


class Reflector(Generic[T]):
    def __init__(
        self, client: Client[T], selector: Selector, sink: Sink[T], stall_timeout: float = STALL_SECONDS
    ) -> None:
        self._client, self._selector, self._sink, self._stall_timeout = client, selector, sink, stall_timeout
        self._must_list = True
        self._failures = 0
        self.version = ""
        self.connected = False
        self.problem = ""
        self.heard_at = self.listed_at = -math.inf
        self.lists = 0

    async def run(self) -> None:
        while True:
            try:
                await self._follow()
            except (Invalid, Forbidden, Unimplemented):
                raise  # Asking again would get the same answer.
            except Expired:
                self._must_list = True
            except ApiError as error:
                if not self.problem:
                    log.warning("Watching %s failed, and is tried again: %s", self._client._kind.plural, error)
                self.problem = str(error)
            finally:
                self.connected = False
            self._failures += 1
            await asyncio.sleep(min(0.01 * 2 ** min(self._failures, 10), _LONGEST_PAUSE) * random.uniform(0.5, 1))

    async def _follow(self) -> None:
        if self._must_list:
            await self._list()
        watch = Watch(self._client, self._selector, self.version)
        watch._plain_version, watch._patience = "", self._stall_timeout
        watch._bookmark_ms = int(self._stall_timeout * 1000 / 3)
        async with watch:
            if watch._is_plain:
                await self._follow_older_peer(watch)
            self._note_connected()
            while (events := await watch._next_events(self._stall_timeout)) is not None:
                self._apply(events)
                self.version, self._failures = watch.resource_version, 0
            raise Unavailable(f"the server has sent nothing, not even a bookmark, for {self._stall_timeout:g} s")

    async def _follow_older_peer(self, watch: Watch[T]) -> None:
        period = _EARLY_RELIST_SECONDS
        while True:
            uids = await self._list()
            self._must_list = True
            self._note_connected()
            listed, due, seen = revision_of(self.version), time.monotonic() + period, 0
            while (left := due - time.monotonic()) > 0 and (events := await watch._next_events(left)) is not None:
                for event in events:
                    metadata = event.object.metadata
                    is_newer = not 0 < revision_of(metadata.resource_version) <= listed
                    # Some peers send a deletion under the object's last version, but a uid is deleted only once.
                    if is_newer or (event.type is EventType.DELETED and metadata.uid in uids):
                        self._apply([event])
                        self.version = metadata.resource_version if is_newer else self.version
                if (seen := seen + len(events)) >= _BURST_EVENTS:
                    due = min(due, time.monotonic() + _EARLY_RELIST_SECONDS)
            period, self._failures = _EARLY_RELIST_SECONDS if seen >= _BURST_EVENTS else RELIST_SECONDS, 0

    async def _list(self) -> set[str]:
        asked_at = time.monotonic()
        listed = await self._client._list(self._selector, self._stall_timeout)
        self.version, self._must_list = listed.metadata.resource_version, False
        self.heard_at = self.listed_at = asked_at
        self.lists += 1
        self._sink.replace(listed.items)
        return {obj.metadata.uid for obj in listed.items} - {""}

    def _apply(self, events: list[WatchEvent[T]]) -> None:
        self.heard_at = time.monotonic()
        for event in events:
            if event.type is EventType.DELETED:
                self._sink.delete(event.object)
            else:
                self._sink.put(event.object)

    def _note_connected(self) -> None:
        if self.problem:
            log.info("Watching %s again", self._client._kind.plural)
        self.connected, self.problem = True, ""
