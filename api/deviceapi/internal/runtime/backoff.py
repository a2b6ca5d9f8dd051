"""How long to wait before trying again."""

import asyncio
import random


def doubled(first: float, failures: int, longest: float) -> float:
    """`first`, doubled for each failure, up to `longest`."""
    return min(first * 2.0 ** min(failures, 64), longest)


class Backoff:
    """Pauses that double. Each is cut by up to half at random, so that those who failed together do not retry so."""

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
