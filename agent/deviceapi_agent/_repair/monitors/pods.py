"""Tells which of a node's pods a pause would stop, by the node labels that each depends on."""

from typing import NamedTuple, Self

from deviceapi.internal.cluster.connection import Cluster, Document
from deviceapi_agent._commands.reset import Process

_OWN_CONTAINERS = frozenset({"device-agent", "nvidia-device-plugin"})


class PlacedPod(NamedTuple):
    """A pod, with the keys of the node labels that its node selector and required node affinity name."""

    name: str
    ids: tuple[str, ...]
    """Its uid and its containers' ids. Which of them a cgroup is named after depends on the kubelet's settings."""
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
        statuses = pod.get("status", {}).get("containerStatuses", ())
        containers = (status.get("containerID", "").rpartition("/")[2] for status in statuses)
        return cls(
            name=f"{metadata['namespace']}/{metadata['name']}",
            ids=(metadata["uid"], *filter(None, containers)),
            node_labels=frozenset(keys.union(spec.get("nodeSelector", ()))),
            is_ours=any(container["name"] in _OWN_CONTAINERS for container in spec.get("containers", ())),
        )

    def runs(self, process: Process) -> bool:
        cgroup = process.cgroup.replace("_", "-")  # Under systemd, a uid's dashes become underscores.
        return any(id in cgroup for id in self.ids)


async def pods_on(cluster: Cluster, node: str) -> list[PlacedPod]:
    """Returns the node's pods that have not ended, including those that are stopping."""
    query = {"fieldSelector": f"spec.nodeName={node},status.phase!=Succeeded,status.phase!=Failed"}
    return [PlacedPod.of(pod) async for page in cluster.pages("/api/v1/pods", query) for pod in page["items"]]
