"""The base of node and cluster informers: the cache and its handlers, whichever server the objects come from."""

import asyncio
from collections.abc import Callable, Coroutine, Iterable
from typing import Any, Generic, TypeVar

from deviceapi.errors import DeadlineExceeded
from deviceapi.internal.runtime.arguments import (
    check_function,
    check_int,
    check_plain_function,
    check_seconds,
    check_text,
)
from deviceapi.internal.runtime.tasks import TaskScope
from deviceapi_client._informers.cache import Cache, Change, Form
from deviceapi_client._informers.handlers import Listener, Registration
from deviceapi_client._statistics import InformerStatistics

T = TypeVar("T")


class Broadcaster(Generic[T]):
    """A broadcaster hands each change of its cache to every set of handlers, in order. A slow set delays no other."""

    def __init__(self, name: str, form: Form[T]) -> None:
        self._name = name
        self._cache = Cache(form, self._broadcast, self._note_synced)
        self._listeners: dict[Listener, asyncio.Task[None] | None] = {}
        self._tasks: TaskScope | None = None
        self._synced_or_stopped = asyncio.Event()
        self._has_stopped = False

    @property
    def has_synced(self) -> bool:
        """Whether the cache has been filled once."""
        return self._cache.has_synced

    async def wait_for_sync(self, timeout: float | None = None) -> None:
        """Returns once the cache is filled. Raises `DeadlineExceeded`, with the cause, after `timeout` seconds."""
        check_seconds("timeout", timeout)
        if self._tasks is None and not self.has_synced:
            raise RuntimeError(f"the informer of {self._name} is not running; enter it with 'async with' or open()")
        try:
            async with asyncio.timeout(timeout):
                await self._synced_or_stopped.wait()
        except TimeoutError:
            cause = self.statistics().problem or "the server has not answered"
            raise DeadlineExceeded(f"the informer of {self._name} did not sync within {timeout} s: {cause}") from None
        if not self.has_synced:
            raise RuntimeError(f"the informer of {self._name} was stopped before it synced")

    def add_event_handler(
        self,
        *,
        on_add: Callable[[T], object] | None = None,
        on_update: Callable[[T, T], object] | None = None,
        on_delete: Callable[[T], object] | None = None,
        max_backlog: int = 10_000,
    ) -> Registration:
        """Adds plain or async handlers. Those added late first get `on_add` for what the cache holds.

        `on_update` gets the old and the new state, and `on_delete` the last. An error in one is logged, and the next
        change is delivered; for retries, use a `Controller`.
        """
        if on_add is not None:
            check_function("on_add", on_add, "obj")
        if on_update is not None:
            check_function("on_update", on_update, "old", "new")
        if on_delete is not None:
            check_function("on_delete", on_delete, "obj")
        check_int("max_backlog", max_backlog)
        listener = Listener((on_add, on_update, on_delete), self._cache.form.hand_out, max_backlog)
        for key, obj in self._cache.objects.items():
            listener.offer(Change(key, None, obj))
        if self.has_synced:
            listener.note_cache_synced()
        if self._has_stopped:
            listener.end()
        self._listeners[listener] = self._spawn(listener.run)
        return Registration(listener, self._detach)

    def add_indexer(self, name: str, function: Callable[[T], Iterable[str]]) -> None:
        """Indexes every object under the values that `function` gives, for `lister.by_index`."""
        check_text("name", name)
        check_plain_function("function", function, "obj")
        self._cache.add_index(name, function)

    def statistics(self) -> InformerStatistics:
        """Returns a snapshot of the informer's state."""
        raise NotImplementedError

    @property
    def _backlog(self) -> int:
        return sum(listener.backlog for listener in list(self._listeners))

    def _start(self, tasks: TaskScope) -> None:
        self._tasks = tasks
        self._has_stopped = False
        self._first_listeners = set(self._listeners)
        self._first_indexes = list(self._cache.indexes)
        for listener in self._listeners:
            self._listeners[listener] = self._spawn(listener.run)

    def _stop(self) -> None:
        self._tasks = None
        self._has_stopped = True
        self._synced_or_stopped.set()
        for listener in self._listeners:
            listener.end()

    def _rewind(self) -> None:
        """Empties the cache, and drops the handlers and indexes added since the start, ready for a restart."""
        self._cache.empty(self._first_indexes)
        self._listeners = {each: None for each in self._listeners if each in self._first_listeners}
        self._synced_or_stopped = asyncio.Event()
        self._has_stopped = False
        for listener in self._listeners:
            listener.rewind()

    def _spawn(self, run: Callable[[], Coroutine[Any, Any, None]]) -> asyncio.Task[None] | None:
        return self._tasks.spawn(run(), f"informer of {self._name}") if self._tasks else None

    def _detach(self, listener: Listener) -> None:
        if task := self._listeners.pop(listener, None):
            task.cancel()

    def _broadcast(self, change: Change) -> None:
        for listener in self._listeners:
            listener.offer(change)

    def _note_synced(self) -> None:
        for listener in self._listeners:
            listener.note_cache_synced()
        self._synced_or_stopped.set()
