"""Spreads a large fan-out over time."""

import asyncio
from collections import deque

_TURNS_PER_WINDOW = 8
_WINDOW_SECONDS = 0.002


class Pacer:
    """Lets a few watchers send at once, and the rest a few at a time, in order.

    A stream message costs about 0.1 ms of the event loop. Waking 200 watchers together would hold the kubelet's calls
    up for tens of milliseconds, and those that wait here make up for it with larger batches.
    """

    def __init__(self) -> None:
        self._queue: deque[asyncio.Future[None]] = deque()
        self._window_ends = 0.0
        self._turns_left = 0

    async def turn(self) -> None:
        loop = asyncio.get_running_loop()
        if not self._queue:
            if loop.time() >= self._window_ends:
                self._open_window(loop)
            if self._turns_left:
                self._turns_left -= 1
                return
            loop.call_at(self._window_ends, self._release, loop)
        self._queue.append(loop.create_future())
        await self._queue[-1]

    def _open_window(self, loop: asyncio.AbstractEventLoop) -> None:
        self._window_ends, self._turns_left = loop.time() + _WINDOW_SECONDS, _TURNS_PER_WINDOW

    def _release(self, loop: asyncio.AbstractEventLoop) -> None:
        self._open_window(loop)
        while self._queue and self._turns_left:
            if not (waiter := self._queue.popleft()).cancelled():
                waiter.set_result(None)
                self._turns_left -= 1
        if self._queue:
            loop.call_at(self._window_ends, self._release, loop)
