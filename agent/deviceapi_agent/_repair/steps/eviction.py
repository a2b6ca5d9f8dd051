"""Evicts the pods that hold a faulty device for a repair, but never a new pod that has taken a holder's name."""

import contextlib
from collections.abc import Awaitable, Callable, Iterable, Sequence
from datetime import datetime

import cachetools

from deviceapi.errors import ApiError
from deviceapi.internal.cluster.connection import Document
from deviceapi.internal.cluster.evictions import STATIC_POD, evict_pod, find_pod, list_pods, opt_out_of
from deviceapi.v1alpha1 import Allocation, Gpu
from deviceapi_agent._repair.obstacles import Obstacle, Remover
from deviceapi_agent._repair.shared_claims import SharedClaims
from deviceapi_agent._sources.cluster_caches import ClusterCaches
from deviceapi_agent._sources.taints import taint_value, takes_no_pods

CONFIRMATION_SECONDS = 5.0
"""How long a pod must stay listed as a holder before it is evicted.

A shared claim's holder has no uid, and the clocks that tell it from a new pod of its name may differ. The server polls
the kubelet every 2 s, so such a pod, on another GPU, does not stay listed for this GPU that long.
"""
_MOST_OBSTACLES_SHOWN = 4


class PodEvictor:
    """Evicts a GPU's holders, with respect for opt-outs, static pods and disruption budgets."""

    def __init__(self, caches: ClusterCaches, shared_claims: SharedClaims) -> None:
        self._shared_claims = shared_claims
        self._cluster = caches.cluster
        self._caches = caches
        self._first_seen: cachetools.LRUCache[tuple[str, str], float] = cachetools.LRUCache(4096)
        self._first_evictions: cachetools.LRUCache[object, datetime] = cachetools.LRUCache(4096)
        """When a claim's first pod was evicted, by the GPU, the number of its repair, and the claim."""

    async def evict(
        self,
        gpu: Gpu,
        victims: Sequence[Allocation],
        before_eviction: Callable[[], Awaitable[None]],
        on_eviction: Callable[[Document], Awaitable[None]],
        *,
        repair_number: int,
        ignore_overdue_pods: bool,
    ) -> Obstacle | None:
        """Requests each victim's eviction once, and returns what is still in the way.

        `ignore_overdue_pods` ignores the pods that have outlived their grace period.
        """
        try:
            pods = await list_pods(self._cluster, self._caches.name)
        except ApiError as error:
            return Obstacle(f"its pods cannot be listed: {error}")
        obstacles = []
        for pod, held in _group_by_pod(victims, pods):
            if pod is None:
                holder = f"{held[0].namespace}/{held[0].pod}" if held[0].pod else "a pod"
                obstacles.append(Obstacle(f"the kubelet still lists {holder}"))
            elif not (ignore_overdue_pods and self._is_overdue(pod)):
                text, remover = await self._evict(gpu, repair_number, pod, held, before_eviction, on_eviction)
                obstacles.append(Obstacle(f"{pod['namespace']}/{pod['name']} {text}", remover))
        return _combined(obstacles) if obstacles else None

    def _is_node_closed(self) -> bool:
        node = self._caches.node()
        return node is not None and bool(taint_value(node) or takes_no_pods(node))

    def _is_overdue(self, pod: Document) -> bool:
        return "deletionTimestamp" in pod and datetime.fromisoformat(pod["deletionTimestamp"]) < self._cluster.now()

    async def _evict(
        self,
        gpu: Gpu,
        repair_number: int,
        pod: Document,
        held: Sequence[Allocation],
        before_eviction: Callable[[], Awaitable[None]],
        on_eviction: Callable[[Document], Awaitable[None]],
    ) -> Obstacle:
        shared = [each for each in held if each.is_claim_shared]
        if "deletionTimestamp" in pod:
            self._shared_claims.note_progress(shared)
            return Obstacle("has not ended yet", Remover.REBOOT if self._is_overdue(pod) else Remover.TIME)
        if STATIC_POD in pod.get("annotations", {}):
            return Obstacle("is a static pod, which no eviction ends", Remover.PERSON)
        # A pod can still join a claim if it tolerates the Node's taint, or once a stalled drain has lifted that.
        # Evicting such replacements would never end.
        drain_keys = {each.claim: (gpu.spec.uuid, repair_number, each.claim) for each in held if each.claim}
        for claim, drain_key in drain_keys.items():
            first_eviction = self._first_evictions.get(drain_key)
            if first_eviction and datetime.fromisoformat(pod["creationTimestamp"]) >= first_eviction:
                advice = "end all of its pods at once"
                return Obstacle(f"has joined the claim {claim} during the drain; {advice}", Remover.PERSON)
        now = self._cluster.clock.monotonic()
        try:
            if opt_out := await opt_out_of(self._cluster, pod):
                return Obstacle(opt_out, Remover.PERSON)
            if now - self._first_seen.setdefault((gpu.spec.uuid, pod["uid"]), now) < CONFIRMATION_SECONDS:
                return Obstacle("is about to be evicted")
            # A dry run comes first, so that an eviction which a disruption budget refuses is not counted.
            if not await evict_pod(self._cluster, pod, dry_run=True):
                return Obstacle("has just gone")
            self._shared_claims.note_progress(shared)
            if shared and not self._is_node_closed():
                return Obstacle(f"is evicted once the Node's taint keeps new pods out of the claim {shared[0].claim}")
            await before_eviction()
            if not await evict_pod(self._cluster, pod):
                return Obstacle("has just gone")
        except ApiError as error:
            return Obstacle(f"cannot be evicted: {error}")
        for drain_key in drain_keys.values():
            self._first_evictions.setdefault(drain_key, self._cluster.now().replace(microsecond=0))
        with contextlib.suppress(ApiError):  # If the node's history cannot record the eviction, the log still has it.
            await on_eviction(pod)
        return Obstacle("has not ended yet")


def _group_by_pod(
    victims: Sequence[Allocation], pods: Sequence[Document]
) -> Iterable[tuple[Document | None, list[Allocation]]]:
    """Returns each holding pod, or None if it is gone, with its allocations.

    A shared claim's allocation has no uid and the others may, so only the pod itself shows that they belong together.
    """
    groups: dict[object, tuple[Document | None, list[Allocation]]] = {}
    for held in victims:
        pod = find_pod(pods, held)
        key = pod["uid"] if pod else (held.namespace, held.pod, held.pod_uid)
        groups.setdefault(key, (pod, []))[1].append(held)
    return groups.values()


def _combined(obstacles: list[Obstacle]) -> Obstacle:
    texts = [obstacle.text for obstacle in obstacles[:_MOST_OBSTACLES_SHOWN]]
    if len(obstacles) > len(texts):
        texts.append(f"and {len(obstacles) - len(texts)} more")
    removers = {obstacle.remover for obstacle in obstacles}
    return Obstacle("; ".join(texts), removers.pop() if len(removers) == 1 else Remover.TIME)
