"""Tells whether the node must take no pods, because repair is draining a DRA claim that new pods could join.

The scheduler binds any pod that names an allocated claim to that claim's node, and the kubelet asks no driver about
it. So a Deployment's replacement pods would keep the claim, and its faulty GPU, in use for ever. Only the Node's taint
stops them. Once the claim's last pod is gone, Kubernetes frees it, and they get another device.
"""

from collections.abc import Callable, Iterable
from typing import NamedTuple

from deviceapi.errors import ApiError, NotFound
from deviceapi.internal.cluster.resource_claims import allocation_results, get_claim
from deviceapi.v1alpha1 import Allocation, Gpu
from deviceapi_agent._sources.cluster_caches import ClusterCaches

LINGER_SECONDS = 60.0
"""How long a claim keeps the node closed after its drain has last made progress, unless it is freed sooner."""
_POLL_SECONDS = 0.5
_REQUEST_SECONDS = 5.0


class _ClaimedDevice(NamedTuple):
    claim: str
    device: str


class SharedClaims:
    """Follows each such claim from just before its first eviction until both the cluster and the kubelet have freed it.

    Either can come first. While the claim is allocated, a pod that joins it is bound to the faulty GPU. While it is
    prepared, the kubelet gives such a pod the faulty GPU even if the claim has been allocated another.
    """

    def __init__(self, caches: ClusterCaches) -> None:
        self._cluster = caches.cluster
        self._node = caches.name
        self._deadlines: dict[_ClaimedDevice, float] = {}
        self._next_poll = 0.0
        self.on_drain: Callable[[], None] = lambda: None

    def note_progress(self, shared: Iterable[Allocation]) -> None:
        """Call it while the claims' pod is about to be evicted or is ending, and not while its eviction is refused."""
        was_idle = not self._deadlines
        deadline = self._cluster.clock.monotonic() + LINGER_SECONDS
        self._deadlines |= {_ClaimedDevice(held.claim, held.device_id): deadline for held in shared}
        if was_idle and self._deadlines:
            self.on_drain()

    async def is_one_being_drained(self, list_gpus: Callable[[], Iterable[Gpu]]) -> bool:
        if not self._deadlines:  # Before the first drain, the GPUs' informer may not have synced.
            return False
        holders = (held for gpu in list_gpus() for held in gpu.status.allocations)
        prepared = {_ClaimedDevice(held.claim, held.device_id) for held in holders}
        now = self._cluster.clock.monotonic()
        may_ask = now >= self._next_poll  # Every change of a GPU brings a call, and most must cost no request.
        if may_ask:
            self._next_poll = now + _POLL_SECONDS
        for claimed, deadline in list(self._deadlines.items()):
            if now >= deadline or (may_ask and claimed not in prepared and not await self._is_allocated(claimed)):
                del self._deadlines[claimed]
        return bool(self._deadlines)

    async def _is_allocated(self, claimed: _ClaimedDevice) -> bool:
        """The agent shares the server's service account, which may read claims in DRA mode."""
        namespace, _, name = claimed.claim.partition("/")
        try:
            results = allocation_results(await get_claim(self._cluster, namespace, name, timeout=_REQUEST_SECONDS))
        except ApiError as error:
            return not isinstance(error, NotFound)
        return any(
            f"{each.driver}/{each.device}" == claimed.device and each.pool.partition("/")[0] == self._node
            for each in results
        )
