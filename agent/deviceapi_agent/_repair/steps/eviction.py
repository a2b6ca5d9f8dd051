"""Evicts the pods that hold a faulty device, and no namesake of theirs."""

import contextlib
from collections.abc import Awaitable, Callable, Sequence
from datetime import datetime
from typing import NamedTuple

import cachetools

from deviceapi.errors import ApiError, Conflict, NotFound
from deviceapi.internal.cluster.connection import Document
from deviceapi.v1alpha1 import Allocation, Gpu
from deviceapi_agent._repair.ledger import ledger_of
from deviceapi_agent._sources.cluster_caches import ClusterCaches

OPT_OUT = "device.nvidia.com/evict"
"""As a label or an annotation, of a pod or a namespace, with the value false."""
CONFIRMATION_SECONDS = 5.0
"""The kubelet names pods without their uid, and the server asks it every 2 s. A pod that has taken a holder's name, on
another GPU, is not listed for this one for so long."""
_STATIC_POD = "kubernetes.io/config.mirror"


class Obstacle(NamedTuple):
    text: str
    is_lasting: bool = False
    """No eviction will end it."""


class Drain:
    def __init__(self, caches: ClusterCaches) -> None:
        self._cluster = caches.cluster
        self._node = caches.name
        self._first_seen: cachetools.LRUCache[tuple[str, str], float] = cachetools.LRUCache(4096)
        self._first_evictions: cachetools.LRUCache[object, datetime] = cachetools.LRUCache(4096)
        """By a GPU, the number of its repair, and a claim."""

    async def evict(
        self,
        gpu: Gpu,
        victims: Sequence[Allocation],
        on_eviction: Callable[[Document], Awaitable[None]],
        *,
        passes_over_the_hung: bool,
    ) -> Obstacle | None:
        """Asks once for each, and returns what is still in the way. A hung pod is one that outlives its grace."""
        try:
            pods = (await self._cluster.get("/api/v1/pods", {"fieldSelector": f"spec.nodeName={self._node}"}))["items"]
        except ApiError as error:
            return Obstacle(f"its pods cannot be listed: {error}")
        obstacles = []
        claims = {(held.namespace, held.pod, held.pod_uid): held.claim for held in victims}
        for (namespace, name, uid), claim in claims.items():
            found = (each["metadata"] for each in pods)
            pod = next((each for each in found if _is_it(each, namespace, name, uid)), None)
            if pod is None:
                obstacles.append(Obstacle(f"the kubelet still lists {f'{namespace}/{name}' if name else 'a pod'}"))
            elif not (passes_over_the_hung and self._is_overdue(pod)):
                text, is_lasting = await self._evict(gpu, pod, claim, on_eviction)
                obstacles.append(Obstacle(f"{pod['namespace']}/{pod['name']} {text}", is_lasting))
        texts = [each.text for each in obstacles[:4]] + ([f"and {len(obstacles) - 4} more"] if obstacles[4:] else [])
        return Obstacle("; ".join(texts), all(each.is_lasting for each in obstacles)) if obstacles else None

    def _is_overdue(self, pod: Document) -> bool:
        return "deletionTimestamp" in pod and datetime.fromisoformat(pod["deletionTimestamp"]) < self._cluster.now()

    async def _evict(
        self, gpu: Gpu, pod: Document, claim: str, on_eviction: Callable[[Document], Awaitable[None]]
    ) -> Obstacle:
        if "deletionTimestamp" in pod:
            return Obstacle("has not ended yet")
        if _STATIC_POD in pod.get("annotations", {}):
            return Obstacle("is a static pod, which no eviction ends", is_lasting=True)
        if _has_opted_out(pod):
            return Obstacle(f"has opted out, with {OPT_OUT}", is_lasting=True)
        # Nothing keeps a new pod off a claim that is in use, so evicting replacements would never end.
        drain = gpu.spec.uuid, ledger_of(gpu).number, claim
        began = self._first_evictions.get(drain)
        if began and datetime.fromisoformat(pod["creationTimestamp"]) >= began:
            return Obstacle(f"has joined the claim {claim} during the drain; end all of its pods at once", True)
        namespace = f"/api/v1/namespaces/{pod['namespace']}"
        now = self._cluster.clock.monotonic()
        eviction = {
            "apiVersion": "policy/v1",
            "kind": "Eviction",
            "metadata": {"name": pod["name"]},
            "deleteOptions": {"preconditions": {"uid": pod["uid"]}},
        }
        try:
            if _has_opted_out((await self._cluster.get(namespace))["metadata"]):
                return Obstacle(f"is in a namespace that has opted out, with {OPT_OUT}", is_lasting=True)
            if now - self._first_seen.setdefault((gpu.spec.uuid, pod["uid"]), now) < CONFIRMATION_SECONDS:
                return Obstacle("is about to be evicted")
            await self._cluster.request("POST", f"{namespace}/pods/{pod['name']}/eviction", eviction)
        except (Conflict, NotFound):
            return Obstacle("has just gone")
        except ApiError as error:
            return Obstacle(f"cannot be evicted: {error}")
        if claim:
            self._first_evictions.setdefault(drain, self._cluster.now().replace(microsecond=0))
        with contextlib.suppress(ApiError):  # The log has it, if the node's history cannot.
            await on_eviction(pod)
        return Obstacle("has not ended yet")


def _is_it(pod: Document, namespace: str, name: str, uid: str) -> bool:
    return bool(pod["uid"] == uid if uid else (pod["namespace"], pod["name"]) == (namespace, name))


def _has_opted_out(metadata: Document) -> bool:
    values = (metadata.get(part, {}).get(OPT_OUT) for part in ("labels", "annotations"))
    # Whoever wrote False, no or never did not mean yes.
    return any(value is not None and value.strip().lower() != "true" for value in values)
