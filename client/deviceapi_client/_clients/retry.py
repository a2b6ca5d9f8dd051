"""Retrying a read-modify-write that lost a race, like client-go's `RetryOnConflict`."""

from collections.abc import Awaitable, Callable
from typing import TypeVar

from deviceapi.errors import Conflict
from deviceapi.internal.runtime.backoff import Backoff

R = TypeVar("R")


async def retry_on_conflict(attempt: Callable[[], Awaitable[R]], *, attempts: int = 20) -> R:
    """Calls `attempt`, which must read the object afresh, until it raises no `Conflict` or the attempts are spent."""
    backoff = Backoff(0.005, 0.25)
    for _ in range(attempts - 1):
        try:
            return await attempt()
        except Conflict:
            await backoff.sleep()
    return await attempt()
