"""Tells which of a node's pods a pause would stop, by the node labels that each depends on."""

from typing import NamedTuple, Self

from deviceapi.internal.cluster.connection import Cluster, Document

_OWN_CONTAINERS = frozenset({"device-agent", "nvidia-device-plugin"})


class PlacedPod(NamedTuple):
    """A pod, with the keys of the node labels that its node selector and required node affinity name."""

    name: str
    uid: str
    node_labels: frozenset[str]
    is_ours: bool
    """Whether it runs the agent or the server, which a reset needs."""

    @classmethod
    def of(cls, pod: Document) -> Self:
        metadata = pod["metadata"]
        spec = pod["spec"]
        affinity = spec.get("affinity", {}).get("nodeAffinity", {})
        terms = affinity.get("requiredDuringSchedulingIgnoredDuringExecution", {}).get("nodeSelectorTerms", ())
        keys = {expression["key"] for term in terms for expression in term.get("matchExpressions", ())}
        return cls(
            name=f"{metadata['namespace']}/{metadata['name']}",
            uid=metadata["uid"],
            node_labels=frozenset(keys.union(spec.get("nodeSelector", ()))),
            is_ours=any(container["name"] in _OWN_CONTAINERS for container in spec.get("containers", ())),
        )


async def pods_on(cluster: Cluster, node: str) -> list[PlacedPod]:
    """Returns the node's pods that have not ended, including those that are stopping."""
    query = {"fieldSelector": f"spec.nodeName={node},status.phase!=Succeeded,status.phase!=Failed"}
    return [PlacedPod.of(pod) async for page in cluster.pages("/api/v1/pods", query) for pod in page["items"]]
