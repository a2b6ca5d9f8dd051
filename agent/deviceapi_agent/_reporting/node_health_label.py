"""Works out the Node's health label, which gets worse at once and better only after a while."""

import math

from deviceapi.clock import Clock
from deviceapi.health import Health
from deviceapi.internal.cluster.connection import Document
from deviceapi.internal.vocabulary import HEALTH_LABEL

LAST_HEALTH = "device.nvidia.com/last-health"
"""While the label is `unknown`, this annotation has its value from before, unless that was `healthy`."""
DAMPING_SECONDS = 60.0

_WORST_FIRST = (Health.UNHEALTHY, Health.DEGRADED)


class HealthLabel:
    """Damps the node's health, so that a flapping one changes the label at most twice a minute."""

    def __init__(self, clock: Clock) -> None:
        self._clock = clock
        self._last: str | None = None
        self._seen_at: dict[str, float] = {}
        self._is_shown_unknown = False
        self._left_unknown_at = -math.inf

    def value_for(self, health: Health, node: Document) -> Health:
        """Takes the node's present health. Call it at each change, and every few seconds."""
        now = self._clock.monotonic()
        # A new agent cannot know for how long the node has been better, so it counts from now.
        self._seen_at[last_health_of(node) if self._last is None else self._last] = now
        if health is Health.UNKNOWN:
            if self._last is not None:
                self._last = health
                self._is_shown_unknown = True
            return health
        self._last = health
        self._seen_at[health] = now
        if self._is_shown_unknown:
            # A node that starts is not kept waiting. Only one that keeps becoming unknown is.
            if now - self._left_unknown_at < DAMPING_SECONDS:
                return Health.UNKNOWN
            self._is_shown_unknown = False
            self._left_unknown_at = now
        recent = (each for each in _WORST_FIRST if now - self._seen_at.get(each, -math.inf) < DAMPING_SECONDS)
        return next(recent, Health.HEALTHY)


def last_health_of(node: Document) -> str:
    """Returns the label's last known value if that was `degraded` or `unhealthy`, and otherwise an empty string."""
    metadata = node["metadata"]
    value: str = metadata.get("labels", {}).get(HEALTH_LABEL, "")
    if value == Health.UNKNOWN:
        value = metadata.get("annotations", {}).get(LAST_HEALTH, "")
    return value if value in _WORST_FIRST else ""
