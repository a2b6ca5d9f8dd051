"""Simulated implementations of the server's `Machine`: the driver, its files, the disk and the kernel log."""

import fnmatch
import functools
import queue
from collections.abc import Sequence

from deviceapi.wire.device_v1alpha1 import Hardware, Readings, Vitals
from deviceapi.wire.pod_resources_v1 import PodList
from deviceapi_fake._kernel_log import SimulatedKmsg
from deviceapi_fake._kubelet import SYSTEM_POD
from deviceapi_fake._node import SimulatedNode
from deviceapi_fake._telemetry import SimulatedTelemetry
from deviceapi_server.app.machine import Machine, database, kernel_log_reader
from deviceapi_server.config.settings import Settings
from deviceapi_server.driver.files.edits import DeviceNode, Edits, Mount
from deviceapi_server.driver.files.interface import HookProgram
from deviceapi_server.driver.interface import FAST_VITALS, Discovery, MigLayout, Probe, Xid
from deviceapi_server.driver.kernel_log import KernelLog
from deviceapi_server.driver.kmsg import DEVICE
from deviceapi_server.driver.syslog import SyslogReader
from deviceapi_server.driver.telemetry import Telemetry
from deviceapi_server.labels.host import HostLabels
from deviceapi_server.node.holders.kubelet import Checkpoint, Kubelet, Listing
from deviceapi_server.store.disk import Contents, ContentsLost, Disk, DiskError, Row, Salvage

# Every simulated device node maps to this one on the host, so a real runtime can start a pod with it harmlessly.
_HOST_DEVICE = "/dev/null"


class SimulatedDriver:
    """A `Driver` that answers from a `SimulatedNode`."""

    def __init__(self, node: SimulatedNode) -> None:
        self._node = node
        self._telemetry: dict[str, SimulatedTelemetry] = {}
        self._xids: queue.Queue[Xid | None] = queue.Queue()
        self._needs_task_done = False

    def open(self) -> None:
        self._node.wait_until_responsive()
        self._xids = queue.Queue()
        self._needs_task_done = False
        self._node.listeners |= {self._xids}

    def count(self) -> int:
        self._node.wait_until_responsive()
        return len(self._node.gpus.keys() - self._node.unplugged)

    def discover(self) -> Discovery:
        node = self._node
        node.wait_until_responsive()
        gpus = {uuid: hardware for uuid, hardware in node.gpus.items() if uuid not in node.unplugged}
        return Discovery(
            {uuid: Hardware.FromString(gpu.SerializeToString()) for uuid, gpu in gpus.items() if uuid not in node.lost},
            [f"GPU {gpu.index} is lost" for uuid, gpu in gpus.items() if uuid in node.lost],
            unreadable={uuid: _kernel_module_facts(gpu) for uuid, gpu in gpus.items() if uuid in node.lost},
            on_the_bus=[gpu.pci_address for gpu in gpus.values()],
            load_id=str(node.driver_loads),
        )

    def probe(self, uuid: str) -> Probe:
        node = self._node
        node.wait_until_responsive()
        if uuid not in node.gpus or uuid in node.unplugged:
            return Probe(missing=True)
        if uuid in node.lost:
            return Probe(lost=True)
        if uuid in node.failing:
            return Probe(error="NVML cannot probe it: Unknown Error")
        return Probe(recovery_action=node.recovery_actions.get(uuid, 0), mig_layout=MigLayout.of(node.gpus[uuid]))

    def processes(self, uuid: str) -> list[int]:
        self._node.wait_until_responsive()
        return self._node.processes.get(uuid, [])

    def vitals(self, uuid: str, *, only_fast: bool) -> Vitals:
        fields = self._node.vitals[uuid].ListFields() if self._is_reachable(uuid) else ()
        return Vitals(**{field.name: value for field, value in fields if field.name in FAST_VITALS or not only_fast})

    def readings(self, uuid: str) -> Readings:
        return Readings.FromString(self._node.readings[uuid].SerializeToString() if self._is_reachable(uuid) else b"")

    def telemetry(self, uuid: str) -> Telemetry:
        if not self._is_reachable(uuid):
            return Telemetry()
        return self._telemetry.setdefault(uuid, SimulatedTelemetry()).read(self._node.gpus[uuid], self.readings(uuid))

    def _is_reachable(self, uuid: str) -> bool:
        return uuid in self._node.gpus.keys() - self._node.lost - self._node.unplugged - self._node.failing

    def wait_for_xid(self, timeout: float) -> Xid | None:
        # A new call shows that the server has passed on the previous Xid, which `settle` waits for.
        if self._needs_task_done:
            self._needs_task_done = False
            self._xids.task_done()
        try:
            xid = self._xids.get(timeout=timeout)
        except queue.Empty:
            return None
        self._needs_task_done = True
        return xid

    def close(self) -> None:
        self._node.listeners -= {self._xids}
        self._xids.put(None)


