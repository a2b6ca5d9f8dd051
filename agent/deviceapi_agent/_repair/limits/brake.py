"""The fleet's brake, which is a circuit breaker for repair.

It is one Lease, in whose annotations a node notes when it last acted, and when it last failed. Too many nodes in an
hour stop repair on all of them. One bad node cannot, however often it tries.
"""

import logging
from datetime import datetime

from deviceapi.internal.cluster.connection import Document
from deviceapi.internal.cluster.leases import LeaseClient
from deviceapi.internal.cluster.limits import RecentCount
from deviceapi.internal.cluster.shares import Fleet
from deviceapi.internal.fleet.repairs import BRAKE, FAILURES, REPAIRS, TRIPPED, nodes_in, stops_of
from deviceapi_agent._repair.policy import Policy
from deviceapi_agent._sources.cluster_caches import ClusterCaches
from deviceapi_agent._sources.reflector import ReflectorSource

log = logging.getLogger("device-agent")

_MOST_NODES_NAMED = 10


def after_counting(lease: Document, annotation: str, node: str, now: datetime, limit: int) -> dict[str, str | None]:
    """Returns the changes of annotations that count the node, or that trip the brake if it is one too many."""
    count = RecentCount(annotation)
    try:
        counted = count.read(lease, now) | {node: now.timestamp()}
        nodes = sorted(nodes_in(counted))
        if len(nodes) <= limit:
            return count.as_annotations(counted)
        what = annotation.rpartition("/")[2]
        why = f"{what} on more than {limit} nodes in an hour: {', '.join(nodes[:_MOST_NODES_NAMED])}"
    except ValueError as error:
        why = str(error)
    # The counts are removed, so that counting starts from zero when repair is resumed.
    return {TRIPPED: f"{why} ({now:%Y-%m-%d %H:%M} UTC)", REPAIRS: None, FAILURES: None}


class Brake:
    """Reads and updates the brake's Lease. Any node can trip the brake, and only a person can release it."""

    def __init__(self, caches: ClusterCaches, reflector: ReflectorSource, policy: Policy, fleet: Fleet) -> None:
        self._cluster = caches.cluster
        self._node = caches.name
        self._leases = LeaseClient(caches.cluster, caches.namespace)
        self._reflector = reflector
        self._fleet = fleet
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

    async def has_repairs_to_spare(self) -> bool:
        """Returns whether a repair for a mere warning may start, according to the cached Lease."""
        return self._has_room_for_a_warning(self._lease, await self._limit_of(REPAIRS))

    async def read(self) -> Document:
        """Reads the Lease from the cluster into the cache, and creates it first if it is missing."""
        return self._reflector.take(await self._leases.get_or_create(BRAKE))

    async def count(self, annotation: str, *, only_if_spare: bool = False) -> bool:
        """Counts this node among those with a repair, or with a failure. One node too many trips the brake instead.

        With `only_if_spare`, it counts nothing and returns False unless `has_repairs_to_spare`.
        """
        limit = await self._limit_of(annotation)
        is_spare = True
        changes: dict[str, str | None] = {}

        def changes_for(lease: Document) -> dict[str, str | None]:
            nonlocal is_spare, changes
            is_spare = not only_if_spare or self._has_room_for_a_warning(lease, limit)
            may_count = is_spare and not stops_of(lease)
            changes = after_counting(lease, annotation, self._node, self._cluster.now(), limit) if may_count else {}
            return changes

        self._reflector.take(await self._leases.annotate(BRAKE, changes_for))
        if TRIPPED in changes:
            log.error("Stopped all repair in the fleet: %s", changes[TRIPPED])
        return is_spare

    async def _limit_of(self, annotation: str) -> int:
        return await self._fleet.number_for(self._limits[annotation], self._cluster)

    def _has_room_for_a_warning(self, lease: Document, limit: int) -> bool:
        """Warnings may use only half of the hourly limit, and the rest is kept for faults."""
        try:
            nodes = nodes_in(RecentCount(REPAIRS).read(lease, self._cluster.now()))
        except ValueError:
            return False
        return 2 * len(nodes - {self._node}) < limit and len(nodes | {self._node}) <= limit

    @property
    def _lease(self) -> Document:
        return self._reflector.objects.get(BRAKE, {})
