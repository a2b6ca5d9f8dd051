"""Exponential back-off, and the retry of a write that conflicts."""

import asyncio
import random
from collections.abc import Awaitable, Callable
from typing import TypeVar

from deviceapi.errors import Conflict

R = TypeVar("R")


def doubled(first: float, failures: int, longest: float) -> float:
    """Returns `first`, doubled for each failure, but no more than `longest`."""
    return min(first * 2.0 ** min(failures, 64), longest)


class Backoff:
    """Exponential back-off with jitter.

    Each pause is shortened by up to half at random, so that clients which failed together do not retry together.
    """

    def __init__(self, first: float, longest: float) -> None:
        self._first = first
        self._longest = longest
        self._failures = 0

    def next_pause(self) -> float:
        pause = doubled(self._first, self._failures, self._longest)
        self._failures += 1
        return pause * random.uniform(0.5, 1)

    async def sleep(self) -> None:
        await asyncio.sleep(self.next_pause())

    def reset(self) -> None:
        self._failures = 0


async def retry_on_conflict(attempt: Callable[[], Awaitable[R]], *, attempts: int = 20) -> R:
    """Calls `attempt`, which must read the object afresh, until it raises no `Conflict` or the attempts are spent."""
    backoff = Backoff(0.005, 0.25)
    for _ in range(attempts - 1):
        try:
            return await attempt()
        except Conflict:
            await backoff.sleep()
    return await attempt()
