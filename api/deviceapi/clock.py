"""The clock, which tests can replace with one that they advance."""

import asyncio
import time
from collections.abc import Callable
from datetime import UTC, datetime
from typing import Protocol

__all__ = ["Clock"]


class Timer(Protocol):
    """`Clock.call_later` returns this handle."""

    def cancel(self) -> None: ...


class Clock:
    """This clock gives the real time. Code that reads `clientset.clock` follows a test's `FakeClock` instead."""

    def now(self) -> datetime:
        """Returns the time of day, in UTC."""
        return datetime.now(UTC)

    def monotonic(self) -> float:
        """Returns seconds on a scale that never goes back, like `time.monotonic`."""
        return time.monotonic()

    def call_later(self, delay: float, callback: Callable[[], object]) -> Timer:
        """Calls `callback` on the running loop after `delay` seconds, unless the result is cancelled."""
        return asyncio.get_running_loop().call_later(delay, callback)

    async def sleep(self, delay: float) -> None:
        """Returns after `delay` seconds."""
        await self.wait(asyncio.Event(), delay)

    async def wait(self, event: asyncio.Event, delay: float) -> None:
        """Waits until `event` is set. After `delay` seconds it sets the event itself."""
        timer = self.call_later(delay, event.set)
        try:
            await event.wait()
        finally:
            timer.cancel()
