"""Merges the events of several watches into one queue."""

import asyncio
import contextlib
from collections.abc import AsyncGenerator, AsyncIterator, Sequence

from deviceapi.clock import Clock, Timer
from deviceapi.errors import ApiError
from deviceapi.internal.cluster.connection import Document
from deviceapi.internal.runtime.tasks import stop_task

Watch = AsyncGenerator[tuple[str, Document], None]
Item = tuple[int, str, Document]
"""The index of the watch that an event came from, and the event's type and object."""

_READ_AHEAD = 256


class MergedWatches:
    """A queue of several watches' events, whose reader can also be woken by a timer."""

    def __init__(self) -> None:
        self._queue: asyncio.Queue[Item | None] = asyncio.Queue(_READ_AHEAD)
        self._timers: list[Timer] = []
        self._error: ApiError | None = None

    async def next(self) -> Item | None:
        """Returns the next event, or None for an interruption. A watch's error is raised once the queue is empty."""
        if self._error and self._queue.empty():
            raise self._error
        return await self._queue.get()

    def has_more(self) -> bool:
        return not self._queue.empty()

    def interrupt_after(self, real_seconds: float, clock: Clock, clock_seconds: float | None) -> None:
        """Sets when `next` returns None: after `real_seconds`, and after `clock_seconds` on `clock`.

        It cancels any earlier timers.
        """
        self.cancel_timers()
        self._timers = [Clock().call_later(real_seconds, self._interrupt)]
        if clock_seconds is not None:
            self._timers.append(clock.call_later(clock_seconds + 0.01, self._interrupt))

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
async def merged(watches: Sequence[Watch]) -> AsyncIterator[MergedWatches]:
    """Starts the watches, and yields their merged events once all of them have begun."""
    events = MergedWatches()
    async with contextlib.AsyncExitStack() as stack:
        stack.callback(events.cancel_timers)
        for number, watch in enumerate(watches):
            await stack.enter_async_context(contextlib.aclosing(watch))
            await anext(watch)  # The first bookmark shows that the watch has begun.
            stack.push_async_callback(stop_task, asyncio.create_task(events.pump(number, watch)))
        yield events
