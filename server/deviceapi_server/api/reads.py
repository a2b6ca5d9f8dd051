"""The verbs that read, for any kind."""

import asyncio
import contextlib
from collections.abc import AsyncGenerator
from typing import Any

from deviceapi_server.api.encoding import field, head
from deviceapi_server.api.objects import Objects
from deviceapi_server.api.requests import Scope, key_of, revision_of, upgrade_layout
from deviceapi_server.api.socket_quota import SocketQuota, Use
from deviceapi_server.api.watches import BOOKMARK, Batch, Watches
from deviceapi_server.store.store import Store

_DEFAULT_BOOKMARK_MS = 5000
_SHORTEST_BOOKMARK_MS = 50
# A list needs this much memory for each object while it is being built.
_LISTING_BYTES = 128
# From this size on a copy takes a millisecond, and `join` releases the GIL, so it is worth a thread.
_LARGE_BYTES = 1024 * 1024

_Pieces = list[bytes]


class Reads:
    """This class handles one kind's read verbs. Each method takes its verb's request, and gives encoded responses.

    The generators are resumed once the client has read a response, and keep its bytes reserved until then.
    """

    def __init__(self, objects: Objects, store: Store, watches: Watches, quota: SocketQuota) -> None:
        self._objects = objects
        self._kind = objects.kind
        self._table = store.tables[objects.kind]
        self._store = store
        self._watches = watches
        self._quota = quota

    async def get(self, request: Any) -> bytes:
        upgrade_layout(request)
        return field(1, self._objects.get_encoded(key_of(request)))

    async def list(self, request: Any) -> AsyncGenerator[bytes, None]:
        upgrade_layout(request)
        scope = Scope.of(self._kind, request)
        async with contextlib.AsyncExitStack() as until_taken:
            async with self._quota.reserve(Use.SELECTING, _LISTING_BYTES * len(self._table.objects)):
                pieces, size = await self._selected(scope)
                await until_taken.enter_async_context(self._quota.reserve(Use.LISTS, size))
            yield await self._joined(pieces, size)

    async def _selected(self, scope: Scope) -> tuple[_Pieces, int]:
        objects = self._table.objects.copy()
        keys = self._table.sorted_keys.copy()
        pieces = [field(1, field(1, b"%d" % self._store.revision))]
        size = len(pieces[0])
        async for key in self._quota.pacer.paced(keys):
            data = objects[key]
            if scope.contains(key, data):
                item_head = head(2, len(data))
                pieces += item_head, data
                size += len(item_head) + len(data)
        pieces.insert(0, head(1, size))
        return pieces, size

    async def _joined(self, pieces: _Pieces, size: int) -> bytes:
        if size < _LARGE_BYTES:
            return b"".join(pieces)
        await self._quota.wait_to_send_large(size)
        return await asyncio.to_thread(b"".join, pieces)

    async def watch(self, request: Any) -> AsyncGenerator[bytes, None]:
        async with self._follow(request, bookmarks=request.opts.allow_watch_bookmarks) as batches:
            async for changes, revision in batches:
                for type, data in changes:
                    async with self._quota.reserve(Use.EVENTS, len(data)):
                        yield type + field(2, data)
                if not changes:
                    bookmark = self._kind.message()
                    bookmark.metadata.resource_version = str(revision)
                    yield BOOKMARK + field(2, bookmark.SerializeToString())

    async def watch_batches(self, request: Any) -> AsyncGenerator[bytes, None]:
        async with self._follow(request, bookmarks=True) as batches:
            async for changes, revision in batches:
                async with self._quota.reserve(Use.EVENTS, sum(len(data) for _, data in changes)):
                    events = (field(1, type + field(2, data)) for type, data in changes)
                    yield b"".join([*events, field(2, b"%d" % revision if revision else b"")])

    def _follow(self, request: Any, *, bookmarks: bool) -> contextlib.aclosing[AsyncGenerator[Batch, None]]:
        upgrade_layout(request)
        scope = Scope.of(self._kind, request)
        revision = revision_of(request.opts.resource_version)
        interval = max(request.opts.bookmark_interval_ms or _DEFAULT_BOOKMARK_MS, _SHORTEST_BOOKMARK_MS) / 1000
        return contextlib.aclosing(self._watches.follow(scope, revision, interval if bookmarks else None, self._quota))
