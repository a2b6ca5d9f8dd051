"""Reads and writes Kubernetes Leases. Importing this does not need the `kubernetes` extra."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Mapping
from datetime import datetime, timedelta
from typing import TYPE_CHECKING

from deviceapi.errors import AlreadyExists, NotFound
from deviceapi.internal.fleet.mirrors import leases_path
from deviceapi.internal.runtime.backoff import retry_on_conflict

if TYPE_CHECKING:
    from deviceapi.internal.cluster.connection import Cluster, Document

_ATTEMPTS = 5


def expiry_of(lease: Document) -> datetime | None:
    """Returns when the Lease expires unless it is renewed, or None if it has no holder."""
    spec = lease.get("spec", {})
    if not (spec.get("holderIdentity") and spec.get("renewTime")):
        return None
    return datetime.fromisoformat(spec["renewTime"]) + timedelta(seconds=spec.get("leaseDurationSeconds", 0))


def holder_of(lease: Document, now: datetime) -> str:
    """Returns who holds the Lease, or an empty string if it is released or has expired."""
    expiry = expiry_of(lease)
    return str(lease["spec"]["holderIdentity"]) if expiry and now < expiry else ""


def lease_time(time: datetime) -> str:
    """Formats a time in UTC with the six decimals that a Lease must have."""
    return f"{time:%Y-%m-%dT%H:%M:%S.%fZ}"


class LeaseClient:
    """Makes the requests for one namespace's Leases.

    A write that is given a `version` raises `Conflict` if the Lease has changed since that resource version.
    """

    def __init__(self, cluster: Cluster, namespace: str) -> None:
        self._cluster = cluster
        self._path = leases_path(namespace)

    def now(self) -> datetime:
        """Returns the time by the API server's clock."""
        return self._cluster.now()

    async def get(self, name: str) -> Document:
        return await self._cluster.get(f"{self._path}/{name}")

    async def get_or_create(self, name: str) -> Document:
        with contextlib.suppress(NotFound):
            return await self.get(name)
        with contextlib.suppress(AlreadyExists):
            return await self.create(name, {})
        return await self.get(name)

    async def annotate(self, name: str, changes_for: Callable[[Document], Mapping[str, str | None]]) -> Document:
        """Changes annotations atomically, and returns the Lease. After a conflict it calls `changes_for` again."""

        async def attempt() -> Document:
            lease = await self.get_or_create(name)
            changes = {"metadata": {"annotations": changes_for(lease)}}
            if not changes["metadata"]["annotations"]:
                return lease
            return await self.patch(name, changes, lease["metadata"]["resourceVersion"])

        return await retry_on_conflict(attempt, attempts=_ATTEMPTS)

    async def with_label(self, label: str) -> dict[str, Document]:
        """Returns the Leases that have the label, by name."""
        listed = await self._cluster.get(self._path, {"labelSelector": label})
        return {lease["metadata"]["name"]: lease for lease in listed["items"]}

    async def create(self, name: str, content: Document) -> Document:
        metadata = content.get("metadata", {}) | {"name": name}
        return await self._cluster.request("POST", self._path, content | {"metadata": metadata})

    async def patch(self, name: str, changes: Document, version: str = "") -> Document:
        if version:
            changes = changes | {"metadata": changes.get("metadata", {}) | {"resourceVersion": version}}
        return await self._cluster.patch(f"{self._path}/{name}", changes)

    async def release(self, name: str, version: str = "") -> None:
        await self.patch(name, {"spec": {"holderIdentity": None}}, version)

    def spec_for(self, holder: str, seconds: int) -> Document:
        """Returns the spec that acquires or renews a Lease for that long, by the API server's clock."""
        return {"holderIdentity": holder, "leaseDurationSeconds": seconds, "renewTime": lease_time(self.now())}
