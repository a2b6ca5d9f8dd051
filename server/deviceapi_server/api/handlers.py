"""From a request of any verb to its encoded response, for one kind."""

import contextlib
from collections.abc import AsyncGenerator
from typing import Any

from deviceapi.clock import Clock
from deviceapi.keys import ObjectKey
from deviceapi_server.api.binding import Binding
from deviceapi_server.api.encoding import field
from deviceapi_server.api.lifecycle import not_found
from deviceapi_server.api.requests import Scope, key_of, revision_of, upgrade_layout
from deviceapi_server.api.validation import check_readable
from deviceapi_server.api.watches import BOOKMARK, Batch, Watches
from deviceapi_server.api.writes import Writes
from deviceapi_server.store.store import Store

_DEFAULT_BOOKMARK_MS = 5000
_SHORTEST_BOOKMARK_MS = 50


class Handlers:
    """Each method is named for its verb."""

    def __init__(self, binding: Binding[Any], store: Store, watches: Watches, clock: Clock) -> None:
        self._binding, self._kind, self._store, self._watches = binding, binding.kind, store, watches
        self._table = store.tables[binding.kind]
        self._writes = Writes(binding, store, clock)

    async def get(self, request: Any) -> bytes:
        upgrade_layout(request)
        key = key_of(request)
        if key not in self._table.objects:
            raise not_found(self._kind, key)
        return field(1, self._table.objects[key])

    async def list(self, request: Any) -> bytes:
        upgrade_layout(request)
        scope, objects = Scope.of(self._kind, request), self._table.objects
        keys = sorted(objects, key=lambda key: (key.namespace, key.name))
        items = [field(2, objects[key]) for key in keys if scope.holds(key, objects[key])]
        return field(1, b"".join([field(1, field(1, b"%d" % self._store.revision)), *items]))

    async def watch(self, request: Any) -> AsyncGenerator[bytes, None]:
        async with self._follow(request, bookmarks=request.opts.allow_watch_bookmarks) as batches:
            async for events, revision in batches:
                for event in events:
                    yield event
                if not events:
                    bookmark = self._kind.message()
                    bookmark.metadata.resource_version = str(revision)
                    yield BOOKMARK + field(2, bookmark.SerializeToString())

    async def watch_batches(self, request: Any) -> AsyncGenerator[bytes, None]:
        async with self._follow(request, bookmarks=True) as batches:
            async for events, revision in batches:
                yield b"".join(
                    [*(field(1, event) for event in events), field(2, b"%d" % revision if revision else b"")]
                )

    def _follow(self, request: Any, *, bookmarks: bool) -> contextlib.aclosing[AsyncGenerator[Batch, None]]:
        upgrade_layout(request)
        scope, revision = Scope.of(self._kind, request), revision_of(request.opts.resource_version)
        interval = max(request.opts.bookmark_interval_ms or _DEFAULT_BOOKMARK_MS, _SHORTEST_BOOKMARK_MS) / 1000
        return contextlib.aclosing(self._watches.follow(scope, revision, interval if bookmarks else None))

    async def create(self, request: Any) -> bytes:
        return await self._writes.create(*self._object_in(request))

    async def update(self, request: Any) -> bytes:
        replaces_labels = request.opts.replace_labels_and_annotations
        return await self._writes.update(*self._object_in(request), replaces_labels=replaces_labels)

    async def update_status(self, request: Any) -> bytes:
        return await self._writes.update_status(*self._object_in(request))

    async def set_condition(self, request: Any) -> bytes:
        return await self._writes.set_condition(key_of(request), request.resource_version, request.condition)

    async def remove_condition(self, request: Any) -> bytes:
        return await self._writes.remove_condition(key_of(request), request.resource_version, request.type)

    async def patch(self, request: Any) -> bytes:
        return await self._writes.patch(key_of(request), request.resource_version, request.patch)

    async def delete(self, request: Any) -> bytes:
        await self._writes.delete(key_of(request), request.opts.resource_version, request.opts.uid)
        return b""

    async def further(self, verb: str, request: Any) -> bytes:
        """A verb of this kind alone, which its binding defines."""
        check_readable(request)
        inputs = [request.input] if "input" in request.DESCRIPTOR.fields_by_name else []
        result = await getattr(self._binding, verb)(key_of(request), request.resource_version, *inputs)
        return bytes(result.SerializeToString())

    def _object_in(self, request: Any) -> tuple[ObjectKey, Any]:
        obj = getattr(request, self._kind.field)
        return key_of(obj.metadata, "metadata."), obj
