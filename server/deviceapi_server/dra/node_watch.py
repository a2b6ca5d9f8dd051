"""Watches the server's own Node, which owns the ResourceSlices and tells of the GPU Operator's driver upgrades."""

from collections.abc import Callable

from deviceapi.internal.cluster.connection import Cluster, Document
from deviceapi.internal.cluster.reflector import JsonReflector
from deviceapi.internal.runtime.backoff import Backoff

_BACKOFF_SECONDS = 0.5, 10.0
# The operator pauses these before it unloads the driver or changes MIG. Which of them a Node has depends on the
# operator's version, and on whether a ClusterPolicy or a GPUCluster is in charge.
_PAUSE_LABELS = tuple(
    f"nvidia.com/gpu.deploy.{name}" for name in ("client", "operator-validator", "dra-driver", "dra-validator")
)


class NodeWatch:
    """Caches the Node. The token of the server's pod has its UID too, but keeps the old one if the Node is remade."""

    def __init__(self, cluster: Cluster, name: str, on_change: "Callable[[NodeWatch], None]") -> None:
        self.name = name
        self.reflector = JsonReflector(cluster, "/api/v1/nodes", f"metadata.name={name}", Backoff(*_BACKOFF_SECONDS))
        self.reflector.on_change = lambda _: on_change(self)

    @property
    def problem(self) -> str:
        if self.reflector.problem:
            return f"cannot watch the Node: {self.reflector.problem}"
        return f"the cluster has no Node {self.name}" if self.reflector.lists and not self._metadata else ""

    @property
    def why_paused(self) -> str:
        """Why the GPU Operator wants the driver's clients to let go of it, or an empty string if it does not."""
        labels = self._metadata.get("labels", {})
        label = next((label for label in _PAUSE_LABELS if "paused-for-" in labels.get(label, "")), None)
        return f"the driver is closed while the Node has the label {label}={labels[label]}" if label else ""

    def owner_references(self) -> list[Document]:
        """Returns a slice's owners, which are none while there is no Node."""
        if not self._metadata:
            return []
        return [
            {"apiVersion": "v1", "kind": "Node", "name": self.name, "uid": self._metadata["uid"], "controller": True}
        ]

    @property
    def _metadata(self) -> Document:
        metadata: Document = self.reflector.objects.get(self.name, {}).get("metadata", {})
        return metadata
