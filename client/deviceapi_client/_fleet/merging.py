"""Several watches, read as one."""

import asyncio
import contextlib
from collections.abc import AsyncGenerator, AsyncIterator, Sequence

from deviceapi.clock import Clock, Timer
from deviceapi.errors import ApiError
from deviceapi.internal.cluster.connection import Document
from deviceapi.internal.runtime.tasks import stop_task

Watch = AsyncGenerator[tuple[str, Document], None]
Item = tuple[int, str, Document]
"""The number of its watch, and an event's type and object."""

_READ_AHEAD = 256


class Merged:
    def __init__(self) -> None:
        self._queue: asyncio.Queue[Item | None] = asyncio.Queue(_READ_AHEAD)
        self._timers: list[Timer] = []
        self._error: ApiError | None = None

    async def next(self) -> Item | None:
        """None for an interruption. A watch's error is raised once all that was read before it has been taken."""
        if self._error and self._queue.empty():
            raise self._error
        return await self._queue.get()

    def has_more(self) -> bool:
        return not self._queue.empty()

    def interrupt_after(self, real_seconds: float, clock: Clock, seconds_on_it: float | None) -> None:
        """In place of any earlier one."""
        self.cancel_timers()
        self._timers = [Clock().call_later(real_seconds, self._interrupt)]
        if seconds_on_it is not None:
            self._timers.append(clock.call_later(seconds_on_it + 0.01, self._interrupt))

    def cancel_timers(self) -> None:
        for timer in self._timers:
            timer.cancel()

    def _interrupt(self) -> None:
        if self._queue.full():
            self._timers.append(Clock().call_later(0.1, self._interrupt))
        else:
            self._queue.put_nowait(None)

    async def pump(self, number: int, watch: Watch) -> None:
        try:
            async for type, document in watch:
                await self._queue.put((number, type, document))
        except ApiError as error:
            self._error = error
            await self._queue.put(None)


@contextlib.asynccontextmanager
async def merged(watches: Sequence[Watch]) -> AsyncIterator[Merged]:
    """From the moment at which they are all under way."""
    async with contextlib.AsyncExitStack() as stack:
        stack.callback((news := Merged()).cancel_timers)
        for number, watch in enumerate(watches):
            await anext(await stack.enter_async_context(contextlib.aclosing(watch)))
            stack.push_async_callback(stop_task, asyncio.create_task(news.pump(number, watch)))
        yield news
