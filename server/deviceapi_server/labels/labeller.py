"""Computes the labels that the server reports in its GpuNode."""

from collections.abc import Callable, Mapping

from deviceapi_server.labels.host import HostLabels
from deviceapi_server.labels.labels import labels_of
from deviceapi_server.node.model.allocatable import Allocatable
from deviceapi_server.node.model.assignments import is_excluded
from deviceapi_server.node.model.inventory import Inventory
from deviceapi_server.system.worker import Worker


class Labeller:
    """Derives the node's labels from the inventory, and caches them until the devices or their cliques change."""

    def __init__(self, inventory: Inventory, read_host: Callable[[], HostLabels], worker: Worker) -> None:
        self._inventory = inventory
        self._read_host = read_host
        self._worker = worker
        self._host: HostLabels | None = None
        self._cliques: dict[str, str] = {}
        self._cache_key: tuple[Allocatable | None, set[str]] = None, set()
        self._labels: Mapping[str, str] = {}

    async def read_host_labels(self) -> None:
        """Reads the host's labels. One call is enough, because only a reboot changes them."""
        self._host = await self._worker.call(self._read_host)

    def labels(self) -> Mapping[str, str]:
        allocatable = self._inventory.view.allocatable
        records = self._inventory.records
        if self._host is None or allocatable is None or allocatable.gpus is None:
            return {}
        # Remember each GPU's last clique, so that a failed read of its fabric does not remove the label.
        known = {
            uuid: record.vitals.fabric_clique
            for uuid, record in records.items()
            if record.vitals.HasField("fabric_state")
        }
        self._cliques |= known
        counted = records.keys() - {gpu.uuid for gpu in allocatable.gpus if is_excluded(gpu, allocatable.settings)}
        cliques = {clique for uuid, clique in self._cliques.items() if clique and uuid in counted}
        if self._cache_key[0] is not allocatable or self._cache_key[1] != cliques:
            self._cache_key = allocatable, cliques
            self._labels = labels_of(allocatable.gpus, cliques, self._host, allocatable.settings)
        return self._labels
