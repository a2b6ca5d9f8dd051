"""Tells whether the node must take no pods, because repair is draining a DRA claim that new pods could join.

The scheduler binds any pod that names an allocated claim to that claim's node, and the kubelet asks no driver about
it. So a Deployment's replacement pods would keep the claim, and its faulty GPU, in use for ever. Only the Node's taint
stops them. Once the claim's last pod is gone, Kubernetes frees it, and they get another device.
"""

from collections.abc import Iterable
from typing import NamedTuple

from deviceapi.errors import ApiError, NotFound
from deviceapi.internal.cluster.connection import Cluster
from deviceapi.internal.fleet.mirror_fields import repair_step_of
from deviceapi.internal.fleet.needs import need_of
from deviceapi.internal.fleet.repairs import DRAINING
from deviceapi.v1alpha1 import Gpu
from deviceapi_agent._repair.steps.eviction import is_claim_shared

DEALLOCATION_SECONDS = 60.0
"""How long Kubernetes is given to free a claim after its last pod has ended."""
_POLL_SECONDS = 0.5
_REQUEST_SECONDS = 5.0


class _ClaimedDevice(NamedTuple):
    claim: str
    device: str


class SharedClaims:
    """Follows each such claim from the start of its drain until Kubernetes has taken the device from it.

    A pod that joined it between the kubelet's Unprepare and that moment would be bound to a GPU that is out of service.
    """

    def __init__(self, cluster: Cluster, node: str) -> None:
        self._cluster = cluster
        self._node = node
        self._last_drained: dict[_ClaimedDevice, float] = {}
        self._next_poll = 0.0

    async def is_one_being_drained(self, gpus: Iterable[Gpu]) -> bool:
        now = self._cluster.clock.monotonic()
        held = set[_ClaimedDevice]()
        drained = set[_ClaimedDevice]()
        for gpu in gpus:
            held |= {_ClaimedDevice(each.claim, each.device_id) for each in gpu.status.allocations}
            if repair_step_of(gpu) == DRAINING and (need := need_of(gpu)):
                victims = filter(is_claim_shared, need.victims(gpu))
                drained |= {_ClaimedDevice(each.claim, each.device_id) for each in victims}
        self._last_drained |= dict.fromkeys(drained, now)
        may_ask = now >= self._next_poll  # Every change of a GPU brings a call, and most must cost no request.
        if may_ask:
            self._next_poll = now + _POLL_SECONDS
        for claimed in self._last_drained.keys() - drained:
            # A claim that is still held has had its drain paused, or has outlasted it.
            is_over = claimed in held or now - self._last_drained[claimed] >= DEALLOCATION_SECONDS
            if is_over or (may_ask and not await self._is_allocated(claimed)):
                del self._last_drained[claimed]
        return bool(self._last_drained)

    async def _is_allocated(self, claimed: _ClaimedDevice) -> bool:
        """The agent shares the server's service account, which may read claims in DRA mode."""
        namespace, _, name = claimed.claim.partition("/")
        path = f"/apis/resource.k8s.io/v1/namespaces/{namespace}/resourceclaims/{name}"
        try:
            claim = await self._cluster.get(path, timeout=_REQUEST_SECONDS)
        except ApiError as error:
            return not isinstance(error, NotFound)
        results = claim.get("status", {}).get("allocation", {}).get("devices", {}).get("results", ())
        return any(
            f"{each['driver']}/{each['device']}" == claimed.device and each["pool"].partition("/")[0] == self._node
            for each in results
        )
