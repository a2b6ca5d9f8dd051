"""The fleet's brake: one Lease, in which every node counts its repairs and failures, and which stops them all."""

import contextlib
import json
import logging

from deviceapi.errors import AlreadyExists, Conflict, NotFound
from deviceapi.internal.cluster.connection import Document
from deviceapi.internal.fleet.mirrors import leases_path
from deviceapi.internal.fleet.repairs import BRAKE, FAILURES, REPAIRS, TRIPPED, counted_in, stops_of
from deviceapi_agent._repair.policy import Policy
from deviceapi_agent._sources.cluster_caches import ClusterCaches
from deviceapi_agent._sources.reflector import JsonReflector

log = logging.getLogger("device-agent")

_TRIES = 5


class Brake:
    """A node can trip it, and only a person can release it."""

    def __init__(self, caches: ClusterCaches, follower: JsonReflector, policy: Policy) -> None:
        self._cluster = caches.cluster
        self._node = caches.name
        self._leases = leases_path(caches.namespace)
        self._follower = follower
        self._limits = {REPAIRS: policy.max_repairs_per_hour, FAILURES: policy.max_failures_per_hour}

    @property
    def is_followed(self) -> bool:
        return self._follower.connected

    @property
    def is_missing(self) -> bool:
        return self.is_followed and not self._lease

    @property
    def stops(self) -> dict[str, str]:
        """As last heard."""
        return stops_of(self._lease)

    @property
    def has_repairs_to_spare(self) -> bool:
        return self._has_to_spare(self._lease)

    async def read(self) -> Document:
        with contextlib.suppress(NotFound):
            return self._follower.take(await self._cluster.get(f"{self._leases}/{BRAKE}"))
        with contextlib.suppress(AlreadyExists):
            await self._cluster.request("POST", self._leases, {"metadata": {"name": BRAKE}})
        return self._follower.take(await self._cluster.get(f"{self._leases}/{BRAKE}"))

    async def count(self, annotation: str, name: str, *, only_if_spare: bool = False, tries: int = _TRIES) -> bool:
        """Once for each name. One that passes the rate trips the brake instead. False if there was none to spare."""
        lease = await self.read()
        if stops_of(lease):
            return True
        if only_if_spare and not self._has_to_spare(lease):
            return False
        changes = self._with_one_more(lease, annotation, name)
        metadata = {"resourceVersion": lease["metadata"]["resourceVersion"], "annotations": changes}
        try:
            self._follower.take(await self._cluster.patch(f"{self._leases}/{BRAKE}", {"metadata": metadata}))
        except Conflict:
            if tries == 1:
                raise
            return await self.count(annotation, name, only_if_spare=only_if_spare, tries=tries - 1)
        if TRIPPED in changes:
            log.error("Stopped all repair in the fleet: %s", changes[TRIPPED])
        return True

    def _has_to_spare(self, lease: Document) -> bool:
        """Warnings use only half of the rate, so that they never keep a fault waiting."""
        try:
            return 2 * len(counted_in(lease, REPAIRS, self._cluster.now())) < self._limits[REPAIRS]
        except ValueError:
            return False

    def _with_one_more(self, lease: Document, annotation: str, name: str) -> dict[str, str | None]:
        now = self._cluster.now()
        limit = self._limits[annotation]
        try:
            counted = {name: now.timestamp()} | counted_in(lease, annotation, now)
            if len(counted) <= limit:
                return {annotation: json.dumps(counted)}
            nodes = sorted({each.partition("/")[0] for each in counted})
            why = f"more than {limit} {annotation.rpartition('/')[2]} in an hour, on {', '.join(nodes[:10])}"
        except ValueError as error:
            why = str(error)
        # The counts go, so that a resume begins afresh.
        return {TRIPPED: f"{why} ({now:%Y-%m-%d %H:%M} UTC)", REPAIRS: None, FAILURES: None}

    @property
    def _lease(self) -> Document:
        return self._follower.objects.get(BRAKE, {})
