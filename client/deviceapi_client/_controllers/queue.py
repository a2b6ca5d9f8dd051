"""A work queue of keys, like client-go's, with delays and rate-limited retries."""

import asyncio
from collections import Counter, OrderedDict
from collections.abc import Hashable
from typing import Generic, TypeVar

from deviceapi.clock import Clock, Timer
from deviceapi.internal.runtime.arguments import check_seconds
from deviceapi_client._controllers.rate_limiter import RateLimiter, RetryDelays
from deviceapi_client._statistics import QueueStatistics

K = TypeVar("K", bound=Hashable)


class WorkQueue(Generic[K]):
    """A first-in, first-out queue. A key is queued at most once, and is never given to two workers at once.

    A `Controller` has one inside. Use this directly only to write your own loop: `get`, work, `done`.
    """

    def __init__(self, rate_limiter: RateLimiter | None = None, *, clock: Clock | None = None) -> None:
        self._clock = clock or Clock()
        self._delays = RetryDelays(rate_limiter or RateLimiter())
        # A key is never both ready and running. One that is added while it runs waits in `_dirty` until it is done.
        self._ready: OrderedDict[K, None] = OrderedDict()
        self._running: set[K] = set()
        self._dirty: set[K] = set()
        self._delayed: dict[K, tuple[float, Timer]] = {}
        self._failures: Counter[K] = Counter()
        self._changed = asyncio.Event()
        self._is_shut_down = False

    def __len__(self) -> int:
        """Returns how many keys a worker could take now."""
        return len(self._ready)

    def statistics(self) -> QueueStatistics:
        """Returns a snapshot of its state."""
        return QueueStatistics(ready=len(self._ready), running=len(self._running), delayed=len(self._delayed))

    def add(self, key: K) -> None:
        """Queues the key, unless it is waiting already."""
        if self._is_shut_down:
            return
        if key in self._running:
            self._dirty.add(key)
        else:
            self._ready[key] = None
            self._changed.set()

    def add_after(self, key: K, delay: float) -> None:
        """Queues the key after `delay` seconds. Of two delays for one key, the earlier counts."""
        check_seconds("delay", delay)
        if delay <= 0 or self._is_shut_down:
            self.add(key)
            return
        due = self._clock.monotonic() + delay
        if key in self._delayed:
            if self._delayed[key][0] <= due:
                return
            self._delayed[key][1].cancel()
        self._delayed[key] = due, self._clock.call_later(delay, lambda: self._end_delay(key))

    def add_rate_limited(self, key: K) -> None:
        """Counts a failure, and queues the key when the rate limiter allows."""
        self.add_after(key, self._delays.next(self._failures[key], self._clock.monotonic()))
        self._failures[key] += 1

    def failures(self, key: K) -> int:
        """Returns how often the key has failed since `forget` was last called for it."""
        return self._failures[key]

    def forget(self, key: K) -> None:
        """Resets the key's back-off."""
        self._failures.pop(key, None)

    async def get(self) -> K | None:
        """Waits for the next key, which is yours until you call `done`. Returns None once the queue is shut down."""
        while not self._is_shut_down:
            if self._ready:
                key, _ = self._ready.popitem(last=False)
                self._running.add(key)
                return key
            self._changed.clear()
            await self._changed.wait()
        return None

    def done(self, key: K) -> None:
        """Hands the key back. If it was added meanwhile, it is queued again."""
        self._running.discard(key)
        if key in self._dirty:
            self._dirty.remove(key)
            self.add(key)

    def shut_down(self) -> None:
        """Drops the queued and delayed keys, and makes every `get` return None."""
        self._is_shut_down = True
        for _, timer in self._delayed.values():
            timer.cancel()
        self._delayed.clear()
        self._ready.clear()
        self._changed.set()

    def _end_delay(self, key: K) -> None:
        del self._delayed[key]
        self.add(key)
