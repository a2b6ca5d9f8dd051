"""Renews the agent's Lease, which tells clients that this node's mirrors are up to date."""

import contextlib
import math
from collections.abc import Callable

from deviceapi.clock import Clock
from deviceapi.errors import NotFound
from deviceapi.internal.cluster.connection import Document
from deviceapi.internal.cluster.leases import LeaseClient
from deviceapi.internal.cluster.reflector import version_of
from deviceapi.internal.fleet.mirrors import (
    CURRENT_KINDS,
    LEASE_PREFIX,
    LEASE_SECONDS,
    NODE_LABEL,
    RENEWAL_SECONDS,
    label_value,
)
from deviceapi.internal.fleet.repairs import MODE_LABEL
from deviceapi_agent._repair.policy import Mode
from deviceapi_agent._reporting.documents import owned_by
from deviceapi_agent._reporting.gpu_mirrors import GpuMirrors
from deviceapi_agent._sources.cluster_caches import ClusterCaches
from deviceapi_agent._sources.local_informers import POLL_SECONDS
from deviceapi_client import ObjectKey, Result


class Lease:
    """The reconciler that renews the Lease.

    It renews only while the mirrors are in sync. So an agent that runs, but cannot write them, counts as silent.
    Any other kind counts only for itself: the Lease lists those whose mirrors are in sync.
    """

    def __init__(
        self,
        caches: ClusterCaches,
        mirror: GpuMirrors,
        current_kinds: Callable[[], list[str] | None],
        clock: Clock,
        repair: Mode,
    ) -> None:
        self._labels = {NODE_LABEL: label_value(caches.name), MODE_LABEL: repair.value}
        self._caches = caches
        self._mirror = mirror
        self._current_kinds = current_kinds
        self._clock = clock
        self._name = LEASE_PREFIX + caches.name
        self._leases = LeaseClient(caches.cluster, caches.namespace)
        self._renew_at = -math.inf
        self._version = 0
        self._owners = list[Document]()
        self._kinds = list[str]()

    async def __call__(self, _: ObjectKey) -> Result:
        node = self._caches.node()
        kinds = self._current_kinds()
        if node is None or kinds is None or not self._mirror.is_current:
            return Result(requeue_after=POLL_SECONDS / 5)
        if self._clock.monotonic() >= self._renew_at or (owned_by(node), kinds) != (self._owners, self._kinds):
            await self._renew(owned_by(node), kinds)
        return Result(requeue_after=self._renew_at - self._clock.monotonic())

    async def give_up(self) -> None:
        with contextlib.suppress(NotFound):
            await self._leases.release(self._name)
            if self._kinds:  # The next agent may be of a version that would leave the list as it is.
                await self._leases.patch(self._name, {"metadata": {"annotations": {CURRENT_KINDS: ""}}})

    async def _renew(self, owners: list[Document], kinds: list[str]) -> None:
        annotations = {CURRENT_KINDS: ",".join(kinds)}
        lease = {
            "metadata": {"labels": self._labels, "annotations": annotations, "ownerReferences": owners},
            "spec": self._leases.spec_for(self._caches.name, LEASE_SECONDS),
        }
        try:
            written = await self._leases.patch(self._name, lease)
        except NotFound:
            written = await self._leases.create(self._name, lease)
        # A version that goes back means that the cluster was restored from a backup. Its watches then stay silent.
        if version_of(written) < self._version:
            for reflector in self._caches.reflectors:
                reflector.list_again()
        self._renew_at = self._clock.monotonic() + RENEWAL_SECONDS
        self._version = version_of(written)
        self._owners = owners
        self._kinds = kinds
