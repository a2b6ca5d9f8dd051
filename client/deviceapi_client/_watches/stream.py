"""Reading a streaming call with a timeout. This takes care, because gRPC ends the stream if one read is cancelled."""

import asyncio
from collections.abc import AsyncGenerator
from typing import Any

from deviceapi.errors import Unavailable
from deviceapi.internal.runtime.tasks import keeping_cancellation


class Stream:
    """A stream reads a call's responses. `next` and `next_or_end` return None after `timeout` seconds of silence."""

    def __init__(self, responses: AsyncGenerator[Any, None], *, is_intercepted: bool) -> None:
        self._responses = responses
        self._is_intercepted = is_intercepted
        self._reading: asyncio.Task[Any] | None = None

    def begin(self) -> asyncio.Task[Any]:
        """Starts the next read, unless one is in progress. The first read starts the call."""
        self._reading = self._reading or asyncio.create_task(self._read())
        return self._reading

    async def next(self, timeout: float | None) -> Any | None:
        """Reads in a task of its own, so that a timeout or a cancellation loses nothing."""
        reading = self.begin()
        if not reading.done():
            await asyncio.wait([reading], timeout=timeout)
        if self._reading is not reading:
            raise RuntimeError("the watch was closed, or read by another task, while this one waited for it")
        if not reading.done():
            return None
        self._reading = None
        return reading.result()

    async def next_or_end(self, timeout: float) -> Any | None:
        """Reads two event loop iterations faster than `next`, but a timeout or a cancellation ends the stream."""
        if self._is_intercepted:  # A user's code needs a task of its own: see `isolated`.
            return await self.next(timeout)
        try:
            async with asyncio.timeout(timeout) as limit:
                with keeping_cancellation():
                    return await self._read()
        except TimeoutError:
            if limit.expired():
                return None
            raise

    async def aclose(self) -> None:
        reading = self._reading
        self._reading = None
        if reading:
            reading.cancel()
            await asyncio.gather(reading, return_exceptions=True)
        await self._responses.aclose()

    async def _read(self) -> Any:
        response = await anext(self._responses, None)
        if response is None:
            raise Unavailable("the server ended the watch; watch again from its resource_version")
        return response
