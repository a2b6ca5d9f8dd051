"""Tells from the agents' Leases which of a node's mirrors can still be trusted."""

from datetime import datetime
from typing import NamedTuple, Self

from kubernetes.aio.client import V1Lease

from deviceapi.errors import NotFound
from deviceapi.internal.cluster.connection import Cluster, Document
from deviceapi.internal.cluster.leases import LeaseClient, expiry_of
from deviceapi.internal.fleet.mirrors import CURRENT_KINDS, GPU_KINDS, LEASE_PREFIX
from deviceapi.runtime import Kind
from deviceapi_client import Lister


class AgentLease(NamedTuple):
    """What a node's Lease says at one moment."""

    renewed: str = ""
    """It is empty if there is no Lease."""
    seconds_left: float = 0
    """It is 0 if the Lease has expired, was released, or is missing."""
    kinds: frozenset[str] = frozenset()

    @classmethod
    def read(cls, lease: Document, now: datetime) -> Self:
        expiry = expiry_of(lease)
        kinds = lease["metadata"].get("annotations", {}).get(CURRENT_KINDS, "").split(",")
        seconds_left = max((expiry - now).total_seconds(), 0) if expiry else 0
        return cls(lease.get("spec", {}).get("renewTime", ""), seconds_left, frozenset(kinds))

    @property
    def is_live(self) -> bool:
        return self.seconds_left > 0

    def vouches_for(self, kind: Kind) -> bool:
        return self.is_live and (kind in GPU_KINDS or kind.resource in self.kinds)


class AgentLeases:
    """Reads the Leases of one namespace's agents, and judges them by the API server's clock."""

    def __init__(self, cluster: Cluster, namespace: str, lister: Lister[V1Lease]) -> None:
        self.namespace = namespace
        self._client = LeaseClient(cluster, namespace)
        self._lister = lister

    def cached(self, node: str) -> AgentLease:
        lease = self._lister.get(LEASE_PREFIX + node)
        if lease is None:
            return AgentLease()
        return AgentLease.read(lease.model_dump(mode="json", by_alias=True, exclude_none=True), self._client.now())

    async def fresh(self, node: str) -> AgentLease:
        """Asks the API server, since the cache may lag, as after an outage."""
        try:
            lease = await self._client.get(LEASE_PREFIX + node)
        except NotFound:
            return AgentLease()
        return AgentLease.read(lease, self._client.now())
