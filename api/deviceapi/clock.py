"""Time, behind a seam that tests can move."""

import asyncio
import time
from collections.abc import Callable
from datetime import UTC, datetime
from typing import Protocol

__all__ = ["Clock"]


class Timer(Protocol):
    def cancel(self) -> None: ...


class Clock:
    """The real time. Code that reads `clientset.clock` follows a test's `FakeClock` with no change."""

    def now(self) -> datetime:
        """The time of day, in UTC."""
        return datetime.now(UTC)

    def monotonic(self) -> float:
        """Seconds on a scale that never steps back."""
        return time.monotonic()

    def call_later(self, delay: float, callback: Callable[[], object]) -> Timer:
        """Calls `callback` on the running loop after `delay` seconds, unless the result is cancelled."""
        return asyncio.get_running_loop().call_later(delay, callback)

    async def sleep(self, delay: float) -> None:
        """Returns after `delay` seconds."""
        await self.wait(asyncio.Event(), delay)

    async def wait(self, event: asyncio.Event, delay: float) -> None:
        """Returns once `event` is set, and sets it after `delay` seconds."""
        timer = self.call_later(delay, event.set)
        try:
            await event.wait()
        finally:
            timer.cancel()
