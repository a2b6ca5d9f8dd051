"""Watches the server's own Node, which owns the ResourceSlices and tells of the GPU Operator's driver upgrades."""

from collections.abc import Callable

from deviceapi.internal.cluster.connection import Cluster, Document
from deviceapi.internal.cluster.reflector import JsonReflector
from deviceapi.internal.runtime.backoff import Backoff

_BACKOFF_SECONDS = 0.5, 10.0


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
    def labels(self) -> dict[str, str]:
        return dict(self._metadata.get("labels", {}))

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
