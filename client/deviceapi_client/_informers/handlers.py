"""One set of event handlers, with a backlog and a task of its own."""

import asyncio
import inspect
import logging
from collections import deque
from collections.abc import Callable, Iterable
from typing import Any

from deviceapi.internal.runtime.tasks import is_cancelling, isolated
from deviceapi.keys import ObjectKey
from deviceapi_client._informers.cache import Change

log = logging.getLogger("deviceapi_client")

Handler = Callable[..., object]

_CHANGES_PER_TURN = 256


class Registration:
    """A set of handlers on an informer.

    They get every change in order while they keep up. Once their backlog is past its limit, the changes waiting for
    each object are folded into one, so they skip states and still end at the true one.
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
        if not await self._listener.ends_up_synced():
            raise RuntimeError("the handlers were removed, or their informer stopped, before they had synced")

    def remove(self) -> None:
        """Stops the handlers: one that is awaiting something is cancelled, and none is called again."""
        self._listener.discard_backlog()
        self._listener.end()
        self._detach(self._listener)


class Listener:
    """The informer's side of a `Registration`."""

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
        """As it was before anything was offered."""
        self._backlog: deque[Change] = deque()
        self._fold_at = self._max_backlog
        self._has_work = asyncio.Event()
        self._has_synced = False
        self._synced_or_ended = asyncio.Event()
        self._left_to_sync: int | None = None
        self._is_busy = False

    @property
    def backlog(self) -> int:
        return len(self._backlog) + int(self._is_busy)

    async def ends_up_synced(self) -> bool:
        await self._synced_or_ended.wait()
        return self._has_synced

    def discard_backlog(self) -> None:
        self._backlog.clear()

    def end(self) -> None:
        """Nothing more will be offered."""
        self._synced_or_ended.set()

    def offer(self, change: Change) -> None:
        self._backlog.append(change)
        self._has_work.set()
        if len(self._backlog) > self._fold_at:
            self._backlog = deque(_folded(self._backlog))
            # What is left is bounded by the number of objects. Folding it again at once would make each change O(n).
            self._fold_at = max(self._max_backlog, 2 * len(self._backlog))
            if self._left_to_sync:
                self._left_to_sync = len(self._backlog)

    def note_cache_synced(self) -> None:
        """What it has been offered so far is what the handlers must get before they count as synced."""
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
                self._fold_at = self._max_backlog
                self._has_work.clear()
                await self._has_work.wait()
                continue
            if self._left_to_sync:
                self._left_to_sync -= 1
            await self._deliver(self._backlog.popleft())
            if (handled := handled + 1) % _CHANGES_PER_TURN == 0:
                await asyncio.sleep(0)  # Plain handlers never yield by themselves.

    async def _deliver(self, change: Change) -> None:
        key, old, new = change
        handler = self._on_add if old is None else self._on_delete if new is None else self._on_update
        if handler is None:
            return
        self._is_busy = True
        try:
            if inspect.isawaitable(result := handler(*(self._copy(each) for each in (old, new) if each is not None))):
                await isolated(result)
        except (Exception, asyncio.CancelledError):
            if is_cancelling():
                raise asyncio.CancelledError from None
            log.exception("The handler %r failed on %s", handler, key)
        finally:
            self._is_busy = False


def _folded(changes: Iterable[Change]) -> list[Change]:
    """For each key, at most the deletion of the object that the handlers know, and then one change."""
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