def _kernel_module_facts(gpu: Hardware) -> Hardware:
    return Hardware(
        product_name=gpu.product_name,
        index=gpu.index,
        minor_number=gpu.minor_number,
        pci_address=gpu.pci_address,
        pci_bridges=gpu.pci_bridges,
    )


class SimulatedFiles:
    """The `NodeFiles` of a `SimulatedNode`. It has device nodes, but no driver files to mount and no hooks."""

    def __init__(self, node: SimulatedNode, settings: Settings) -> None:
        self._node = node
        self._settings = settings

    def fingerprint(self) -> object:
        return self._node.device_nodes

    def device_nodes(self, *patterns: str) -> list[DeviceNode]:
        found = (sorted(fnmatch.filter(self._node.device_nodes, pattern)) for pattern in patterns)
        return [DeviceNode(path, _HOST_DEVICE) for paths in found for path in paths]

    def has_own_node(self, path: str) -> bool:
        return path in self._node.device_nodes

    def device_spec_path(self, path: str) -> str:
        return _HOST_DEVICE

    def driver_edits(self, version: str) -> Edits:
        return Edits()

    def display_edits(self, pci_address: str) -> Edits:
        return Edits()

    def hook_program(self) -> HookProgram:
        return HookProgram(self._settings.cdi_hook_path)

    def gds_mounts(self) -> list[Mount]:
        return []


class SimulatedDisk:
    """An in-memory `Disk`, which survives a restart of the server as a real one does."""

    def __init__(self) -> None:
        self.is_full = False
        self._is_lost = False
        self._revision = 0
        self._rows: dict[object, Row] = {}

    def load(self) -> Contents | None:
        return Contents(self._revision, list(self._rows.values())) if self._revision else None

    def salvage(self) -> Salvage:
        """Only a kind whose schema has changed can make a row unreadable here."""
        self._is_lost = True
        return Salvage(list(self._rows.values()), has_every_verdict=True)

    def commit(self, revision: int, rows: Sequence[Row]) -> None:
        self.check()
        if self.is_full:
            raise DiskError("the simulated disk is full")
        self._revision = revision
        for row in rows:
            if row.data is None:
                self._rows.pop((row.resource, row.key), None)
            else:
                self._rows[row.resource, row.key] = row

    def check(self) -> None:
        if self._is_lost:
            raise ContentsLost("the simulated disk held an object that cannot be decoded")

    def restore(self, revision: int, rows: Sequence[Row]) -> None:
        if self.is_full:
            raise DiskError("the simulated disk is full")
        self._is_lost = False
        self._rows = {}
        self.commit(revision, rows)

    def close(self) -> None:
        pass


class _NoKubelet(Kubelet):
    """A kubelet with no GPU pods. It never touches its paths, which may belong to a real kubelet."""

    async def list_pods(self) -> Listing:
        return Listing(PodList(pods=[SYSTEM_POD]), (0, 0))

    async def read_checkpoint(self) -> Checkpoint:
        return Checkpoint()


def simulated_machine(node: SimulatedNode, settings: Settings, disk: Disk | None = None) -> Machine:
    """Returns a `Machine` on the simulated node. With no kubelet configured, GPUs count as idle, not unknown."""
    has_kubelet = bool(settings.kubelet_socket or settings.pod_resources_socket)
    return Machine(
        driver=SimulatedDriver(node),
        files_for=functools.partial(SimulatedFiles, node),
        boot_id=node.boot_id,
        kubelet=(Kubelet if has_kubelet else _NoKubelet)(settings.holders_socket, settings.plugins_folder),
        plugins_folder=settings.plugins_folder if has_kubelet else None,
        registry=settings.registry_folder if has_kubelet or settings.plugins_registry else None,
        disk=disk or database(settings),
        kernel_log=_kernel_log(node, settings),
        host_labels=lambda: HostLabels(machine_type="Fake Node", vgpu={"vgpu.present": "false"}),
        network=node.network,
        set_time_slice=node.set_time_slice,
    )


def _kernel_log(node: SimulatedNode, settings: Settings) -> KernelLog | None:
    """Returns the log to read. The host's is replaced by the simulated one, since it is about real GPUs."""
    if settings.kernel_log is True:
        return SyslogReader(node.kernel_log.read_all)
    return SimulatedKmsg(node.kernel_log) if settings.kernel_log == DEVICE else kernel_log_reader(settings.kernel_log)
