"""The fleet's brake, which is a circuit breaker for repair.

It is one Lease, in whose annotations every node counts its repairs and failures. Too many stop repair on all nodes.
"""

import logging

from deviceapi.internal.cluster.connection import Document
from deviceapi.internal.cluster.leases import LeaseClient
from deviceapi.internal.cluster.limits import HourlyCount
from deviceapi.internal.fleet.repairs import BRAKE, FAILURES, REPAIRS, TRIPPED, stops_of
from deviceapi_agent._repair.policy import Policy
from deviceapi_agent._sources.cluster_caches import ClusterCaches
from deviceapi_agent._sources.reflector import ReflectorSource

log = logging.getLogger("device-agent")


class Brake:
    """Reads and updates the brake's Lease. Any node can trip the brake, and only a person can release it."""

    def __init__(self, caches: ClusterCaches, reflector: ReflectorSource, policy: Policy) -> None:
        self._cluster = caches.cluster
        self._leases = LeaseClient(caches.cluster, caches.namespace)
        self._reflector = reflector
        self._limits = {REPAIRS: policy.max_repairs_per_hour, FAILURES: policy.max_failures_per_hour}

    @property
    def is_followed(self) -> bool:
        """Whether the Lease's watch is connected, so that the cached state is current."""
        return self._reflector.connected

    @property
    def is_missing(self) -> bool:
        return self.is_followed and not self._lease

    @property
    def stops(self) -> dict[str, str]:
        """Why repair is paused or tripped, according to the cache. It is empty if repair may run."""
        return stops_of(self._lease)

    @property
    def has_repairs_to_spare(self) -> bool:
        """Whether a repair for a mere warning may start, according to the cache."""
        return self._is_below_half_rate(self._lease)

    async def read(self) -> Document:
        """Reads the Lease from the cluster into the cache, and creates it first if it is missing."""
        return self._reflector.take(await self._leases.get_or_create(BRAKE))

    async def count(self, annotation: str, name: str, *, only_if_spare: bool = False) -> bool:
        """Counts a repair or a failure, once for each name. One that would exceed the limit trips the brake instead.

        With `only_if_spare`, it counts nothing and returns False unless `has_repairs_to_spare`.
        """
        is_spare = True
        changes: dict[str, str | None] = {}

        def changes_for(lease: Document) -> dict[str, str | None]:
            nonlocal is_spare, changes
            is_stopped = bool(stops_of(lease))
            is_spare = is_stopped or not only_if_spare or self._is_below_half_rate(lease)
            changes = self._annotations_after_counting(lease, annotation, name) if is_spare and not is_stopped else {}
            return changes

        self._reflector.take(await self._leases.annotate(BRAKE, changes_for))
        if TRIPPED in changes:
            log.error("Stopped all repair in the fleet: %s", changes[TRIPPED])
        return is_spare

    def _is_below_half_rate(self, lease: Document) -> bool:
        """Returns whether less than half of the hourly limit is used. The rest is kept for faults, not warnings."""
        try:
            return 2 * len(HourlyCount(REPAIRS).read(lease, self._cluster.now())) < self._limits[REPAIRS]
        except ValueError:
            return False

    def _annotations_after_counting(self, lease: Document, annotation: str, name: str) -> dict[str, str | None]:
        now = self._cluster.now()
        limit = self._limits[annotation]
        count = HourlyCount(annotation)
        try:
            counted = count.with_one_more(lease, now, name)
            if len(counted) <= limit:
                return count.as_annotations(counted)
            nodes = sorted({entry.partition("/")[0] for entry in counted})
            why = f"more than {limit} {annotation.rpartition('/')[2]} in an hour, on {', '.join(nodes[:10])}"
        except ValueError as error:
            why = str(error)
        # The counts are removed, so that counting starts from zero when repair is resumed.
        return {TRIPPED: f"{why} ({now:%Y-%m-%d %H:%M} UTC)", REPAIRS: None, FAILURES: None}

    @property
    def _lease(self) -> Document:
        return self._reflector.objects.get(BRAKE, {})
