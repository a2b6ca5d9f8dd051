"""What the agent does when the cluster fails it: it says so once, and tries again ever more rarely."""

import logging
from collections import defaultdict
from collections.abc import Awaitable, Callable

from deviceapi.clock import Clock
from deviceapi.errors import AlreadyExists, ApiError, Conflict, NotFound
from deviceapi.internal.runtime.backoff import Backoff
from deviceapi.internal.runtime.text import printable
from deviceapi_client import ObjectKey, Result

log = logging.getLogger("device-agent")

PAUSES = 1.0, 30.0
"""The first and the longest. Each is cut at random, so that a fleet's agents do not return together."""

Reconcile = Callable[[ObjectKey], Awaitable[Result | None]]


class ClusterErrorLog:
    def __init__(self, clock: Clock) -> None:
        self._clock = clock
        self._standing: dict[str, type[ApiError]] = {}
        self._said: set[str] = set()

    def note(self, work: str, error: ApiError) -> None:
        """An outage that stops all of its work is one line."""
        if self._standing.get(work) is not type(error) and str(error) not in self._said:
            self._said.add(str(error))
            log.warning("Cannot %s, and will keep trying: %s", work, printable(str(error)))
        self._standing[work] = type(error)

    def end(self, work: str) -> None:
        if self._standing.pop(work, None) and not self._standing:
            self._said.clear()
            log.info("All of its work succeeds again")

    def with_backoff(self, work: str, reconcile: Reconcile) -> Reconcile:
        """A controller would run it again at every change, and so at the rate of an Xid storm."""
        backoffs: defaultdict[ObjectKey, Backoff] = defaultdict(lambda: Backoff(*PAUSES))
        not_before: dict[ObjectKey, float] = {}

        async def attempt(key: ObjectKey) -> Result | None:
            left = not_before.get(key, 0) - self._clock.monotonic()
            if left > 0:
                return Result(requeue_after=left)
            try:
                result = await reconcile(key)
            except ApiError as error:
                is_a_race = isinstance(error, AlreadyExists | Conflict | NotFound) and key not in not_before
                if not is_a_race:
                    self.note(work, error)
                not_before[key] = self._clock.monotonic() + (pause := backoffs[key].next_pause())
                return Result(requeue_after=pause)
            backoffs.pop(key, None)
            not_before.pop(key, None)
            if not not_before:
                self.end(work)
            return result

        return attempt
