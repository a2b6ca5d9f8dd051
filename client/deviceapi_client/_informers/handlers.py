"""One set of event handlers, with a backlog and a task of its own."""

import asyncio
import inspect
import logging
from collections import deque
from collections.abc import Callable, Iterable
from typing import Any

from deviceapi.internal.runtime.tasks import is_cancelling, isolated
from deviceapi.keys import ObjectKey
from deviceapi_client._failures import report_failure
from deviceapi_client._informers.cache import Change

log = logging.getLogger("deviceapi_client")

Handler = Callable[..., object]

_CHANGES_PER_TURN = 256


class Registration:
    """A registration is the handle to one set of handlers on an informer.

    The handlers get every change in order while they keep up. Once their backlog is past its limit, the pending changes
    of each object are coalesced into one. The handlers then skip some states, but still get the latest.
    """

    def __init__(self, listener: "Listener", detach: Callable[["Listener"], None]) -> None:
        self._listener = listener
        self._detach = detach

    @property
    def backlog(self) -> int:
        """How many changes wait for these handlers, or are being handled."""
        return self._listener.backlog

    async def wait_for_sync(self) -> None:
        """Returns once the handlers have been given every object that the informer first held for them."""
        if not await self._listener.wait_for_sync():
            raise RuntimeError("the handlers were removed, or their informer stopped, before they had synced")

    def remove(self) -> None:
        """Stops the handlers: one that is awaiting something is cancelled, and none is called again."""
        self._listener.discard_backlog()
        self._listener.end()
        self._detach(self._listener)


class Listener:
    """A listener queues the changes for one set of handlers, and delivers them. Users see it as a `Registration`."""

    def __init__(
        self,
        handlers: tuple[Handler | None, Handler | None, Handler | None],
        copy: Callable[[Any], Any],
        max_backlog: int,
    ) -> None:
        self._on_add, self._on_update, self._on_delete = handlers
        self._copy = copy
        self._max_backlog = max_backlog
        self.rewind()

    def rewind(self) -> None:
        """Resets the listener to its initial state."""
        self._backlog: deque[Change] = deque()
        self._coalesce_at = self._max_backlog
        self._has_work = asyncio.Event()
        self._has_synced = False
        self._synced_or_ended = asyncio.Event()
        self._left_to_sync: int | None = None
        self._is_busy = False

    @property
    def backlog(self) -> int:
        return len(self._backlog) + int(self._is_busy)

    async def wait_for_sync(self) -> bool:
        """Returns True once the handlers have synced, or False if the listener ends first."""
        await self._synced_or_ended.wait()
        return self._has_synced

    def discard_backlog(self) -> None:
        self._backlog.clear()

    def end(self) -> None:
        """Wakes those who wait for the sync, since no more changes will be offered."""
        self._synced_or_ended.set()

    def offer(self, change: Change) -> None:
        self._backlog.append(change)
        self._has_work.set()
        if len(self._backlog) > self._coalesce_at:
            self._backlog = deque(_coalesced(self._backlog))
            # The rest is bounded by the number of objects. Coalescing it again at once would make each change O(n).
            self._coalesce_at = max(self._max_backlog, 2 * len(self._backlog))
            if self._left_to_sync:
                self._left_to_sync = len(self._backlog)

    def note_cache_synced(self) -> None:
        """Marks the present backlog as what the handlers must receive before they count as synced."""
        if self._left_to_sync is None:
            self._left_to_sync = len(self._backlog)
            self._has_work.set()

    async def run(self) -> None:
        handled = 0
        while True:
            if self._left_to_sync is not None and not (self._left_to_sync and self._backlog):
                self._has_synced = True
                self._synced_or_ended.set()
            if not self._backlog:
                self._coalesce_at = self._max_backlog
                self._has_work.clear()
                await self._has_work.wait()
                continue
            if self._left_to_sync:
                self._left_to_sync -= 1
            await self._deliver(self._backlog.popleft())
            handled += 1
            if handled % _CHANGES_PER_TURN == 0:
                await asyncio.sleep(0)  # Plain handlers never yield by themselves.

    async def _deliver(self, change: Change) -> None:
        key, old, new = change
        handler = self._on_add if old is None else self._on_delete if new is None else self._on_update
        if handler is None:
            return
        self._is_busy = True
        try:
            result = handler(*(self._copy(each) for each in (old, new) if each is not None))
            if inspect.isawaitable(result):
                await isolated(result)
        except (Exception, asyncio.CancelledError) as error:
            if is_cancelling():
                raise asyncio.CancelledError from None
            log.exception("The handler %r failed on %s", handler, key)
            name = getattr(handler, "__qualname__", handler)
            report_failure(f"the handler {name}, on {key},", error, is_retried=False)
        finally:
            self._is_busy = False


def _coalesced(changes: Iterable[Change]) -> list[Change]:
    """Keeps at most two changes for each key: the deletion of the object that the handlers know, then the latest."""
    deletions: dict[ObjectKey, Change] = {}
    latest: dict[ObjectKey, Change] = {}
    for change in changes:
        key = change.key
        first = latest.get(change.key, change)
        if change.new is not None:
            latest[key] = Change(key, first.old, change.new)
            continue
        latest.pop(key, None)
        if first.old is not None:
            deletions[key] = change
    return [*deletions.values(), *latest.values()]
