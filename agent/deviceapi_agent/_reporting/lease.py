"""The Lease, which says that this node's mirrors can be believed."""

import contextlib
import math

from deviceapi.clock import Clock
from deviceapi.errors import NotFound
from deviceapi.internal.cluster.connection import Document
from deviceapi.internal.cluster.reflector import version_of
from deviceapi.internal.fleet.mirrors import (
    LEASE_PREFIX,
    LEASE_SECONDS,
    NODE_LABEL,
    RENEWAL_SECONDS,
    label_value,
    leases_path,
)
from deviceapi.internal.fleet.repairs import MODE_LABEL
from deviceapi_agent._repair.policy import Mode
from deviceapi_agent._reporting.documents import owned_by
from deviceapi_agent._reporting.mirror import Mirror
from deviceapi_agent._sources.cluster_caches import ClusterCaches
from deviceapi_agent._sources.local_informers import LOOK_SECONDS
from deviceapi_client import ObjectKey, Result


class Lease:
    """It is renewed only while the mirror keeps up, so an agent that runs but may not write is a silent one."""

    def __init__(self, caches: ClusterCaches, mirror: Mirror, clock: Clock, repair: Mode) -> None:
        self._labels = {NODE_LABEL: label_value(caches.name), MODE_LABEL: repair.value}
        self._caches = caches
        self._mirror = mirror
        self._clock = clock
        self._name = LEASE_PREFIX + caches.name
        self._path = f"{leases_path(caches.namespace)}/{self._name}"
        self._due = -math.inf
        self._version = 0
        self._owners = list[Document]()

    async def __call__(self, _: ObjectKey) -> Result:
        if not (self._mirror.is_current and (node := self._caches.node())):
            return Result(requeue_after=LOOK_SECONDS / 5)
        if self._clock.monotonic() >= self._due or owned_by(node) != self._owners:
            await self._renew(owned_by(node))
        return Result(requeue_after=self._due - self._clock.monotonic())

    async def give_up(self) -> None:
        with contextlib.suppress(NotFound):
            await self._caches.cluster.patch(self._path, {"spec": {"holderIdentity": None}})

    async def _renew(self, owners: list[Document]) -> None:
        cluster = self._caches.cluster
        node = self._caches.name
        metadata = {"name": self._name, "labels": self._labels, "ownerReferences": owners}
        now = f"{cluster.now():%Y-%m-%dT%H:%M:%S.%fZ}"
        spec = {"holderIdentity": node, "leaseDurationSeconds": LEASE_SECONDS, "renewTime": now}
        lease = {"metadata": metadata, "spec": spec}
        try:
            written = await cluster.patch(self._path, lease)
        except NotFound:
            written = await cluster.request("POST", leases_path(self._caches.namespace), lease)
        # A cluster that was restored from a backup answers a watch from its lost future with silence.
        if version_of(written) < self._version:
            for follower in self._caches.followers:
                follower.list_again()
        self._due = self._clock.monotonic() + RENEWAL_SECONDS
        self._version = version_of(written)
        self._owners = owners
