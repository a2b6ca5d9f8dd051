"""The labels in the server's own GpuNode."""

from collections.abc import Callable, Mapping

from deviceapi_server.labels.host import HostLabels
from deviceapi_server.labels.labels import labels_of
from deviceapi_server.node.model.allocatable import Allocatable
from deviceapi_server.node.model.assignments import is_excluded
from deviceapi_server.node.model.inventory import Inventory
from deviceapi_server.system.worker import Worker


class Labeller:
    def __init__(self, inventory: Inventory, read_host: Callable[[], HostLabels], worker: Worker) -> None:
        self._inventory = inventory
        self._read_host = read_host
        self._worker = worker
        self._host: HostLabels | None = None
        self._cliques: dict[str, str] = {}
        self._made_from: tuple[Allocatable | None, set[str]] = None, set()
        self._labels: Mapping[str, str] = {}

    async def read_the_host(self) -> None:
        """Once, since only a reboot changes it."""
        self._host = await self._worker.call(self._read_host)

    def labels(self) -> Mapping[str, str]:
        allocatable = self._inventory.view.allocatable
        records = self._inventory.records
        if self._host is None or allocatable is None or allocatable.gpus is None:
            return {}
        # A GPU whose fabric cannot be read just now has not left its clique.
        known = {
            uuid: each.vitals.fabric_clique for uuid, each in records.items() if each.vitals.HasField("fabric_state")
        }
        self._cliques |= known
        counted = records.keys() - {gpu.uuid for gpu in allocatable.gpus if is_excluded(gpu, allocatable.settings)}
        cliques = {clique for uuid, clique in self._cliques.items() if clique and uuid in counted}
        if self._made_from[0] is not allocatable or self._made_from[1] != cliques:
            self._made_from = allocatable, cliques
            self._labels = labels_of(allocatable.gpus, cliques, self._host, allocatable.settings)
        return self._labels
