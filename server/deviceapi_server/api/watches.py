"""The server's side of a watch. It sends every event in order, or else an error that says to list again."""

import contextlib
import time
from collections.abc import AsyncGenerator
from typing import NamedTuple

from deviceapi.errors import Unavailable
from deviceapi_server.api.encoding import field
from deviceapi_server.api.pacer import TURN_SECONDS
from deviceapi_server.api.requests import Scope
from deviceapi_server.api.socket_quota import SMALL_BYTES, SocketQuota, Use
from deviceapi_server.store.history import Event, History
from deviceapi_server.store.store import Store
from deviceapi_server.store.table import Table

_BATCH_EVENTS = 256
# A snapshot of a kind needs this much for each object: a reference to its key, and one to its bytes.
_SNAPSHOT_BYTES = 16
_ADDED = field(1, b"ADDED")
_MODIFIED = field(1, b"MODIFIED")
_DELETED = field(1, b"DELETED")
BOOKMARK = field(1, b"BOOKMARK")

_Change = tuple[bytes, bytes]
"""An event's encoded type and object. The object's bytes are shared with the store, so a waiting batch costs little."""


class Batch(NamedTuple):
    changes: list[_Change]
    """These total at most `SMALL_BYTES`, unless there is only one."""
    revision: int
    """The revision to resume from, or 0 while the objects that exist are still being sent."""


class Watches:
    """This turns the store's history into batches for each open watch, and can interrupt them all."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self._interruptions = 0
        self._bookmark_requests = 0

    def interrupt(self) -> None:
        """Ends every open watch with Unavailable."""
        self._interruptions += 1
        self._wake()

    def request_bookmarks(self) -> None:
        """Has every watch with bookmarks report its version now."""
        self._bookmark_requests += 1
        self._wake()

    def _wake(self) -> None:
        for table in self._store.tables.values():
            table.history.wake()

    async def follow(
        self, scope: Scope, revision: int, bookmark_interval: float | None, quota: SocketQuota
    ) -> AsyncGenerator[Batch, None]:
        """Yields the changes after `revision`. With 0, it first yields the objects that exist.

        With a `bookmark_interval`, a batch comes at once and then at least that often, empty if need be.
        """
        store = self._store
        interruptions = self._interruptions
        requests = self._bookmark_requests
        table = store.table_for(scope.kind)
        history = table.history
        bookmark_due = 0.0
        if revision:
            store.check_issued(revision)
        else:
            async with quota.reserve(Use.SNAPSHOTS, _SNAPSHOT_BYTES * len(table.objects)):
                revision = store.revision
                async with contextlib.aclosing(_existing(table, scope, quota)) as batches:
                    async for batch in batches:
                        yield batch
        while interruptions == self._interruptions:
            if requests != self._bookmark_requests:
                requests = self._bookmark_requests
                bookmark_due = 0.0
            quiet_for = None if bookmark_interval is None else bookmark_due - time.monotonic()
            if history.latest <= revision and (quiet_for is None or quiet_for > 0):
                await history.changed(quiet_for)
                continue
            await quota.pacer.turn()
            changes, revision = _next_changes(history, revision, scope)
            if revision >= history.latest:
                revision = store.revision
            if changes or (quiet_for is not None and quiet_for <= 0):
                # A request for a bookmark stands until one is sent that has caught up.
                if revision >= history.latest:
                    bookmark_due = time.monotonic() + (bookmark_interval or 0)
                yield Batch(changes, revision)
        raise Unavailable("the server ended the watch; watch again from the last version")


async def _existing(table: Table, scope: Scope, quota: SocketQuota) -> AsyncGenerator[Batch, None]:
    """Yields the stored objects in order of version, so that a client that resumes from one of them misses none."""
    changes: list[_Change] = []
    size = 0
    async for key, data in quota.pacer.paced(zip(list(table.objects), list(table.objects.values()), strict=True)):
        if scope.contains(key, data):
            if changes and (len(changes) == _BATCH_EVENTS or size + len(data) > SMALL_BYTES):
                yield Batch(changes, 0)
                changes = []
                size = 0
            changes.append((_ADDED, data))
            size += len(data)
    if changes:
        yield Batch(changes, 0)


def _next_changes(history: History, revision: int, scope: Scope) -> tuple[list[_Change], int]:
    """Returns the next batch's changes, and the revision that they reach.

    A batch is limited in time as well as in size, because a selector can be slow even on small objects.
    """
    changes: list[_Change] = []
    size = 0
    turn_ends = time.monotonic() + TURN_SECONDS
    for event in history.after(revision, _BATCH_EVENTS):
        size += event.size
        if size > SMALL_BYTES and changes:
            break
        revision = event.revision
        if change := _seen_in(scope, event):
            changes.append(change)
        if not scope.selector.selects_all and time.monotonic() > turn_ends:
            break
    return changes, revision


def _seen_in(scope: Scope, event: Event) -> _Change | None:
    """An object that enters the scope is added, and one that leaves it is deleted. One outside it gives nothing."""
    was_in = event.previous is not None and scope.contains(event.key, event.previous)
    if not event.deleted and scope.contains(event.key, event.data):
        return _MODIFIED if was_in else _ADDED, event.data
    if not was_in:
        return None
    if event.deleted:
        return _DELETED, event.data
    # Like Kubernetes, send the last state that matched, so that no event shows an object outside the selection.
    last = scope.kind.message.FromString(event.previous)
    last.metadata.resource_version = str(event.revision)
    return _DELETED, last.SerializeToString()
