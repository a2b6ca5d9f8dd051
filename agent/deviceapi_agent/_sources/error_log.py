"""Handles the agent's errors from the cluster: each is logged once, and the activity is retried with back-off."""

import logging
from collections import defaultdict
from collections.abc import Awaitable, Callable

from deviceapi.clock import Clock
from deviceapi.errors import AlreadyExists, ApiError, Conflict, NotFound
from deviceapi.internal.runtime.backoff import Backoff
from deviceapi.internal.runtime.text import printable
from deviceapi_client import ObjectKey, Result

log = logging.getLogger("device-agent")

BACKOFF_SECONDS = 1.0, 30.0
"""The first and the longest pause. Each has jitter, so that a fleet's agents do not all retry together."""

Reconcile = Callable[[ObjectKey], Awaitable[Result | None]]


class ClusterErrorLog:
    """Tracks which of the agent's activities are failing, and logs when an outage begins and when it ends."""

    def __init__(self, clock: Clock) -> None:
        self._clock = clock
        self._failing: dict[str, type[ApiError]] = {}
        self._logged: set[str] = set()

    def report_failure(self, activity: str, error: ApiError) -> None:
        """Logs the error if it is new. An outage that fails every activity with the same message is one line."""
        if self._failing.get(activity) is not type(error) and str(error) not in self._logged:
            self._logged.add(str(error))
            log.warning("Cannot %s, and will keep trying: %s", activity, printable(str(error)))
        self._failing[activity] = type(error)

    def report_success(self, activity: str) -> None:
        if self._failing.pop(activity, None) and not self._failing:
            self._logged.clear()
            log.info("All of the agent's requests succeed again")

    def with_backoff(self, activity: str, reconcile: Reconcile) -> Reconcile:
        """Wraps a reconcile function, so that a key which has failed does not run until its back-off ends.

        A controller's own back-off is not enough: any change runs the key at once, and an Xid storm is many changes.
        """
        backoffs: defaultdict[ObjectKey, Backoff] = defaultdict(lambda: Backoff(*BACKOFF_SECONDS))
        not_before: dict[ObjectKey, float] = {}

        async def attempt(key: ObjectKey) -> Result | None:
            left = not_before.get(key, 0) - self._clock.monotonic()
            if left > 0:
                return Result(requeue_after=left)
            try:
                result = await reconcile(key)
            except ApiError as error:
                # Losing a race with another writer is routine, and is logged only if the retry fails too.
                is_a_race = isinstance(error, AlreadyExists | Conflict | NotFound) and key not in not_before
                if not is_a_race:
                    self.report_failure(activity, error)
                pause = backoffs[key].next_pause()
                not_before[key] = self._clock.monotonic() + pause
                return Result(requeue_after=pause)
            backoffs.pop(key, None)
            not_before.pop(key, None)
            if not not_before:
                self.report_success(activity)
            return result

        return attempt
