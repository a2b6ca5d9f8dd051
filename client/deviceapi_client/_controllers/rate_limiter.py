"""Decides how long a key waits before it is retried."""

from dataclasses import dataclass

from deviceapi.internal.runtime.arguments import check_type
from deviceapi.internal.runtime.backoff import doubled


@dataclass(frozen=True, kw_only=True)
class RateLimiter:
    """The settings for retries.

    A retry waits for its own item's back-off, and for a token bucket that all items share.
    """

    base_delay: float = 0.005
    """Seconds before an item's first retry. It doubles with each failure."""
    max_delay: float = 30.0
    """The longest back-off, in seconds."""
    rate: float = 10.0
    """Retries a second, over all items."""
    burst: int = 100
    """How many retries may run ahead of that rate."""

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            check_type(name, value, (int, float), "a number")
        if min(self.base_delay, self.max_delay) < 0 or self.rate <= 0 or self.burst < 1:
            raise ValueError("the delays cannot be negative, and the rate and burst must be above 0")


class RetryDelays:
    """Applies a `RateLimiter` to one queue, and holds the state of that queue's token bucket."""

    def __init__(self, limiter: RateLimiter) -> None:
        self._limiter = limiter
        self._drained_at = float("-inf")

    def next(self, failures: int, now: float) -> float:
        """Takes a token, and returns the delay for an item that has failed this often before."""
        limiter = self._limiter
        self._drained_at = max(self._drained_at, now) + 1 / limiter.rate
        back_off = doubled(limiter.base_delay, failures, limiter.max_delay)
        return max(back_off, self._drained_at - now - limiter.burst / limiter.rate)
