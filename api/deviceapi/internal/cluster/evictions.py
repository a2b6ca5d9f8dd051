"""Finds the pods that hold a GPU, and evicts them. It needs the `kubernetes` extra.

A pod is represented by its `metadata`, which is all that an eviction needs.
"""

from collections.abc import Iterable

from deviceapi.errors import Conflict, NotFound
from deviceapi.internal.cluster.connection import Cluster, Document


async def list_pods(cluster: Cluster, node: str = "") -> list[Document]:
    """Returns the pods of one node, or of all nodes."""
    query = {"fieldSelector": f"spec.nodeName={node}"} if node else {}
    return [pod["metadata"] async for page in cluster.pages("/api/v1/pods", query) for pod in page["items"]]


def find_pod(pods: Iterable[Document], namespace: str, name: str, uid: str) -> Document | None:
    """Returns the pod that an allocation refers to: by its uid if the allocation has one, and otherwise by its name.

    The uid may be all that is known of a pod whose init container holds the GPU.
    """
    if uid:
        return next((pod for pod in pods if pod["uid"] == uid), None)
    return next((pod for pod in pods if pod["namespace"] == namespace and pod["name"] == name), None)


async def evict_pod(cluster: Cluster, pod: Document) -> bool:
    """Requests the pod's eviction. Returns False if the pod is gone, or another pod has taken its name.

    Raises `FailedPrecondition` if a disruption budget forbids the eviction for now.
    """
    eviction = {
        "apiVersion": "policy/v1",
        "kind": "Eviction",
        "metadata": {"name": pod["name"]},
        "deleteOptions": {"preconditions": {"uid": pod["uid"]}},
    }
    try:
        await cluster.request("POST", f"/api/v1/namespaces/{pod['namespace']}/pods/{pod['name']}/eviction", eviction)
    except (Conflict, NotFound):
        return False
    return True
