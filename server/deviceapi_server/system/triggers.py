"""The timers behind all periodic work. The fake server speeds the server up only by expiring them early."""

import asyncio
import contextlib
from collections.abc import Callable

from deviceapi import clock as clocks


class Timer:
    """A one-shot timer. Starting it while it is running keeps whichever deadline is earlier."""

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
        """Runs the callback now, if the timer is running."""
        if self._pending:
            self.cancel()
            self._callback()


class Trigger:
    """Wakes a loop for its next round, when something calls `fire` or the wait times out.

    A `fire` during a round is remembered for the next `wait`, so none is lost.
    """

    def __init__(self, clock: clocks.Clock | None = None) -> None:
        self.timer = Timer(self.fire, clock)
        self.idle = asyncio.Event()
        """Set while the loop waits, and no round is due."""
        self._due = asyncio.Event()

    def fire(self) -> None:
        self.idle.clear()
        self._due.set()

    async def wait_until_idle(self, timeout: float) -> None:
        """Waits until the loop is idle, or until the timeout passes."""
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
