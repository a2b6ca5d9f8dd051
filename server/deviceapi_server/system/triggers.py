"""The timers behind everything periodic. The fake server ends them early, and has no other way to hurry the server."""

import asyncio
import contextlib
from collections.abc import Callable

from deviceapi import clock as clocks


class Timer:
    """Calls back once after each `start`. Of two times, the earlier counts."""

    def __init__(self, callback: Callable[[], None], clock: clocks.Clock | None = None) -> None:
        self._callback = callback
        self._clock = clock or clocks.Clock()
        self._pending: clocks.Timer | None = None
        self._due_at = 0.0

    def start(self, seconds: float) -> None:
        due_at = self._clock.monotonic() + seconds
        if self._pending is None or due_at < self._due_at:
            self.cancel()
            self._pending = self._clock.call_later(seconds, self.expire)
            self._due_at = due_at

    def cancel(self) -> None:
        if self._pending:
            self._pending.cancel()
        self._pending = None

    def expire(self) -> None:
        """Ends the wait now. A timer that is not running does nothing."""
        if self._pending:
            self.cancel()
            self._callback()


class Trigger:
    """Tells a loop when to do its next round: once it is fired, or its timer runs out.

    A firing that comes during a round is kept for the next `wait`, so none is lost.
    """

    def __init__(self, clock: clocks.Clock | None = None) -> None:
        self.timer = Timer(self.fire, clock)
        self.idle = asyncio.Event()
        """Set while the loop waits, and no round is due."""
        self._due = asyncio.Event()

    def fire(self) -> None:
        self.idle.clear()
        self._due.set()

    async def rested(self, timeout: float) -> None:
        """Returns once the loop has no round left to do, or the time is up."""
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(timeout):
                await self.idle.wait()

    async def wait(self, at_most: float | None = None) -> None:
        if not self._due.is_set():
            if at_most is not None:
                self.timer.start(at_most)
            self.idle.set()
        try:
            await self._due.wait()
        finally:
            self.timer.cancel()
        self._due.clear()
