"""Limits the rate of requests, so that a fleet which falls silent at once does not flood the API server."""

import math

from deviceapi.clock import Clock

REQUESTS_PER_SECOND = 50
_BURST_SECONDS = 4


class Pace:
    """A token bucket, whose callers go on in the order in which they came."""

    def __init__(self, per_second: int, clock: Clock) -> None:
        self._interval = 1 / per_second
        self._clock = clock
        self._full_at = -math.inf

    async def wait(self) -> None:
        """Returns when one more request may be sent."""
        now = self._clock.monotonic()
        self._full_at = max(self._full_at, now) + self._interval
        delay = self._full_at - now - _BURST_SECONDS
        if delay > 0:
            await self._clock.sleep(delay)
