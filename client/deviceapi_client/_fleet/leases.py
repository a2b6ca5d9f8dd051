"""Which nodes' mirrors are alive."""

import contextlib
from datetime import datetime
from typing import NamedTuple

from deviceapi.errors import NotFound
from deviceapi.internal.cluster.connection import Cluster, Document
from deviceapi.internal.fleet.mirrors import LEASE_PREFIX, NODE_LABEL, end_of, label_value, leases_path


class Agent(NamedTuple):
    node: str
    namespace: str
    """Of its Lease. The mirror says which, so that a namesake in a tenant's namespace vouches for nothing."""


class Leases:
    def __init__(self, cluster: Cluster, node: str = "") -> None:
        self._cluster = cluster
        self.query = {"labelSelector": f"{NODE_LABEL}={label_value(node)}" if node else NODE_LABEL}
        self.version = ""
        self._ends: dict[Agent, datetime | None] = {}

    async def list(self, timeout: float | None) -> None:
        """From the API server's cache. If that lags, a node can only seem silent for a moment."""
        async for page in self._cluster.pages(leases_path(), {**self.query, "resourceVersion": "0"}, timeout):
            self.version = page["metadata"]["resourceVersion"]
            for lease in page["items"]:
                self.take("ADDED", lease)

    async def get(self, agent: Agent, timeout: float | None) -> None:
        if agent.namespace:
            with contextlib.suppress(NotFound):
                path = f"{leases_path(agent.namespace)}/{LEASE_PREFIX}{agent.node}"
                self.take("ADDED", await self._cluster.get(path, timeout=timeout))

    def take(self, type: str, lease: Document) -> Agent:
        agent = Agent(lease["metadata"]["name"].removeprefix(LEASE_PREFIX), lease["metadata"]["namespace"])
        self._ends[agent] = None if type == "DELETED" else end_of(lease)
        return agent

    def is_silent(self, agent: Agent) -> bool:
        return (end := self._ends.get(agent)) is None or end < self._cluster.now()

    def seconds_to_next_end(self) -> float | None:
        now = self._cluster.now()
        return min(((end - now).total_seconds() for end in self._ends.values() if end and end >= now), default=None)
