"""Bounds the bytes that one socket's peers can make the server hold."""

import asyncio
import contextlib
import time
from collections import deque
from collections.abc import AsyncIterator

from deviceapi.errors import Unavailable

WAIT_SECONDS = 10.0
_STALL_SECONDS = 0.25


class ByteSemaphore:
    """gRPC can neither stop reading a message nor take one back, so the room for it is taken first.

    Those that wait are served in order, so that small needs cannot starve a large one.
    """

    def __init__(self, limit: int, purpose: str) -> None:
        self._limit = self._free = limit
        self._purpose = purpose
        self._waiting: deque[tuple[int, asyncio.Future[None]]] = deque()
        self._moved_at = 0.0

    def is_stalled_for(self, size: int) -> bool:
        """Whether there is no room, and those that have it have stopped giving any back."""
        return not self._has_now(size) and time.monotonic() - self._moved_at > _STALL_SECONDS

    async def take(self, size: int) -> None:
        if self._has_now(size):
            self._free = self._free - size
            self._moved_at = time.monotonic()
            return
        self._waiting.append((size, granted := asyncio.get_running_loop().create_future()))
        try:
            async with asyncio.timeout(WAIT_SECONDS):
                await granted
        except (TimeoutError, asyncio.CancelledError) as error:
            self.give_back(0 if granted.cancelled() else size)
            if isinstance(error, asyncio.CancelledError):
                raise
            raise Unavailable(
                f"the limit of {self._limit} bytes of {self._purpose} on this socket is reached; try again"
            ) from None

    def give_back(self, size: int) -> None:
        """A negative size is an overdraft, which later callers wait out."""
        if size:
            self._free = self._free + size
            self._moved_at = time.monotonic()
        while self._waiting:
            wanted, granted = self._waiting[0]
            if not granted.cancelled():
                if not self._fits(wanted):
                    return
                self._free -= wanted
                granted.set_result(None)
            self._waiting.popleft()

    @contextlib.asynccontextmanager
    async def taken(self, size: int) -> AsyncIterator[None]:
        await self.take(size)
        try:
            yield
        finally:
            self.give_back(size)

    def _has_now(self, size: int) -> bool:
        return not self._waiting and self._fits(size)

    def _fits(self, size: int) -> bool:
        return min(size, self._limit) <= self._free
