"""The fleet's few turns at repair. Each is a Lease, which a node that dies loses by its running out."""

import contextlib
import math

from deviceapi.errors import AlreadyExists, Conflict, NotFound
from deviceapi.internal.cluster.connection import Document
from deviceapi.internal.fleet.mirrors import leases_path
from deviceapi.internal.fleet.repairs import BRAKE, TURN_LABEL, holder_of
from deviceapi_agent._sources.cluster_caches import ClusterCaches

TURN_SECONDS = 120
_RENEWAL_SECONDS = 30


class RepairSlot:
    """Every write names the version that it saw, so no two nodes get the same turn."""

    def __init__(self, caches: ClusterCaches, count: int) -> None:
        self._cluster = caches.cluster
        self._node = caches.name
        self._path = leases_path(caches.namespace)
        self._names = [f"{BRAKE}-{number}" for number in range(count)]
        self._held: Document | None = None
        self._renewed_at = -math.inf

    async def take(self, further_seconds: float = 0) -> bool:
        """Or renews it. It lasts that much longer than usual, for work that would go on with the cluster away."""
        seconds = TURN_SECONDS + math.ceil(further_seconds)
        now = self._cluster.clock.monotonic()
        is_fresh = now - self._renewed_at < _RENEWAL_SECONDS
        if self._held and is_fresh and self._held["spec"]["leaseDurationSeconds"] == seconds:
            return True
        listed = await self._cluster.get(self._path, {"labelSelector": TURN_LABEL})
        leases = {each["metadata"]["name"]: each for each in listed["items"]}
        holders = {name: holder_of(leases.get(name, {}), self._cluster.now()) for name in self._names}
        own, free = ([name for name in holders if holders[name] == holder] for holder in (self._node, ""))
        for name in own or free:
            with contextlib.suppress(AlreadyExists, Conflict, NotFound):
                self._held = await self._write(name, leases.get(name), seconds)
                self._renewed_at = now
                return True
        self._held = None
        return False

    async def give_back(self) -> None:
        """It is tried once, since it also runs out."""
        held = self._held
        self._held = None
        if held:
            patch = {
                "metadata": {"resourceVersion": held["metadata"]["resourceVersion"]},
                "spec": {"holderIdentity": None},
            }
            with contextlib.suppress(Conflict, NotFound):
                await self._cluster.patch(f"{self._path}/{held['metadata']['name']}", patch)

    async def _write(self, name: str, found: Document | None, seconds: int) -> Document:
        now = f"{self._cluster.now():%Y-%m-%dT%H:%M:%S.%fZ}"
        spec = {"holderIdentity": self._node, "leaseDurationSeconds": seconds, "renewTime": now}
        if found is None:
            new = {"metadata": {"name": name, "labels": {TURN_LABEL: "true"}}, "spec": spec}
            return await self._cluster.request("POST", self._path, new)
        version = {"resourceVersion": found["metadata"]["resourceVersion"]}
        return await self._cluster.patch(f"{self._path}/{name}", {"metadata": version, "spec": spec})
