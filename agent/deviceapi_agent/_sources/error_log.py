"""Handles the agent's errors from the cluster: each is logged once, and the activity is retried with back-off."""

import asyncio
import logging
from collections import defaultdict
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import TypeVar

from deviceapi.clock import Clock
from deviceapi.errors import AlreadyExists, ApiError, Conflict, DeadlineExceeded, NotFound, Unavailable
from deviceapi.internal.cluster.connection import NotDefined
from deviceapi.internal.runtime.backoff import Backoff
from deviceapi.internal.runtime.text import printable
from deviceapi_agent._sources.checks import AGENT, AgentChecks
from deviceapi_client import ObjectKey, Result

log = logging.getLogger("device-agent")

BACKOFF_SECONDS = 1.0, 30.0
"""The first and the longest pause. Each has jitter, so that a fleet's agents do not all retry together."""
LASTING_SECONDS = 30.0
"""How long an activity must keep failing before it fails the agent's check."""
ANSWER_SECONDS = 10.0
"""How long repair and burn-in wait for the cluster."""

T = TypeVar("T")
Reconcile = Callable[[ObjectKey], Awaitable[Result | None]]


@dataclass
class _Failure:
    """An activity's first error of one type, and the times between which it has kept coming."""

    error: Exception
    since: float
    last: float


class ClusterErrorLog:
    """Tracks which of the agent's activities are failing. It logs an outage's start and end, and reports what lasts."""

    def __init__(self, clock: Clock, checks: AgentChecks) -> None:
        self._clock = clock
        self._checks = checks
        self._failing: dict[str, _Failure] = {}
        self._logged: set[str] = set()

    def report_failure(self, activity: str, error: ApiError) -> None:
        """Logs the error if it is new. An outage that fails every activity with the same message is one line."""
        if self._note_failure(activity, error) and str(error) not in self._logged:
            self._logged.add(str(error))
            log.warning("Cannot %s, and will keep trying: %s", activity, printable(str(error)))

    def report_success(self, activity: str) -> None:
        if self._failing.pop(activity, None):
            self._report_lasting()
            if not self._failing:
                self._logged.clear()
                log.info("All of the agent's requests succeed again")

    async def call(self, activity: str, ask: Callable[[], Awaitable[T]]) -> T:
        """Calls `ask` with a deadline, and reports how it went. Raises its `ApiError`, or `DeadlineExceeded`."""
        try:
            async with asyncio.timeout(ANSWER_SECONDS):
                answer = await ask()
        except (ApiError, TimeoutError) as failure:
            error = failure if isinstance(failure, ApiError) else DeadlineExceeded("the cluster does not answer")
            self.report_failure(activity, error)
            raise error from None
        self.report_success(activity)
        return answer

    def _note_failure(self, activity: str, error: Exception) -> bool:
        """Returns whether the activity was not yet failing with an error of this type."""
        now = self._clock.monotonic()
        is_new = activity not in self._failing or type(self._failing[activity].error) is not type(error)
        if is_new:
            self._failing[activity] = _Failure(error, now, now)
        self._failing[activity].last = now
        # The Lease tells of an outage. Reporting it too would make every node write just as the cluster comes back.
        unreachable = [
            failure
            for failure in self._failing.values()
            if isinstance(failure.error, Unavailable) and not isinstance(failure.error, NotDefined)
        ]
        for failure in unreachable if len(unreachable) > 1 else ():
            failure.since = now
        self._report_lasting()
        return is_new

    def _report_lasting(self) -> None:
        problems = (
            f"the agent cannot {activity}: {printable(str(failure.error) or repr(failure.error))}"
            for activity, failure in self._failing.items()
            if failure.last - failure.since >= LASTING_SECONDS
        )
        self._checks.report(AGENT, "; ".join(problems))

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
            except Exception as error:  # The controller logs it, and has a back-off of its own.
                self._note_failure(activity, error)
                raise
            backoffs.pop(key, None)
            not_before.pop(key, None)
            if not not_before:
                self.report_success(activity)
            return result

        return attempt
