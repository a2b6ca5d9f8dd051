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
    """This semaphore counts bytes. Acquire them first, since gRPC can neither stop reading a message nor unsend one.

    Waiters are served in order, so that small requests cannot starve a large one.
    """

    def __init__(self, limit: int, purpose: str) -> None:
        self._limit = limit
        self._free = limit
        self._purpose = purpose
        self._waiting: deque[tuple[int, asyncio.Future[None]]] = deque()
        self._changed_at = 0.0

    def is_stalled_for(self, size: int) -> bool:
        """Returns whether `size` bytes are not available, and the holders have stopped releasing any."""
        return not self._is_available(size) and time.monotonic() - self._changed_at > _STALL_SECONDS

    async def acquire(self, size: int) -> None:
        """Waits for `size` bytes. Raises Unavailable after `WAIT_SECONDS`."""
        if self._is_available(size):
            self._free -= size
            self._changed_at = time.monotonic()
            return
        granted = asyncio.get_running_loop().create_future()
        self._waiting.append((size, granted))
        try:
            async with asyncio.timeout(WAIT_SECONDS):
                await granted
        except (TimeoutError, asyncio.CancelledError) as error:
            self.release(0 if granted.cancelled() else size)
            if isinstance(error, asyncio.CancelledError):
                raise
            raise Unavailable(
                f"the limit of {self._limit} bytes of {self._purpose} on this socket is reached; try again"
            ) from None

    def release(self, size: int) -> None:
        """Frees `size` bytes. A negative size takes more without waiting, and later callers wait for the excess."""
        if size:
            self._free += size
            self._changed_at = time.monotonic()
        while self._waiting:
            wanted, granted = self._waiting[0]
            if not granted.cancelled():
                if not self._fits(wanted):
                    return
                self._free -= wanted
                granted.set_result(None)
            self._waiting.popleft()

    @contextlib.asynccontextmanager
    async def acquired(self, size: int) -> AsyncIterator[None]:
        await self.acquire(size)
        try:
            yield
        finally:
            self.release(size)

    def _is_available(self, size: int) -> bool:
        return not self._waiting and self._fits(size)

    def _fits(self, size: int) -> bool:
        return min(size, self._limit) <= self._free
