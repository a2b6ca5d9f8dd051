"""The agent's own checks, which it adds to the server's in the GpuNode's mirror."""

from collections.abc import Callable
from datetime import datetime
from typing import NamedTuple

from deviceapi.clock import Clock
from deviceapi.internal.fleet.mirrors import AGENT_READY, EVENT_SOURCE
from deviceapi.internal.vocabulary import ADVISORY
from deviceapi.v1alpha1 import Condition

_MESSAGE_LENGTH = 1024


class Check(NamedTuple):
    """The condition that a check shows while it fails."""

    type: str
    reason: str
    detail: str = ""


AGENT = Check(AGENT_READY, "AgentFailing")
CONFIG_SWITCH = Check("device.nvidia.com/ConfigSwitchReady", "ConfigNotSwitched")
MIRRORS = Check("device.nvidia.com/MirrorsReady", "PastTheLimit")
BURN_IN = Check("device.nvidia.com/RoutineTestsReady", "TestSuspected")
LABELS = Check("device.nvidia.com/LabelsReady", "LabelsDiffer", ADVISORY)


class AgentChecks:
    """Holds the problem of each check that fails. A check that passes has no condition, and so costs no write."""

    def __init__(self, clock: Clock) -> None:
        self._clock = clock
        self._failing: dict[Check, tuple[str, datetime]] = {}
        self.on_change: list[Callable[[], None]] = []

    def report(self, check: Check, problem: str) -> None:
        """Takes a check's result, which is an empty string if it passes."""
        problem = problem[:_MESSAGE_LENGTH]
        earlier, since = self._failing.get(check, ("", self._clock.now().replace(microsecond=0)))
        if problem == earlier:
            return
        if problem:
            self._failing[check] = problem, since
        else:
            del self._failing[check]
        for callback in self.on_change:
            callback()

    def conditions(self) -> list[Condition]:
        return [
            Condition(
                type=check.type,
                status="False",
                reason=check.reason,
                detail=check.detail,
                message=problem,
                writer=EVENT_SOURCE,
                last_transition_time=since,
            )
            for check, (problem, since) in sorted(self._failing.items())
        ]
