"""A fleet-wide semaphore, which limits how many nodes repair at once.

Each slot is a Lease, so the slot of a node that dies becomes free when the Lease expires.
"""

import contextlib
import math

from deviceapi.errors import AlreadyExists, Conflict, NotFound
from deviceapi.internal.cluster.connection import Document
from deviceapi.internal.cluster.leases import LeaseClient, holder_of
from deviceapi.internal.fleet.repairs import BRAKE, SLOT_LABEL
from deviceapi_agent._sources.cluster_caches import ClusterCaches

_SLOT_SECONDS = 120
_RENEWAL_SECONDS = 30


class RepairSlot:
    """This node's hold on one of the slots. Every write is conditional, so no two nodes get the same slot."""

    def __init__(self, caches: ClusterCaches, count: int) -> None:
        self._cluster = caches.cluster
        self._node = caches.name
        self._leases = LeaseClient(caches.cluster, caches.namespace)
        self._names = [f"{BRAKE}-{number}" for number in range(count)]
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
        leases = await self._leases.with_label(SLOT_LABEL)
        holders = {name: holder_of(leases.get(name, {}), self._cluster.now()) for name in self._names}
        own = [name for name, holder in holders.items() if holder == self._node]
        free = [name for name, holder in holders.items() if not holder]
        for name in own or free:
            with contextlib.suppress(AlreadyExists, Conflict, NotFound):
                self._held = await self._write(name, leases.get(name), seconds)
                self._renewed_at = now
                return True
        self._held = None
        return False

    async def give_back(self) -> None:
        """Releases the slot. It is not retried, since the Lease also expires."""
        held = self._held
        self._held = None
        if held:
            with contextlib.suppress(Conflict, NotFound):
                await self._leases.release(held["metadata"]["name"], held["metadata"]["resourceVersion"])

    async def _write(self, name: str, found: Document | None, seconds: int) -> Document:
        spec = self._leases.spec_for(self._node, seconds)
        if found is None:
            return await self._leases.create(name, {"metadata": {"labels": {SLOT_LABEL: "true"}}, "spec": spec})
        return await self._leases.patch(name, {"spec": spec}, found["metadata"]["resourceVersion"])
