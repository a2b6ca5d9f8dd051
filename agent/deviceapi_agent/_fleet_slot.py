"""Limits how many nodes repair, or run routine tests, at once."""

import contextlib
import math

from deviceapi.errors import Conflict
from deviceapi.internal.cluster.connection import Document
from deviceapi.internal.cluster.leases import LeaseClient
from deviceapi.internal.cluster.limits import Slots
from deviceapi.internal.cluster.shares import Fleet, Limit
from deviceapi_agent._sources.cluster_caches import ClusterCaches

_SLOT_SECONDS = 120
_RENEWAL_SECONDS = 30


class FleetSlot:
    """This node's hold on one of the fleet's slots."""

    def __init__(self, caches: ClusterCaches, limit: Limit, fleet: Fleet, *, prefix: str, label: str) -> None:
        self._cluster = caches.cluster
        self._node = caches.name
        self._slots = Slots(LeaseClient(caches.cluster, caches.namespace), prefix, label, "true")
        self._limit = limit
        self._fleet = fleet
        self._held: Document | None = None
        self._renewed_at = -math.inf

    async def take(self, further_seconds: float = 0) -> bool:
        """Acquires a free slot or renews the one that is held, and returns whether the node now has one.

        `further_seconds` extends the Lease, for work that would go on while the cluster is unreachable.
        """
        seconds = _SLOT_SECONDS + math.ceil(further_seconds)
        now = self._cluster.clock.monotonic()
        is_fresh = now - self._renewed_at < _RENEWAL_SECONDS
        if self._held and is_fresh and self._held["spec"]["leaseDurationSeconds"] == seconds:
            return True
        count = await self._fleet.number_for(self._limit, self._cluster)
        self._held = await self._slots.take(await self._slots.read(), self._node, count, seconds)
        self._renewed_at = now
        return self._held is not None

    async def give_back(self) -> None:
        """Releases the slot. It is not retried, since the Lease also expires."""
        held = self._held
        self._held = None
        if held:
            with contextlib.suppress(Conflict):
                await self._slots.give_back(held)
