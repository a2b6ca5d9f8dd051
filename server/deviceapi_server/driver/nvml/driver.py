"""Implements the server's `Driver` interface with NVML."""

import contextlib
import itertools
import os
from collections.abc import Callable

import pynvml as nvml

from deviceapi.wire.device_v1alpha1 import Hardware, Readings, Vitals
from deviceapi_server.driver.fabric_manager import registers_on_demand
from deviceapi_server.driver.files.root import Root
from deviceapi_server.driver.interface import Discovery, DriverError, Probe, Xid
from deviceapi_server.driver.kernel import Kernel
from deviceapi_server.driver.nvml.calls import Handle, translated
from deviceapi_server.driver.nvml.events import XidEvents
from deviceapi_server.driver.nvml.facts import add_links, describe
from deviceapi_server.driver.nvml.loading import Loader, unsupported
from deviceapi_server.driver.nvml.probing import probe_gpu, probe_of_error, processes_on
from deviceapi_server.driver.nvml.telemetry import TelemetryReader
from deviceapi_server.driver.nvml.vitals import read_vitals, take_readings
from deviceapi_server.driver.telemetry import Telemetry

# A DGX Station drives its screens with one of these. NVIDIA's plugin recognizes them by the same names.
DISPLAY_ADAPTERS = ("DGX Display", "NVIDIA DGX Display")


class NvmlDriver:
    """The real driver. An error on one GPU goes into that GPU's result, and only NVML-wide errors are raised."""

    def __init__(self, root: Root | Callable[[], Root], kernel: Kernel) -> None:
        """If `root` is a function, every `open` calls it, because the driver may be installed after we start."""
        self._find_root = root if callable(root) else lambda: root
        self._loader = Loader(self._find_root, kernel)
        self._kernel = kernel
        self._handles: dict[str, Handle] = {}
        self._telemetry_readers: dict[str, TelemetryReader] = {}
        self._events: XidEvents

    def open(self) -> None:
        self._loader.start()
        try:
            self._events = XidEvents()
        except DriverError:
            nvml.nvmlShutdown()
            raise

    def count(self) -> int:
        with translated("list the GPUs"):
            return int(nvml.nvmlDeviceGetCount())

    def discover(self) -> Discovery:
        with translated("report its version"):
            version = nvml.nvmlSystemGetDriverVersion()
        gpus = {}
        unreadable = {}
        displays = {}
        problems = {}
        count = self.count()
        for index in range(count):
            uuid = ""
            try:
                handle = nvml.nvmlDeviceGetHandleByIndex(index)
                uuid = nvml.nvmlDeviceGetUUID(handle)
                hardware = describe(handle, index, version, self._kernel)
            except nvml.NVMLError as error:
                problems[index] = f"NVML cannot read GPU {index}: {error}"
                if uuid:
                    unreadable[uuid] = Hardware(index=index)
                continue
            if "(nvgpu)" in hardware.product_name or "NVIDIA Thor" in hardware.product_name:
                raise unsupported("Tegra")
            if hardware.product_name in DISPLAY_ADAPTERS:
                displays[uuid] = hardware.pci_address
                continue
            gpus[uuid] = hardware
            self._handles[uuid] = handle
            self._events.subscribe(uuid, handle)
        add_links(self._handles, gpus)

        on_the_bus = None
        if not _is_shown_only_some_gpus():
            indexes_without_uuid = sorted(problems.keys() - {hardware.index for hardware in unreadable.values()})
            # NVML numbers GPUs in PCI address order. One that it does not list gets an index after all the others.
            indexes = itertools.chain(indexes_without_uuid, itertools.count(count))
            for uuid, known in self._kernel.gpus_known_to_module().items():
                if uuid not in gpus and known.product_name not in DISPLAY_ADAPTERS:
                    known.index = unreadable[uuid].index if uuid in unreadable else next(indexes)
                    unreadable[uuid] = known
            addresses = self._kernel.gpus_on_the_bus()
            if addresses is not None:
                on_the_bus = [address for address in addresses if address not in displays.values()]
        return Discovery(
            gpus,
            list(problems.values()),
            unreadable=unreadable,
            display_adapters=frozenset(displays),
            on_the_bus=on_the_bus,
            load_id=self._kernel.module_load_id(),
        )

    def probe(self, uuid: str) -> Probe:
        try:
            handle = self._handle(uuid)
        except nvml.NVMLError as error:
            return probe_of_error(error)
        return probe_gpu(handle, self._kernel, subscribe=lambda: self._events.subscribe(uuid, handle))

    def processes(self, uuid: str) -> list[int] | None:
        with contextlib.suppress(nvml.NVMLError):
            return processes_on(self._handle(uuid))
        return None

    def vitals(self, uuid: str, *, only_fast: bool) -> Vitals:
        with contextlib.suppress(nvml.NVMLError):
            vitals = read_vitals(self._handle(uuid), only_fast=only_fast)
            if vitals.fabric_state and registers_on_demand(self._find_root()):
                vitals.fabric_on_demand = True
            return vitals
        return Vitals()

    def readings(self, uuid: str) -> Readings:
        with contextlib.suppress(nvml.NVMLError):
            return take_readings(self._handle(uuid))
        return Readings()

    def telemetry(self, uuid: str) -> Telemetry:
        with contextlib.suppress(nvml.NVMLError):
            return self._telemetry_readers.setdefault(uuid, TelemetryReader()).read(self._handle(uuid))
        return Telemetry()

    def wait_for_xid(self, timeout: float) -> Xid | None:
        return self._events.wait(timeout)

    def close(self) -> None:
        self._handles = {}
        for reader in self._telemetry_readers.values():
            reader.close()
        self._telemetry_readers = {}
        self._events.free()
        with translated("shut down"):
            nvml.nvmlShutdown()

    def _handle(self, uuid: str) -> Handle:
        return self._handles.get(uuid) or nvml.nvmlDeviceGetHandleByUUID(uuid)


def _is_shown_only_some_gpus() -> bool:
    """Returns whether NVIDIA's runtime limits our container to some GPUs. The kernel still lists all of them."""
    visible = os.environ.get("NVIDIA_VISIBLE_DEVICES", "")
    return visible not in ("", "all", "none", "void") and not visible.startswith("/")
