"""Finds the pods that hold a GPU, and evicts them. Importing this does not need the `kubernetes` extra.

A pod is represented by its `metadata`, which is all that an eviction needs.
"""

from __future__ import annotations

from collections.abc import Iterable
from datetime import datetime
from typing import TYPE_CHECKING

from deviceapi.errors import Conflict, NotFound
from deviceapi.v1alpha1 import Allocation

if TYPE_CHECKING:
    from deviceapi.internal.cluster.connection import Cluster, Document

OPT_OUT = "device.nvidia.com/evict"
"""A pod or a namespace opts out of eviction by setting this label or annotation to false."""
STATIC_POD = "kubernetes.io/config.mirror"
"""This annotation marks the cluster's copy of a static pod, and holds the uid by which the kubelet knows that pod."""
_OWN_NODE = "device.nvidia.com/own-node"
"""This label of an Eviction has an admission policy look up the pod's node. An agent's eviction must have it."""


async def list_pods(cluster: Cluster, node: str = "") -> list[Document]:
    """Returns the pods of one node, or of all nodes."""
    query = {"fieldSelector": f"spec.nodeName={node}"} if node else {}
    return [pod["metadata"] async for page in cluster.pages("/api/v1/pods", query) for pod in page["items"]]


def is_holder(pod: Document, held: Allocation) -> bool:
    """Returns whether this is the pod that an allocation refers to, and not one that has taken its name.

    Without a uid, the proof is that the pod already existed when the kubelet last confirmed the name.
    """
    if held.pod_uid:
        return held.pod_uid in (pod["uid"], pod.get("annotations", {}).get(STATIC_POD))
    if (pod["namespace"], pod["name"]) != (held.namespace, held.pod) or held.confirmed_time is None:
        return False
    return datetime.fromisoformat(pod["creationTimestamp"]) <= held.confirmed_time


def find_pod(pods: Iterable[Document], held: Allocation) -> Document | None:
    return next((pod for pod in pods if is_holder(pod, held)), None)


async def opt_out_of(cluster: Cluster, pod: Document) -> str:
    """Says how the pod has opted out of eviction, to follow its name. Returns an empty string if it has not."""
    if _has_opted_out(pod):
        return f"has opted out, with {OPT_OUT}"
    try:
        namespace = await cluster.get(f"/api/v1/namespaces/{pod['namespace']}")
    except NotFound:  # The pod has gone with it, as its eviction will tell.
        return ""
    return f"is in a namespace that has opted out, with {OPT_OUT}" if _has_opted_out(namespace["metadata"]) else ""


def _has_opted_out(metadata: Document) -> bool:
    values = (metadata.get(part, {}).get(OPT_OUT) for part in ("labels", "annotations"))
    # Any value but true opts out, since whoever wrote False, no or never did not mean yes.
    return any(value is not None and value.strip().lower() != "true" for value in values)


async def evict_pod(cluster: Cluster, pod: Document, *, dry_run: bool = False) -> bool:
    """Requests the eviction of a pod of the agent's own node. Returns False if it is gone, or another has its name.

    Raises `FailedPrecondition` if a disruption budget forbids the eviction for now, and `Forbidden` if the pod of
    that name is on another node.
    """
    return await _evict(cluster, pod, {_OWN_NODE: "true"}, dry_run)


async def evict_pod_of_any_node(cluster: Cluster, pod: Document, *, dry_run: bool = False) -> bool:
    """As `evict_pod`, for programs that no policy confines. It skips the look-up, which is slow among many pods."""
    return await _evict(cluster, pod, {}, dry_run)


async def _evict(cluster: Cluster, pod: Document, labels: dict[str, str], dry_run: bool) -> bool:
    eviction = {
        "apiVersion": "policy/v1",
        "kind": "Eviction",
        "metadata": {"name": pod["name"], "labels": labels},
        "deleteOptions": {"preconditions": {"uid": pod["uid"]}},
    }
    path = f"/api/v1/namespaces/{pod['namespace']}/pods/{pod['name']}/eviction"
    try:
        await cluster.request("POST", path, eviction, query={"dryRun": "All"} if dry_run else None)
    except (Conflict, NotFound):
        return False
    return True
