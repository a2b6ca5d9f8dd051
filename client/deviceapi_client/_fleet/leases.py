"""Tells from agents' Leases which nodes have fallen silent, so that their mirrors cannot be trusted."""

import contextlib
from datetime import datetime
from typing import NamedTuple

from deviceapi.errors import NotFound
from deviceapi.internal.cluster.connection import Cluster, Document
from deviceapi.internal.cluster.leases import expiry_of
from deviceapi.internal.codec.resource_versions import FROM_THE_CACHE
from deviceapi.internal.fleet.mirrors import (
    CURRENT_KINDS,
    GPU_KINDS,
    LEASE_PREFIX,
    NODE_LABEL,
    label_value,
    leases_path,
)
from deviceapi.runtime import Kind


class Agent(NamedTuple):
    """Identifies a node's agent, and so its Lease."""

    node: str
    namespace: str
    """The Lease's namespace. It comes from the mirror, so that a tenant's Lease of the same name counts for nothing."""


class Leases:
    """Caches until when each agent's Lease vouches for its mirrors of one kind."""

    def __init__(self, cluster: Cluster, kind: Kind, node: str = "") -> None:
        self._cluster = cluster
        self._kind = kind
        self.query = {"labelSelector": f"{NODE_LABEL}={label_value(node)}" if node else NODE_LABEL}
        self.version = ""
        self._expiries: dict[Agent, datetime | None] = {}

    async def list(self, timeout: float | None) -> None:
        """Loads the Leases from the API server's cache. If that lags, a node at worst seems silent for a moment."""
        async for page in self._cluster.pages(leases_path(), {**self.query, **FROM_THE_CACHE}, timeout):
            self.version = page["metadata"]["resourceVersion"]
            for lease in page["items"]:
                self.update("ADDED", lease)

    async def get(self, agent: Agent, timeout: float | None) -> None:
        if agent.namespace:
            with contextlib.suppress(NotFound):
                path = f"{leases_path(agent.namespace)}/{LEASE_PREFIX}{agent.node}"
                self.update("ADDED", await self._cluster.get(path, timeout=timeout))

    def update(self, type: str, lease: Document) -> Agent:
        """Applies a watch event, and returns the agent that it concerns."""
        agent = Agent(lease["metadata"]["name"].removeprefix(LEASE_PREFIX), lease["metadata"]["namespace"])
        current = lease["metadata"].get("annotations", {}).get(CURRENT_KINDS, "").split(",")
        vouches = type != "DELETED" and (self._kind in GPU_KINDS or self._kind.resource in current)
        self._expiries[agent] = expiry_of(lease) if vouches else None
        return agent

    def is_silent(self, agent: Agent) -> bool:
        expiry = self._expiries.get(agent)
        return expiry is None or expiry < self._cluster.now()

    def seconds_to_next_expiry(self) -> float | None:
        now = self._cluster.now()
        upcoming = [expiry for expiry in self._expiries.values() if expiry and expiry >= now]
        return (min(upcoming) - now).total_seconds() if upcoming else None
