"""Spreads the work of lists and watches over time, so that it does not block the event loop."""

import asyncio
import time
from collections import deque
from collections.abc import AsyncIterator, Iterable
from typing import TypeVar

T = TypeVar("T")

_TURNS_PER_WINDOW = 8
_WINDOW_SECONDS = 0.002
_BURST_SECONDS = 0.015
TURN_SECONDS = 0.0004
"""A turn is how long one list or watch may run its selector before it yields."""


class Pacer:
    """A pacer is a rate limiter: it grants a few turns in each short window, and queues the other callers in order.

    A stream message costs about 0.1 ms of the event loop. Waking 200 watchers together would hold the kubelet's calls
    up for tens of milliseconds, and those that wait here make up for it with larger batches.

    With `allows_bursts`, a queue that has just formed, as after one write to a quiet server, is served with no
    rest for a short while.
    """

    def __init__(self, rest_to_work: float = 1, *, allows_bursts: bool = False) -> None:
        self._burst_seconds = _BURST_SECONDS if allows_bursts else 0.0
        self._rest_to_work = rest_to_work
        self._queue: deque[asyncio.Future[None]] = deque()
        self._opened_at = 0.0
        self._burst_ends = 0.0
        self._turns_left = 0
        self._is_in_use = False
        """True until this window's callers have yielded to the event loop. Their turns may outlast the window."""

    async def turn(self) -> None:
        loop = asyncio.get_running_loop()
        if not self._queue:
            if time.monotonic() >= self._opened_at + _WINDOW_SECONDS:
                self._turns_left = 0
                if not self._is_in_use:
                    self._open_window()
                    loop.call_soon(self._note_yielded)
            if self._turns_left:
                self._turns_left -= 1
                return
            self._burst_ends = time.monotonic() + self._burst_seconds
            loop.call_soon(self._rest, loop)
        self._queue.append(loop.create_future())
        await self._queue[-1]

    async def paced(self, items: Iterable[T]) -> AsyncIterator[T]:
        """Yields the items, and waits for a new turn whenever the caller's work on them has used one up."""
        turn_ends = 0.0
        for item in items:
            if time.monotonic() > turn_ends:
                await self.turn()
                turn_ends = time.monotonic() + TURN_SECONDS
            yield item

    def _open_window(self) -> None:
        self._opened_at = time.monotonic()
        self._turns_left = _TURNS_PER_WINDOW
        self._is_in_use = True

    def _note_yielded(self) -> None:
        self._is_in_use = False

    def _release(self, loop: asyncio.AbstractEventLoop) -> None:
        self._open_window()
        while self._queue and self._turns_left:
            waiter = self._queue.popleft()
            if not waiter.cancelled():
                waiter.set_result(None)
                self._turns_left -= 1
        # These callbacks run after the tasks that were just woken.
        loop.call_soon(self._note_yielded)
        if self._queue:
            loop.call_soon(self._rest, loop)

    def _rest(self, loop: asyncio.AbstractEventLoop) -> None:
        """Pauses for at least as long as the callers worked. gRPC's thread needs the gaps for the kubelet's calls."""
        now = time.monotonic()
        if now < self._burst_ends:
            self._release(loop)
            return
        worked = now - self._opened_at
        loop.call_later(max(_WINDOW_SECONDS - worked, worked * self._rest_to_work), self._release, loop)
